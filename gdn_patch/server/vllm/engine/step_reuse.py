"""Repeated steps: a decode step reuses the last one's tables, if its requests and blocks are alike.

vLLM builds them anew at each step, and with few users the GPU waits for that Python. They lie in
the buffers that the graph reads, so only tokens, positions, lengths and the counts of accepted
drafts have to move on.
"""

import copy
import sys
from typing import Any

import numpy
import torch

from ....features import REPEATED_STEPS
from ....hosts.vllm import names
from ... import patching, plugins
from ...fallback import attempt
from ...patching import Function, Hook
from ...states import STATES
from .. import attention, drafts, host

_OF_THE_STATE = ("preprocess_state", "prepare_attn", "postprocess_state")


def _holds_states(group: Any) -> bool:
    return hasattr(group.kv_cache_spec, "mamba_type")


def _builders(runner: Any, of_states: bool) -> list[Any]:
    groups = (g for each in runner.attn_groups for g in each if _holds_states(g) == of_states)
    return [builder for group in groups for builder in group.metadata_builders]


def _why_not(runner: Any) -> str | None:
    config, modules = runner.vllm_config, STATES.row.modules
    parallel, builders = config.parallel_config, _builders(runner, of_states=True)
    homes = {type(runner).__module__, *(type(builder).__module__ for builder in builders)}
    if homes != {modules["runner"], modules["metadata"]}:
        return "the model or its runner is of another kind"
    is_mtp = type(runner.speculator).__name__ == names.MTP_DRAFTER
    if config.speculative_config and (not is_mtp or runner.adaptive_verification):
        return "of the ways to draft, they serve only MTP with all its drafts verified"
    if config.use_replayssm_trackers and not runner.model_state.speculation:
        return "vLLM's own replay plans each step"
    splits = [parallel.data_parallel_size, parallel.pipeline_parallel_size]
    splits += parallel.prefill_context_parallel_size, parallel.decode_context_parallel_size
    if max(splits) > 1 or parallel.use_ubatching or parallel.enable_elastic_ep:
        return "of the ways to split a model, they serve only tensor parallelism"
    if config.kv_transfer_config or runner.fast_prefill or runner.model_config.rswa_window:
        return "a KV connector or this model reads the tables of each step"
    if runner.block_tables.has_sliding_window_groups:
        return "a sliding window changes the tables at each step"
    return None


