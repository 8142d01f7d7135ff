"""The lean step: a layer's core for batches that hold a prompt, in four launches.

Decode rows lead such a batch, and go to `decode_step`. The others go to `prefill_step`. Batches
with draft tokens stay vLLM's, unless drafts.py has taken those out.
"""

import copy
import os
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import settings
from ...board import BOARD, UNDECIDED, UNMEASURED, Verdict
from ...hosts import vllm
from .. import plugins, rebind
from ..fallback import or_stock, say_once
from ..packed import shape_of
from ..rebind import Function
from ..routing import Arguments, Gpu, in_capture, kernels, ours_runs, wants_invariance
from ..seam import Loaded
from . import graphs, tables
from .layer import (
    DECODES_TAKEN,
    core_arguments,
    metadata_of,
    methods,
    replace_method,
    shape_of_layer,
)

_PLAN = "_gdn_decode_lean"  # on a layer
REQUESTED = "_gdn_decode_backend"  # on its prefill operator
_ROWS = "_gdn_decode_rows"  # on a step's metadata, which the layers of a cache group share


class _Plan:
    """What a layer works out once."""

    def __init__(self, ranges: "kernels.tuning.Ranges[bool]", shape: Any, device: torch.device):
        self.ranges, self.HV = ranges, shape.HV
        self.arrivals = torch.zeros(0, shape.H, dtype=torch.int32, device=device)

    def workspace(self, rows: int) -> Tensor:
        if self.arrivals.shape[0] < rows:
            self.arrivals = self.arrivals.new_zeros(2 * rows, self.arrivals.shape[1])
        return self.arrivals


class _Rows(NamedTuple):
    """Views of a step's tables, as arguments."""

    prompts: dict[str, Any]
    decodes: dict[str, Any]


def _rows_of(metadata: Any) -> _Rows:
    if (rows := vars(metadata).get(_ROWS)) is None:
        first, end = metadata.num_decodes, metadata.num_decodes + metadata.num_prefills
        per_row = {
            "indices": metadata.non_spec_state_indices_tensor,
            # Before 0.31, a decode row may be a new prompt of one token.
            "has_initial_state": metadata.has_initial_state,
        }
        decodes = {name: table[:first] for name, table in per_row.items()}
        if checkpoint := getattr(metadata, "checkpoint", None):
            per_row["checkpoint_offsets"] = checkpoint.checkpoint_offsets
            per_row["checkpoint_indices"] = checkpoint.state_indices
        prompts = {name: table[first:end] for name, table in per_row.items()}
        prompts["cu_seqlens"] = metadata.non_spec_query_start_loc[first : end + 1]
        rows = vars(metadata)[_ROWS] = _Rows(prompts, decodes)
    return rows


def _why_not(layer: Any, forced: bool) -> str | None:
    requested = vars(layer.chunk_gated_delta_rule).get(REQUESTED, "auto")
    if wants_invariance(vllm.VLLM):
        return "VLLM_BATCH_INVARIANT needs the same kernels in every batch"
    if layer.activation not in ("silu", "swish") or getattr(layer, "beta_scale", 1) != 1:
        return "this model's conv or beta is of another kind"
    if not layer.enable_packed_recurrent_decode:
        return "VLLM_ENABLE_FLA_PACKED_RECURRENT_DECODE is 0"
    if requested not in ("auto", "triton") and not forced:
        return f"you chose the {requested} backend. {settings.LEAN_STEP}=1 overrides that"
    return None


def host_is_faster(layer: Any, metadata: Any, HV: int) -> bool:
    """By FlashInfer's published times. docs/lean-step.md has the reasoning."""
    tokens = metadata.num_prefill_tokens
    return (
        layer.gdn_prefill_backend == "flashinfer"
        and (metadata.num_prefills >= 4 or HV <= 16)  # it splits one prompt only for few heads
        # Only then is the GPU busy for longer than vLLM's millisecond of Python a layer.
        and tokens >= 4096
        and tokens * layer.hidden_size * HV >= 5e8
    )


def _ranges(shape: Any, device: torch.device | Gpu) -> "kernels.tuning.Ranges[bool]":
    if settings.is_on(os.environ, settings.LEAN_STEP):
        return kernels.tuning.always(True)
    return ours_runs(vllm.VLLM, kernels.prefill.schedules.PREFILL, shape, device)


def gains_from_graphs(layer: Any, device: torch.device | Gpu) -> bool:
    """On a slower GPU than those measured, padding a step might cost more than a graph saves."""
    return any(_ranges(shape_of_layer(layer), device).values)


def verdict(layer: Any, gpu: Gpu | None) -> Verdict:
    switch = settings.LEAN_STEP
    if why := _why_not(layer, forced := settings.is_on(os.environ, switch)):
        return Verdict("off", why)
    if gpu is None and not forced:
        return UNDECIDED
    if gpu and not gains_from_graphs(layer, gpu):
        return Verdict("off", UNMEASURED, f"on: `tune`, or {switch}=1")
    return Verdict("on", "steps that hold a prompt take four launches a layer", f"off: {switch}=0")


