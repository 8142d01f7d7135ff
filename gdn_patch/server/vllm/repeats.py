"""Reuses a decode step's tables in the next, if that has the same requests in the same blocks.

vLLM builds them anew at each step, and with few users the GPU waits for that Python. They lie in
the buffers that the graph reads, so only tokens, positions and lengths have to move on.
"""

import copy
import functools
import importlib
import sys
from typing import Any

import numpy
import torch

from ...hosts import vllm
from ...hosts.table import Row
from .. import plugins, rebind
from ..fallback import or_stock, say_once
from ..rebind import Function
from ..seam import Loaded
from . import attention_choice
from .layer import methods

_STEPS = "_gdn_decode_steps"  # on a runner and its model state; None if we stay out
_guarded = functools.partial(or_stock, vllm.VLLM, vllm.REPEATED_STEPS)


def _holds_states(group: Any) -> bool:
    return hasattr(group.kv_cache_spec, "mamba_type")


def _builders(runner: Any, of_states: bool) -> list[Any]:
    groups = (g for each in runner.attn_groups for g in each if _holds_states(g) == of_states)
    return [builder for group in groups for builder in group.metadata_builders]


class _Steps:
    def __init__(self, runner: Any):
        self.host = vars(sys.modules[type(runner).__module__])
        self.rows: Any = None  # of the step in progress, if it gives each one token
        self.kept: Any = None  # the rows whose tables are in the buffers
        self.repeats = False
        self.results: dict[str, Any] = {}  # of the last step, by the function that renews them
        kinds = [type(builder).__name__ for builder in _builders(runner, of_states=False)]
        # Then all attention layers take the same path to the function behind which ours stands.
        self.attends_one_way = len(kinds) == 1 and kinds[0] in vllm.ATTENTION_METADATA

    def begin(self, state: Any, output: Any) -> None:
        cached = output.scheduled_cached_reqs
        count = len(cached.req_ids)
        if count and count == output.total_num_scheduled_tokens:  # so none is new
            block = state._mamba_ctx.block_size if state.prefix_caching else sys.maxsize
            self.rows = cached.req_ids, [n // block for n in cached.num_computed_tokens]
            self.repeats = self.rows == self.kept and not any(cached.new_block_ids)


def _why_not(row: Row, runner: Any) -> str | None:
    config, state = runner.vllm_config, runner.model_state
    parallel, builders = config.parallel_config, _builders(runner, of_states=True)
    owners = {"runner": [runner], "model state": [state], "metadata": builders}
    if not builders or any(
        type(owner).__module__ != row.modules[role] for role in owners for owner in owners[role]
    ):
        return "the model or its runner is of another kind"
    if config.speculative_config or config.use_replayssm_trackers:
        return "only the GPU knows in which block a request with drafts is"
    splits = [parallel.data_parallel_size, parallel.pipeline_parallel_size]
    splits += parallel.prefill_context_parallel_size, parallel.decode_context_parallel_size
    if max(splits) > 1 or parallel.use_ubatching or parallel.enable_elastic_ep:
        return "of the ways to split a model, they serve only tensor parallelism"
    if config.kv_transfer_config or runner.fast_prefill or runner.model_config.rswa_window:
        return "a KV connector or this model reads the tables of each step"
    if runner.block_tables.has_sliding_window_groups:
        return "a sliding window changes the tables at each step"
    return None


def _set_up(row: Row, runner: Any) -> _Steps | None:
    if why := _why_not(row, runner):
        return say_once(vllm.VLLM, f"runs without {vllm.REPEATED_STEPS.name}: {why}")
    state = runner.model_state
    skipped = [methods(runner, vllm.STEP, *_OF_THE_RUNNER), methods(state, *_OF_THE_STATE)]
    skipped += [methods(runner.block_tables, "gather_block_tables")]
    skipped += [methods(builder, "build") for builder in _builders(runner, of_states=True)]
    if any(plugins.changed(vllm.VLLM, vllm.REPEATED_STEPS, found) for found in skipped):
        return None
    vars(state)[_STEPS] = steps = _Steps(runner)
    return steps


def _unchanged(steps: _Steps, last: Any, *_: Any, **__: Any) -> Any:
    return last


def _nothing(*_: Any, **__: Any) -> None:
    """No state moves inside a block."""


def _inputs(steps: _Steps, last: Any, _: Function, runner: Any, output: Any, *__: Any) -> Any:
    batch, requests, buffers = copy.copy(last), runner.req_states, runner.input_buffers
    rows, starts = batch.idx_mapping, batch.query_start_loc
    steps.host["prepare_pos_seq_lens"](
        rows, starts, requests.num_computed_tokens.gpu, buffers.positions, buffers.seq_lens
    )
    batch.logits_indices = steps.host["combine_sampled_and_draft_tokens"](
        *(buffers.input_ids, rows, requests.last_sampled_tokens, starts, batch.seq_lens),
        *(requests.prefill_len.gpu, requests.draft_tokens, batch.cu_num_logits, batch.num_reqs),
    )
    batch.num_computed_tokens_np = requests.num_computed_tokens_np[batch.idx_mapping_np]
    lengths = numpy.zeros(batch.num_reqs_after_padding, numpy.int32)
    lengths[: batch.num_reqs] = batch.num_computed_tokens_np + 1
    batch.seq_lens_cpu_upper_bound = torch.from_numpy(lengths)
    batch.has_structured_output_reqs = output.has_structured_output_requests
    return batch


def _slots(steps: _Steps, last: Any, _: Function, runner: Any, batch: Any) -> Any:
    tokens = batch.idx_mapping, batch.query_start_loc, batch.positions
    return last[0], runner.block_tables.compute_slot_mappings(
        *tokens, batch.num_tokens_after_padding
    )


def _metadata(
    steps: _Steps, last: Any, stock: Function, state: Any, batch: Any, *others: Any, **named: Any
) -> Any:
    """The host's attention plans for each step's lengths. Ours needs no plan."""
    if steps.attends_one_way and attention_choice.in_graphs.get(batch.num_reqs_after_padding):
        return last
    mode, tables, slots, groups, cache = others
    groups = [[group for group in each if not _holds_states(group)] for each in groups]
    return last | stock(state, batch, mode, tables, slots, groups, cache, **named)


def _renewed_by(renew: Function) -> rebind.Wrap:
    guarded = _guarded(renew, lambda _, __, stock, *others, **named: stock(*others, **named))

    def wrap(stock: Function) -> Function:
        def call(owner: Any, *arguments: Any, **named: Any) -> Any:
            if not (steps := vars(owner).get(_STEPS)):
                return stock(owner, *arguments, **named)
            if steps.repeats:
                last = steps.results[renew.__name__]
                return guarded(steps, last, stock, owner, *arguments, **named)
            steps.results[renew.__name__] = result = stock(owner, *arguments, **named)
            return result

        return call

    return wrap


def _keeping(stock: Function) -> Function:
    """It is the last to fill a step's buffers. A capture calls it too, between steps."""
    renewed = _renewed_by(_metadata)(stock)

    def prepare_attn(state: Any, input_batch: Any, mode: Any, *others: Any, **named: Any) -> Any:
        if steps := vars(state).get(_STEPS):
            steps.kept = steps.rows if mode.name == "FULL" and not input_batch.has_prefill else None
        return renewed(state, input_batch, mode, *others, **named)

    return prepare_attn


def _only_with_drafts(stock: Function) -> Function:
    """Otherwise it sets counts that are 1 to 1, and copies states onto themselves."""

    def postprocess_state(state: Any, *arguments: Any, **named: Any) -> None:
        if not vars(state).get(_STEPS):
            stock(state, *arguments, **named)

    return postprocess_state


_OF_THE_RUNNER: dict[str, rebind.Wrap] = {
    "gather_batch_req_state": _renewed_by(_unchanged),
    "prepare_inputs": _renewed_by(_inputs),
    "prepare_attn": _renewed_by(_slots),
}
_OF_THE_STATE: dict[str, rebind.Wrap] = {
    "preprocess_state": _renewed_by(_nothing),
    "prepare_attn": _keeping,
    "postprocess_state": _only_with_drafts,
}


def _stepping(row: Row, stock: Function) -> Function:
    set_up, begin = (_guarded(ours, lambda *_: None) for ours in (_set_up, _Steps.begin))

    def execute_model(runner: Any, scheduler_output: Any, *others: Any, **named: Any) -> Any:
        if _STEPS not in vars(runner) and scheduler_output.scheduled_cached_reqs.req_ids:
            vars(runner)[_STEPS] = set_up(row, runner)
        if not (steps := vars(runner).get(_STEPS)):
            return stock(runner, scheduler_output, *others, **named)
        begin(steps, runner.model_state, scheduler_output)
        steps.kept = None
        try:
            return stock(runner, scheduler_output, *others, **named)
        finally:
            steps.rows, steps.repeats = None, False

    return execute_model


def layer_init(loaded: Loaded, stock: Function) -> Function:
    modules = loaded.row.modules

    def init(layer: Any, *arguments: Any, **named: Any) -> None:
        stock(layer, *arguments, **named)
        if not (module := sys.modules.get(modules["runner"])):
            return
        runner = rebind.class_with(vars(module), vllm.STEP)
        rebind.method(vars(module), runner, vllm.STEP, functools.partial(_stepping, loaded.row))
        for name, wrap in _OF_THE_RUNNER.items():
            rebind.method(vars(module), runner, name, wrap)
        state = importlib.import_module(modules["model state"]).MambaHybridModelState
        for name, wrap in _OF_THE_STATE.items():
            rebind.for_good(state, name, wrap)  # the ledger's hooks stay around those

    return init
