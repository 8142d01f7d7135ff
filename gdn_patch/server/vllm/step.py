"""`decode_step` in vLLM's pure-decode path, in place of its conv, recurrence and norm."""

import sys
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...hosts import vllm
from ...hosts.table import Row
from .. import plugins
from ..fallback import or_stock, say_once
from ..packed import shape_of
from ..rebind import Function
from ..routing import kernels, ours_runs, wants_invariance
from ..seam import Loaded
from .layer import core_arguments, methods, replace_method

_NORM = "_fused_gdn_gated_rms_norm"  # the layer's attribute
_PLAN = "_gdn_decode_step"


class _Rows(NamedTuple):
    """The decode path's tensors, in its order."""

    mixed_qkv: Tensor
    b: Tensor
    a: Tensor
    out: Tensor


class _Plan(NamedTuple):
    workspace: Tensor  # has a row for each row of the largest batch that is fused
    with_norm: bool


def _why_no_norm(layer: Any, row: Row) -> str | None:
    model: Any = sys.modules.get(row.modules["model"])
    if (
        not model
        or getattr(layer, _NORM) is not getattr(model, vllm.NORM_AND_QUANT)
        or layer.gqa_interleaved_layout
        or layer.enable_fused_gdn_spec_decode
        or layer.vllm_config.compilation_config.mode
    ):
        return "vLLM compiles it, or runs it inside its own operator"
    if model.get_input_quant_key(layer.out_proj) == model.kFp8StaticTensorSym:
        return "vLLM fuses it with FP8 quantisation"
    if not layer.norm.norm_before_gate or layer.norm.activation not in ("silu", "sigmoid"):
        return "its gate is of another kind"
    around = methods(layer, "forward", "forward_cuda", vllm.CORE, vllm.DECODE)
    norms = {name: getattr(model, name) for name in (vllm.NORM_AND_QUANT, vllm.NORM)}
    if plugins.changed(vllm.VLLM, vllm.FUSED_NORM, around | norms):
        return "other code would see the core's output, or has its own norm"
    return None


def _skip_next_norm(layer: Any) -> None:
    attributes = vars(layer)
    stock = attributes[_NORM]

    def already_normed(*, out: Tensor, **_: Any) -> Tensor:
        attributes[_NORM] = stock
        return out

    attributes[_NORM] = already_normed


def _step(
    layer: Any, arguments: dict[str, Any], batch: _Rows, indices: Tensor, plan: _Plan
) -> None:
    qkv, b, a, out = (tensor[: len(indices)] for tensor in batch)
    if plan.with_norm:
        z_offset = int(qkv.storage_offset()) + qkv.shape[1]
        arguments = arguments | {
            "z": qkv.as_strided(out.shape, (qkv.stride(0), out.shape[2], 1), z_offset),
            "norm_weight": layer.norm.weight,
            "norm_eps": layer.norm.eps,
            "gate": layer.norm.activation,
        }
    kernels.decode_step(qkv, a, b, out=out, indices=indices, workspace=plan.workspace, **arguments)


def _make_plan(
    layer: Any,
    row: Row,
    may_norm: bool,
    arguments: dict[str, Any],
    batch: _Rows,
    like: Tensor,
) -> _Plan | str:
    """Or the reason for keeping separate kernels. Compiles all that the plan may launch."""
    shape = shape_of(batch.mixed_qkv, arguments["state"])
    if getattr(layer, "use_replayssm", False):
        return "--use-replayssm has its own recurrence"
    if wants_invariance(vllm.VLLM):
        return "VLLM_BATCH_INVARIANT needs the same kernels at every batch size"
    if layer.activation not in ("silu", "swish"):
        return f"the conv's activation is {layer.activation}"
    why_no_norm = _why_no_norm(layer, row) if may_norm else "this vLLM's is not covered"
    schedules = kernels.step.schedules
    variant = schedules.WITHOUT_NORM if why_no_norm else schedules.WITH_NORM
    ranges = ours_runs(vllm.VLLM, variant, shape, like.device)
    if not (rows := schedules.most_fused_rows(ranges, shape.HV)):
        return "the fused step has not measured faster for this GPU and shape"
    plan = _Plan(torch.zeros(rows, shape.H, dtype=torch.int32, device=like.device), not why_no_norm)
    try:
        _step(layer, arguments, batch, like.new_full((1,), -1), plan)  # a padded row
    except ValueError as error:
        return str(error)
    fused = "conv, recurrence and norm" if plan.with_norm else "conv and recurrence"
    rest = f". The norm stays separate: {why_no_norm}" if why_no_norm else ""
    say_once(vllm.VLLM, f"fuses {fused} up to batch {rows}{rest}")
    return plan


def fused(namespace: dict[str, Any], row: Row, may_norm: bool, stock: Function) -> Function:
    def in_piecewise_graph() -> bool:
        """There the core runs afresh at each replay, but the norm comes from the graph."""
        return namespace["get_forward_context"]().cudagraph_runtime_mode.name == "PIECEWISE"

    def decode(
        self: Any,
        mixed_qkv: Tensor,
        b: Tensor,
        a: Tensor,
        core_attn_out: Tensor,
        attn_metadata: Any,
        virtual_engine: int | None = None,
    ) -> Any:
        bypassed = {name: namespace[name] for name in (vllm.CONV, vllm.PACKED)}
        if plugins.changed(vllm.VLLM, vllm.FUSED_STEP, {vllm.DECODE: stock, **bypassed}):
            return NotImplemented
        batch = _Rows(mixed_qkv, b, a, core_attn_out)
        count, indices = (
            attn_metadata.num_actual_tokens,
            attn_metadata.non_spec_state_indices_tensor,
        )
        plan = vars(self).get(_PLAN)
        if plan is None and not (indices.is_cuda and torch.cuda.is_current_stream_capturing()):
            # This first call goes on to the separate kernels, so that they are compiled too.
            arguments = core_arguments(self, namespace, row, virtual_engine)
            vars(self)[_PLAN] = made = _make_plan(self, row, may_norm, arguments, batch, indices)
            if isinstance(made, str):
                say_once(vllm.VLLM, f"keeps conv, recurrence and norm separate: {made}")
        elif (
            isinstance(plan, _Plan)
            and count <= len(plan.workspace)
            and not (plan.with_norm and in_piecewise_graph())
        ):
            arguments = core_arguments(self, namespace, row, virtual_engine)
            _step(self, arguments, batch, indices[:count], plan)
            if plan.with_norm:
                _skip_next_norm(self)
            return None
        return NotImplemented

    return or_stock(vllm.VLLM, vllm.FUSED_STEP, decode, stock)


def attach(layer: Loaded) -> None:
    may_norm = vllm.FUSED_NORM.name in layer.accepted
    replace_method(layer, vllm.DECODE, partial(fused, layer.namespace, layer.row, may_norm))
