"""Skips prefix caching's launches in a speculative step that cannot reach the end of a block.

Only the GPU knows how many drafts were accepted, so vLLM launches its copies and snapshots at every
step, and most find nothing to do. With one user, the step can be waiting for that Python.
"""

from typing import Any

from ..rebind import Function
from . import drafts


def is_mid_block(batch: Any, config: Any, block_size: int) -> bool:
    """Whether each row's last step and this one surely lie inside one block."""
    most_tokens = config.num_speculative_tokens + 1
    if batch.has_prefill or batch.num_scheduled_tokens.max(initial=0) > most_tokens:
        return False
    computed = batch.num_computed_tokens_np  # as if the steps in flight had no rejection
    earliest = computed - config.max_concurrent_batches * most_tokens - 1
    return bool((earliest.clip(0) // block_size == (computed + most_tokens) // block_size).all())


def _our_plan(copies: Any) -> Any:
    plan = copies and copies.replayssm
    return plan if plan and drafts.CORE in vars(plan.mixers[0]) else None


def skipping_moves(stock: Function) -> Function:
    def preprocess_state(state: Any, input_batch: Any, *arguments: Any, **named: Any) -> None:
        if plan := state.prefix_caching and _our_plan(state._mamba_ctx):
            # It holds until after sampling, when vLLM would plan and take the snapshots.
            quiet = is_mid_block(input_batch, state.vllm_config, plan.mamba_block_size)
            plan.materialize_prefixes = not quiet
            if quiet:
                return None
        return stock(state, input_batch, *arguments, **named)

    return preprocess_state


def skipping_conv_snapshots(stock: Function) -> Function:
    def align(copies: Any, num_reqs: int, accepted: Any, *arguments: Any, **named: Any) -> None:
        plan = _our_plan(copies)
        if plan and not plan.materialize_prefixes:
            copies.num_accepted_tokens_snapshot.copy_(accepted)  # the trackers read this one
            return None
        return stock(copies, num_reqs, accepted, *arguments, **named)

    return align
