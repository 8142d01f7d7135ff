"""A layer's whole decode step in one launch."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from .. import layout
from ..delta_rule.layout import (
    check_arrivals,
    check_conv,
    check_norm,
    check_packed_row,
    check_state,
)
from ..delta_rule.schedule import Schedule, chunk_width
from ..launch import Launch, Launcher, Plan, plan_from
from ..schedule import Gpu
from . import reference, schedules
from .kernel import gdn_decode_step_kernel


class _Call(NamedTuple):
    mixed_qkv: Tensor
    a: Tensor
    b: Tensor
    A_log: Tensor
    dt_bias: Tensor
    state: Tensor
    out: Tensor
    indices: Tensor
    conv_state: Tensor
    conv_weight: Tensor
    conv_bias: Tensor | None
    z: Tensor | None
    norm_weight: Tensor | None
    workspace: Tensor
    has_initial_state: Tensor | None
    scale: float
    norm_eps: float
    gate: str
    first_slot: int
    prefetch_state: bool


def _plan(gpu: Gpu, call: _Call) -> Plan:
    state, z = call.state, call.z
    HV, V, K = check_state("state", state, call.first_slot)
    shape = check_packed_row(call.mixed_qkv, call.a, call.b, call.A_log, call.dt_bias, state)
    (B, channels), device = call.mixed_qkv.shape, state.device
    one = {"1": 1} if call.out.ndim == 4 else {}
    layout.check_out(call.out, {"B": B, **one, "HV": HV, "V": V}, device)
    layout.check_per_row("indices", call.indices, B, device)
    if (resumes := call.has_initial_state) is not None:
        layout.check_per_row("has_initial_state", resumes, B, device, dtypes=layout.FLAGS)
    width = check_conv(call.conv_state, call.conv_weight, call.conv_bias, state, channels)
    check_norm(z, call.norm_weight, call.gate, B, state)
    check_arrivals(call.workspace, B, shape.H, device)

    def launch(schedule: Schedule) -> Launch:
        if call.prefetch_state and gpu.overlaps_launches:
            schedule = schedule._replace(dependent_launch=True)
        whole = triton.next_power_of_2(V)  # the norm spans a head, so with it a head is a program
        rows = min(schedule.rows, whole) if z is None else whole
        arguments = dict(
            qkv_stride=call.mixed_qkv.stride(0),
            a_stride=call.a.stride(0),
            b_stride=call.b.stride(0),
            state_stride=state.stride(0),
            out_stride=call.out.stride(0),
            indices_stride=call.indices.stride(0),
            history_stride=call.conv_state.stride(0),
            z_stride=layout.row_stride(z),
            initial_stride=layout.row_stride(resumes),
            first_slot=call.first_slot,
            slots=len(state),
            H=shape.H,
            HV=HV,
            K=K,
            V=V,
            WIDTH=width,
            HISTORY=call.conv_state.stride()[1:],
            WEIGHTS=call.conv_weight.stride(),
            SILU_GATE=call.gate == "silu",
            CHUNK=chunk_width(K, state.dtype, schedule),
            PADDED_K=triton.next_power_of_2(K),
            ROWS=rows,
            DEPENDENT_LAUNCH=schedule.dependent_launch,
            PREFETCH=schedule.dependent_launch and bool(call.prefetch_state),
        )
        return Launch(schedule, B * HV * triton.cdiv(V, rows), arguments)

    variant = schedules.WITHOUT_NORM if z is None else schedules.WITH_NORM
    return plan_from(variant.schedules(shape, gpu), B * HV, launch)


def _on_cpu(call: _Call) -> None:
    reference.decode_step(**call._asdict())


_WRITTEN = ("state", "out", "conv_state", "workspace")
launcher = Launcher("decode_step", gdn_decode_step_kernel, _Call, _plan, _on_cpu, _WRITTEN)


def decode_step(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    state: Tensor,
    out: Tensor,
    indices: Tensor,
    *,
    conv_state: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None = None,
    z: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    gate: str = "silu",
    first_slot: int = 1,
    prefetch_state: bool = False,
    workspace: Tensor | None = None,
    has_initial_state: Tensor | None = None,
) -> Tensor:
    """Run the conv update with SiLU, the recurrence and, given `z`, the gated RMSNorm.

    Nothing is rounded between the three, and q and k are always L2-normalised. The arguments
    that are not listed are the packed function's.

    Args:
        mixed_qkv: [B, D] with D = 2*H*K + HV*V, before the conv. It is not changed.
        out: [B, HV, V] or [B, 1, HV, V].
        conv_state: [slots, D, >= width - 1], with any strides. The first width - 1 entries are
            the history, oldest first, and are shifted in place.
        conv_weight: [D, width], for a width of 2 to 4.
        conv_bias: [D].
        z: [B, HV, V], the input of the norm's gate.
        norm_weight: [V], needed with `z`.
        gate: "silu" or "sigmoid".
        workspace: zeroed int32 [>= B, H], left zeroed. Calls that may run at the same time need
            one each. None allocates one, which costs a second launch.
        has_initial_state: [B]. Where false, state and history start from zero.

    Returns:
        `out`.

    Raises:
        ValueError: for a shape, dtype, stride or device that is not supported.
    """
    workspace = _new_workspace(mixed_qkv, state) if workspace is None else workspace
    tensors = mixed_qkv, a, b, A_log, dt_bias, state, out, indices
    fused = conv_state, conv_weight, conv_bias, z, norm_weight, workspace, has_initial_state
    prefetch = prefetch_state and not torch.compiler.is_compiling()
    launcher(_Call(*tensors, *fused, float(scale), float(norm_eps), gate, first_slot, prefetch))
    return out


def _new_workspace(mixed_qkv: Tensor, state: Tensor) -> Tensor:
    """Shapes that make no sense pass here, so that the checks can name the fault."""
    B, H = 0, 0
    if mixed_qkv.ndim == 2 and state.ndim == 4 and state.shape[3]:
        (B, channels), (_, HV, V, K) = mixed_qkv.shape, state.shape
        H = max(channels - HV * V, 0) // (2 * K)
    return torch.zeros((B, H), dtype=torch.int32, device=state.device)
