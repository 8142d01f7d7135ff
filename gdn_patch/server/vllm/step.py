"""`decode_step` in vLLM's pure-decode path, in place of its conv, recurrence and norm."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...board import BOARD, UNDECIDED, UNMEASURED, Verdict
from ...hosts import vllm
from ...hosts.table import Row
from .. import plugins
from ..fallback import or_stock, say_once
from ..packed import shape_of
from ..rebind import Function
from ..routing import Gpu, in_capture, kernels, ours_runs, wants_invariance
from ..seam import Loaded
from . import norm
from .layer import core_arguments, replace_method, shape_of_layer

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


def _step(
    layer: Any, arguments: dict[str, Any], batch: _Rows, indices: Tensor, plan: _Plan
) -> None:
    qkv, b, a, out = (tensor[: len(indices)] for tensor in batch)
    if plan.with_norm:
        arguments = arguments | norm.arguments(layer, qkv, out)
    kernels.decode_step(qkv, a, b, out=out, indices=indices, workspace=plan.workspace, **arguments)


def _why_not(layer: Any) -> str | None:
    if wants_invariance(vllm.VLLM):
        return "VLLM_BATCH_INVARIANT needs the same kernels at every batch size"
    if layer.activation not in ("silu", "swish"):
        return f"the conv's activation is {layer.activation}"
    return None


def verdict(layer: Any, gpu: Gpu | None) -> Verdict:
    if layer.vllm_config.num_speculative_tokens:
        return Verdict("off", "it is for steps without drafts")
    if not layer.enable_packed_recurrent_decode:
        return Verdict("off", "it builds on packed decode")
    if why := _why_not(layer):
        return Verdict("off", why)
    if gpu is None:
        return UNDECIDED
    schedules, shape = kernels.step.schedules, shape_of_layer(layer)
    for variant in (schedules.WITH_NORM, schedules.WITHOUT_NORM):
        if schedules.most_fused_rows(ours_runs(vllm.VLLM, variant, shape, gpu), shape.HV):
            return Verdict("on", "a small batch takes one launch a layer")
    return Verdict("off", UNMEASURED, "on: `tune`")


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
    if why := _why_not(layer):
        return why
    why_no_norm = norm.why_not(layer, row, may_norm)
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
        if plan is None and not in_capture(indices):
            # This first call goes on to the separate kernels, so that they are compiled too.
            arguments = core_arguments(self, namespace, row, virtual_engine)
            vars(self)[_PLAN] = made = _make_plan(self, row, may_norm, arguments, batch, indices)
            if isinstance(made, str):
                say_once(vllm.VLLM, f"keeps conv, recurrence and norm separate: {made}")
                BOARD.withdraw(vllm.FUSED_STEP.name, made)
        elif (
            isinstance(plan, _Plan)
            and count <= len(plan.workspace)
            and not (plan.with_norm and norm.in_piecewise_graph(namespace["get_forward_context"]()))
        ):
            arguments = core_arguments(self, namespace, row, virtual_engine)
            _step(self, arguments, batch, indices[:count], plan)
            if plan.with_norm:
                norm.skip_next(self)
            return None
        return NotImplemented

    return or_stock(vllm.VLLM, vllm.FUSED_STEP, decode, stock)


def attach(layer: Loaded) -> None:
    may_norm = vllm.FUSED_NORM.name in layer.accepted
    replace_method(layer, vllm.DECODE, partial(fused, layer.namespace, layer.row, may_norm))