class StepReuse:
    """The model state holds it. The runner's hooks find it there."""

    def __init__(self, stock_state: type):
        self.stock_state = stock_state
        self.is_on: bool | None = None  # settled at the first decode step, when all is built
        self.rows: Any = None  # of the step in progress, if each only decodes, in one block
        self.kept: Any = None  # the rows whose tables are in the buffers
        self.repeats = False
        self.last: dict[str, Any] = {}  # the last step's results, by the method that gave them
        self.runner_module = host.module("runner")
        runner = patching.class_with(self.runner_module, names.STEP)
        for name, hook in _OF_THE_RUNNER.items():
            patching.replace(runner, name, hook)

    def set_up(self, runner: Any) -> bool:
        if why := _why_not(runner):
            STATES.withdraw(REPEATED_STEPS, why)
            return False
        kinds = [type(builder).__name__ for builder in _builders(runner, of_states=False)]
        # Then all attention layers take the same path to the function behind which ours stands.
        self.attends_one_way = len(kinds) == 1 and kinds[0] in names.ATTENTION_METADATA
        self.behind, self.ahead = drafts.reach(runner.vllm_config)
        skipped = [
            plugins.methods(runner, *_OF_THE_RUNNER),
            plugins.methods(self.stock_state, *_OF_THE_STATE),
            plugins.methods(runner.block_tables, "gather_block_tables"),
            *(plugins.methods(builder, "build") for builder in _builders(runner, of_states=True)),
        ]
        return not any(plugins.changed(REPEATED_STEPS, found) for found in skipped)

    def begin(self, state: Any, output: Any) -> None:
        cached = output.scheduled_cached_reqs
        drafted = {name: len(own) for name, own in output.scheduled_spec_decode_tokens.items()}
        count = len(cached.req_ids) + sum(drafted.values())
        if not count or count != output.total_num_scheduled_tokens:  # so none is new
            return
        block = state._mamba_ctx.block_size if state.prefix_caching else sys.maxsize
        blocks = [(n + self.ahead) // block for n in cached.num_computed_tokens]
        if not self.behind or blocks == [
            max(n - self.behind, 0) // block for n in cached.num_computed_tokens
        ]:
            self.rows = cached.req_ids, blocks, drafted
            self.repeats = self.rows == self.kept and not any(cached.new_block_ids)

    def result_of(self, renew: Function, stock: Function, *arguments: Any, **named: Any) -> Any:
        """`renew` makes this step's result from the last one's."""
        if not self.is_on:
            return stock(*arguments, **named)
        if not self.repeats:
            self.last[renew.__name__] = result = stock(*arguments, **named)
            return result
        last = self.last[renew.__name__]
        result = attempt(REPEATED_STEPS, renew, self, last, stock, *arguments, **named)
        return stock(*arguments, **named) if result is None else result

    def metadata(self, build: Function, batch: Any, mode: Any, *others: Any, **named: Any) -> Any:
        """It is the last to fill a step's buffers. A capture calls it too, between steps."""
        self.kept = self.rows if mode.name == "FULL" and not batch.has_prefill else None
        return self.result_of(_metadata, build, batch, mode, *others, **named)


def _unchanged(reuse: StepReuse, last: Any, *_: Any, **__: Any) -> Any:
    return last


def _inputs(reuse: StepReuse, last: Any, _: Function, runner: Any, output: Any, *__: Any) -> Any:
    batch, requests, buffers = copy.copy(last), runner.req_states, runner.input_buffers
    rows, starts = batch.idx_mapping, batch.query_start_loc
    reuse.runner_module.prepare_pos_seq_lens(
        rows, starts, requests.num_computed_tokens.gpu, buffers.positions, buffers.seq_lens
    )
    batch.logits_indices = reuse.runner_module.combine_sampled_and_draft_tokens(
        *(buffers.input_ids, rows, requests.last_sampled_tokens, starts, batch.seq_lens),
        *(requests.prefill_len.gpu, requests.draft_tokens, batch.cu_num_logits, batch.num_tokens),
    )
    batch.num_computed_tokens_np = requests.num_computed_tokens_np[batch.idx_mapping_np]
    lengths = numpy.zeros(batch.num_reqs_after_padding, numpy.int32)
    lengths[: batch.num_reqs] = batch.num_computed_tokens_np + batch.num_scheduled_tokens
    batch.seq_lens_cpu_upper_bound = torch.from_numpy(lengths)
    batch.has_structured_output_reqs = output.has_structured_output_requests
    return batch


def _slots(reuse: StepReuse, last: Any, _: Function, runner: Any, batch: Any) -> Any:
    tokens = batch.idx_mapping, batch.query_start_loc, batch.positions
    return last[0], runner.block_tables.compute_slot_mappings(
        *tokens, batch.num_tokens_after_padding
    )


def _metadata(
    reuse: StepReuse, last: Any, build: Function, batch: Any, *others: Any, **named: Any
) -> Any:
    """The host's attention plans for each step's lengths. Ours needs no plan."""
    if reuse.attends_one_way and attention.in_graphs.get(batch.num_reqs_after_padding):
        return last
    mode, tables, slots, groups, cache = others
    groups = [[group for group in each if not _holds_states(group)] for each in groups]
    return last | build(batch, mode, tables, slots, groups, cache, **named)


def _reuse_of(runner: Any) -> StepReuse | None:
    return getattr(getattr(runner, "model_state", None), "reuse", None)


def _renewed_by(renew: Function) -> Hook:
    def hook(stock: Function, runner: Any, *arguments: Any, **named: Any) -> Any:
        if reuse := _reuse_of(runner):
            return reuse.result_of(renew, stock, runner, *arguments, **named)
        return stock(runner, *arguments, **named)

    return hook


def _step(stock: Function, runner: Any, scheduler_output: Any, *others: Any, **named: Any) -> Any:
    reuse = _reuse_of(runner)
    if reuse and reuse.is_on is None and scheduler_output.scheduled_cached_reqs.req_ids:
        reuse.is_on = bool(attempt(REPEATED_STEPS, reuse.set_up, runner))
    if not (reuse and reuse.is_on):
        return stock(runner, scheduler_output, *others, **named)
    attempt(REPEATED_STEPS, reuse.begin, runner.model_state, scheduler_output)
    reuse.kept = None
    try:
        return stock(runner, scheduler_output, *others, **named)
    finally:
        reuse.rows, reuse.repeats = None, False


_OF_THE_RUNNER: dict[str, Hook] = {
    names.STEP: _step,
    "gather_batch_req_state": _renewed_by(_unchanged),
    "prepare_inputs": _renewed_by(_inputs),
    "prepare_attn": _renewed_by(_slots),
}
