"""The recurrence as transformers calls it."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from .. import layout
from ..delta_rule.layout import check_heads
from ..delta_rule.schedule import Schedule, Shape, chunk_width
from ..launch import Launch, Launcher, Plan, plan_from
from ..schedule import Gpu
from . import reference, schedules
from .kernel import AXES, gdn_decode_recurrent_kernel


class _Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    old: Tensor | None
    out: Tensor
    new: Tensor
    scale: float
    l2_norm: bool


def _plan(gpu: Gpu, call: _Call) -> Plan:
    k, v, old = call.k, call.v, call.old
    (B, T, H, K), (HV, V), device = k.shape, v.shape[2:], (v if old is None else old).device
    check_heads("value", HV, V, K, device)
    if H < 1 or HV % H:
        raise ValueError(f"`key`: expected a number of heads that divides `value`'s {HV}, got {H}")
    for name, x in (("query", call.q), ("key", k)):
        layout.expect(name, x, {"B": B, "T": T, "H": H, "K": K}, device, dense_from=4)
    layout.expect("value", v, {"B": B, "T": T, "HV": HV, "V": V}, device, dense_from=4)
    for name, x in (("g", call.g), ("beta", call.beta)):
        layout.expect(name, x, {"B": B, "T": T, "HV": HV}, device, dense_from=3)
    if old is not None:
        sizes: dict[str, int | None] = {"B": B, "HV": HV, "K": K, "V": V}
        layout.expect("initial_state", old, sizes, device, dense_from=1)
    strides = {
        f"{name}_{axis}": stride
        for name, axes in AXES.items()
        for axis, stride in zip(axes, getattr(call, name).stride(), strict=True)
    }

    def launch(schedule: Schedule) -> Launch:
        columns = chunk_width(V, torch.float32, schedule)
        arguments = dict(
            strides,
            old_stride=layout.row_stride(old),
            T=T,
            H=H,
            HV=HV,
            K=K,
            V=V,
            L2_NORM=bool(call.l2_norm),
            SINGLE=T == 1,
            PADDED_K=triton.next_power_of_2(K),
            COLUMNS=columns,
            DEPENDENT_LAUNCH=schedule.dependent_launch,
        )
        return Launch(schedule, B * HV * triton.cdiv(V, columns), arguments)

    shape = Shape(H, HV, K, V, call.new.dtype)
    return plan_from(schedules.RECURRENT.schedules(shape, gpu), B * HV, launch)


def _on_cpu(call: _Call) -> None:
    out, new = reference.fused_recurrent_gated_delta_rule(
        call.q, call.k, call.v, call.g, call.beta, call.old, use_qk_l2norm_in_kernel=call.l2_norm
    )
    call.out.copy_(out)
    call.new.copy_(new)


launcher = Launcher("recurrent", gdn_decode_recurrent_kernel, _Call, _plan, _on_cpu, ("out", "new"))


def fused_recurrent_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Run each row's tokens from its state, which is left as it is. q is scaled by K ** -0.5.

    Args:
        query, key: [B, T, H, K], and value: [B, T, HV, V], with any strides.
        g, beta: [B, T, HV], the log decay, and beta after its sigmoid.
        initial_state: [B, HV, K, V], dense within a row; zero by default.

    Returns:
        (output, new state). The output has value's shape and query's dtype. The state is fp32,
        or None without `output_final_state`.

    Raises:
        ValueError: for a shape, dtype, stride or device that is not supported.
    """
    if key.ndim != 4 or value.ndim != 4:
        raise ValueError(
            "`key` and `value`: expected shapes [B, T, H, K] and [B, T, HV, V], "
            f"got {list(key.shape)} and {list(value.shape)}"
        )
    (B, _, HV, V), K = value.shape, key.shape[3]
    out, new = query.new_empty(value.shape), query.new_empty((B, HV, K, V), dtype=torch.float32)
    tensors = query, key, value, g, beta, initial_state, out, new
    launcher(_Call(*tensors, max(K, 1) ** -0.5, use_qk_l2norm_in_kernel))
    return out, new if output_final_state else None
