"""Speculation on one checkpoint, between the steps. It stands on vLLM's ring trackers.

After sampling, vLLM advances each slot's start and count, and moves them with the slot. We fold a
ring wherever a plain state is needed: for a prefix's snapshot (the binding does that), and before
a prompt resumes.
"""

from collections.abc import Sequence
from typing import Any

import torch

from .. import patching
from ..core.rings import Rings
from ..patching import Function
from . import host
from .layer import LayerView, rings_of


def reach(config: Any) -> tuple[int, int]:
    """How far a row's last step and this one may lie behind its count of tokens, and ahead of it.

    The CPU counts as if the steps in flight had no rejection. Without drafts it is right.
    """
    if not (drafts := config.num_speculative_tokens):
        return 0, 0
    return config.max_concurrent_batches * (drafts + 1) + 1, drafts + 1


def is_mid_block(batch: Any, config: Any, block_size: int) -> bool:
    """Whether each row's last step and this one surely lie inside one block."""
    (behind, ahead), computed = reach(config), batch.num_computed_tokens_np
    if batch.has_prefill or batch.num_scheduled_tokens.max(initial=0) > ahead:
        return False
    return bool(
        ((computed - behind).clip(0) // block_size == (computed + ahead) // block_size).all()
    )


def _snapshot_convs(
    stock: Function, copies: Any, num_reqs: int, accepted: Any, *others: Any, **named: Any
) -> None:
    plan = copies.replayssm
    if plan and not plan.materialize_prefixes and rings_of(plan.mixers[0]):
        copies.num_accepted_tokens_snapshot.copy_(accepted)  # the trackers read this one
    else:
        stock(copies, num_reqs, accepted, *others, **named)


class Speculation:
    """The model state calls it."""

    def __init__(self, rings: Rings, layers: Sequence[LayerView]):
        self.rings, self.layers = rings, layers
        self.hits: list[int] = []  # requests that start from a cached prefix in the next step
        self.has_marked_prompts = False  # for the binding
        copies = host.module("state copies").MambaSpecDecodeGPUContext
        patching.replace(copies, "run_fused_postprocess_align", _snapshot_convs, lasting=True)

    def add(self, request: int, computed_tokens: int) -> None:
        if computed_tokens:
            self.hits.append(request)

    def skips_copies(self, state: Any, batch: Any) -> bool:
        """Only the GPU knows how many drafts were accepted, so vLLM launches its copies and
        snapshots at every step. Most find nothing to do, while a lone user waits for that Python.
        """
        if not (plan := state.prefix_caching and state._mamba_ctx.replayssm):
            return False
        skips = not self.hits and is_mid_block(batch, state.vllm_config, plan.mamba_block_size)
        plan.materialize_prefixes = not skips  # which holds until after sampling
        return skips

    def after_moves(self, state: Any, batch: Any) -> None:
        if self.hits and state.prefix_caching:
            host.binding().empty_rings_of_hits(state, batch, self.hits)
        self.hits = []

    def before_step(self, state: Any, batch: Any, every: dict[str, Any]) -> None:
        if (metadata := every.get(self.layers[0].layer.prefix)) is None:  # as for the drafter
            return
        host.binding().mark_prompts(self, state, batch, metadata)
        if not metadata.num_prefills:
            return
        resumes = batch.num_computed_tokens_np > 0
        if metadata.spec_sequence_masks is not None:
            resumes &= ~metadata.spec_sequence_masks_cpu.numpy()[: len(resumes)]
        if resumes.any():
            self._fold_resumed_prompts(every, metadata.has_initial_state)

    def _fold_resumed_prompts(self, every: dict[str, Any], has_state: torch.Tensor) -> None:
        """A new prompt's trackers are its slot's last user's. vLLM resets all after the step."""
        tables = (every[view.layer.prefix].non_spec_state_indices_tensor for view in self.layers)
        slots = torch.stack(list(tables))
        trackers = self.layers[0].trackers()  # all cache groups have the same starts and counts
        start, count = trackers["ring_start"][slots[0]], trackers["ring_count"][slots[0]]
        self.rings.fold(self.layers, slots, slots, start, count * has_state)