class _Core:
    def __init__(self, loaded: Loaded, stock: Function):
        self.namespace, self.row, self.stock = loaded.namespace, loaded.row, stock
        self.get_context = loaded.namespace["get_forward_context"]
        guarded = partial(or_stock, vllm.VLLM, vllm.LEAN_STEP)
        # Apart, since once the prompts are done vLLM may only take over the decode rows.
        self.prompts = guarded(self._prompts, lambda *_: None)
        self.decodes = guarded(self._decodes, self._hosts_decodes)

    def run(
        self, layer: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor
    ) -> None:
        metadata = metadata_of(layer, self.get_context())
        batch = mixed_qkv, a, b, core_attn_out
        if metadata is None or not (arguments := self.prompts(layer, metadata, batch)):
            tables.fill_in(metadata)
            return self.stock(layer, mixed_qkv=mixed_qkv, b=b, a=a, core_attn_out=core_attn_out)
        if metadata.num_decodes and DECODES_TAKEN not in vars(metadata):
            self.decodes(layer, metadata, batch, arguments)
        if getattr(layer, "use_replayssm", False) and layer._plans_replayssm_decode:
            # A prompt leaves its ring empty.
            slots = _rows_of(metadata).prompts["indices"]
            layer._replayssm_ring_start.index_fill_(0, slots.long(), 0)
        return None

    def _make_plan(self, layer: Any, batch: tuple[Tensor, ...]) -> _Plan | str:
        """Or the reason for having none. Compiles all that the plan may launch."""
        if why := _why_not(layer, settings.is_on(os.environ, settings.LEAN_STEP)):
            return why
        arguments = core_arguments(layer, self.namespace, self.row)
        qkv, a, b, out = (tensor[:1] for tensor in batch)
        shape = shape_of(qkv, arguments["state"])
        plan = _Plan(_ranges(shape, qkv.device), shape, qkv.device)
        if not any(plan.ranges.values):
            return f"{UNMEASURED}. {settings.LEAN_STEP}=1 turns it on"
        numbers = torch.full((2,), -1, dtype=torch.int32, device=qkv.device)
        padded: dict[str, Any] = {"indices": numbers[:1], "has_initial_state": numbers[:1] > 0}
        kernels.prefill_step(qkv, a, b, out=out, cu_seqlens=numbers + 1, **padded, **arguments)
        if not getattr(layer, "use_replayssm", False):
            padded["workspace"] = plan.workspace(1)
            kernels.decode_step(qkv, a, b, out=out, **padded, **arguments)
        say_once(vllm.VLLM, "runs steps that hold a prompt through its lean step")
        tables.not_needed_by(layer)
        return plan

    def _prompts(self, layer: Any, metadata: Any, batch: tuple[Tensor, ...]) -> Arguments | None:
        """The layer's arguments, if ours took the step."""
        plan = vars(layer).get(_PLAN)
        if plan is None and not in_capture(batch[0]):
            vars(layer)[_PLAN] = "vLLM's arguments are not supported"  # if the next line raises
            vars(layer)[_PLAN] = plan = self._make_plan(layer, batch)
            if isinstance(plan, str):
                say_once(vllm.VLLM, f"runs without its lean step: {plan}")
                BOARD.withdraw(vllm.LEAN_STEP.name, plan)
        count = metadata.num_prefills
        if not (count and isinstance(plan, _Plan) and metadata.spec_sequence_masks is None):
            return None
        if not plan.ranges.at(count * plan.HV) or host_is_faster(layer, metadata, plan.HV):
            return None
        bypassed = {vllm.CORE: self.stock, **methods(layer, vllm.DECODE)}
        bypassed |= {name: self.namespace[alias] for alias, name in vllm.BYPASSED.items()}
        bypassed |= methods(layer.chunk_gated_delta_rule, "forward_cuda", "forward_native")
        if plugins.changed(vllm.VLLM, vllm.LEAN_STEP, bypassed):
            return None
        qkv, a, b, out = batch
        arguments = core_arguments(layer, self.namespace, self.row)
        kernels.prefill_step(qkv, a, b, out=out, **_rows_of(metadata).prompts, **arguments)
        return arguments

    def _decodes(
        self, layer: Any, metadata: Any, batch: tuple[Tensor, ...], arguments: Arguments
    ) -> Any:
        if getattr(layer, "use_replayssm", False):
            return NotImplemented  # vLLM's method plans the flushes, and then calls our kernel
        count = metadata.num_decodes
        qkv, a, b, out = (tensor[:count] for tensor in batch)
        arguments = {**arguments, **_rows_of(metadata).decodes}
        workspace = vars(layer)[_PLAN].workspace(count)
        return kernels.decode_step(qkv, a, b, out=out, workspace=workspace, **arguments)

    def _hosts_decodes(
        self, layer: Any, metadata: Any, batch: tuple[Tensor, ...], _: Arguments
    ) -> None:
        """As a batch of their own, with slots laid out as in those that vLLM has compiled for."""
        alone, slots = copy.copy(metadata), _rows_of(metadata).decodes["indices"]
        alone.num_actual_tokens = len(slots)
        alone.non_spec_state_indices_tensor = slots.new_empty(len(slots)).copy_(slots)
        qkv, a, b, out = batch
        rebind.stock_of(getattr(type(layer), vllm.DECODE))(layer, qkv, b, a, out, alone)


def attach(layer: Loaded) -> None:
    namespace = layer.namespace

    def wrap_core(stock: Function) -> Function:
        run = _Core(layer, stock).run
        return lambda *arguments, **named: run(*arguments, **named)

    def wrap_init(stock: Function) -> Function:
        """Runs in a worker, while the model is built."""

        def init(operator: Any) -> None:
            stock(operator)
            config = namespace["get_current_vllm_config"]()
            vars(operator)[REQUESTED] = namespace[vllm.BACKEND_CHOICE](config)[0]
            if vllm.LARGER_GRAPHS.name in layer.accepted:
                graphs.watch_memory(layer.row, gains_from_graphs)

        return init

    replace_method(layer, vllm.CORE, wrap_core)
    rebind.method(namespace, namespace[vllm.PREFILL_OPERATOR], "__init__", wrap_init)
