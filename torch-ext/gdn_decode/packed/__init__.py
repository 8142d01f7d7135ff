"""One decode step from packed q, k and v."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from .. import layout
from ..delta_rule.layout import check_packed_row, check_state
from ..delta_rule.schedule import Schedule, tiling
from ..launch import Launch, Launcher, Plan, plan_from
from ..schedule import Gpu
from . import reference, schedules
from .kernel import gdn_decode_packed_kernel


class _Call(NamedTuple):
    mixed_qkv: Tensor
    a: Tensor
    b: Tensor
    A_log: Tensor
    dt_bias: Tensor
    initial_state: Tensor
    out: Tensor
    ssm_state_indices: Tensor
    scale: float
    use_qk_l2norm_in_kernel: bool
    first_slot: int
    prefetch_state: bool


def _plan(gpu: Gpu, call: _Call) -> Plan:
    state, indices = call.initial_state, call.ssm_state_indices
    HV, V, K = check_state("initial_state", state, call.first_slot)
    shape = check_packed_row(call.mixed_qkv, call.a, call.b, call.A_log, call.dt_bias, state)
    B, device = len(call.mixed_qkv), state.device
    layout.check_out(call.out, {"B": B, "1": 1, "HV": HV, "V": V}, device)
    layout.check_per_row("ssm_state_indices", indices, B, device)

    def launch(schedule: Schedule) -> Launch:
        chunk, band, bands = tiling(shape, gpu, schedule)
        arguments = dict(
            qkv_stride=call.mixed_qkv.stride(0),
            a_stride=call.a.stride(0),
            b_stride=call.b.stride(0),
            state_stride=state.stride(0),
            out_stride=call.out.stride(0),
            indices_stride=indices.stride(0),
            first_slot=call.first_slot,
            slots=len(state),
            H=shape.H,
            HV=HV,
            K=K,
            V=V,
            L2_NORM=bool(call.use_qk_l2norm_in_kernel),
            CHUNK=chunk,
            BAND=band,
            BANDS_PER_TILE=min(triton.cdiv(schedule.rows, band), bands),
            BANDS=bands,
            OUT_BANDS=triton.next_power_of_2(bands),
            DEPENDENT_LAUNCH=schedule.dependent_launch,
            PREFETCH=schedule.prefetch,
        )
        return Launch(schedule, B * HV * triton.cdiv(V, bands * band), arguments)

    variant = schedules.PREFETCH if call.prefetch_state else schedules.PLAIN
    return plan_from(variant.schedules(shape, gpu), B * HV, launch)


def _on_cpu(call: _Call) -> None:
    reference.fused_recurrent_gated_delta_rule_packed_decode(**call._asdict())


launcher = Launcher(
    "packed_decode", gdn_decode_packed_kernel, _Call, _plan, _on_cpu, ("initial_state", "out")
)


def fused_recurrent_gated_delta_rule_packed_decode(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    out: Tensor,
    ssm_state_indices: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    first_slot: int = 1,
    prefetch_state: bool = False,
) -> tuple[Tensor, Tensor]:
    """Advance each row's state by one token, in place, and write its output.

    Args:
        mixed_qkv: [B, 2*H*K + HV*V], each row q, then k, then v.
        a, b: [B, HV], the inputs of the decay and of beta.
        A_log, dt_bias: [HV], the decay's weights.
        scale: multiplies q, after its normalisation.
        initial_state: [slots, HV, V, K], the pool of states. Dense within a slot.
        out: [B, 1, HV, V].
        ssm_state_indices: [B], each row's slot. No two live rows may share one.
        use_qk_l2norm_in_kernel: divide q and k by sqrt(sum of squares + 1e-6).
        first_slot: a row whose slot is below this, or past the pool, is padding. Its output is
            zero and nothing else is read or written for it.
        prefetch_state: your promise that the kernel just before this one writes neither the
            state nor the indices, so that they may be loaded before it ends.

    Returns:
        (out, initial_state), the tensors that were passed.

    Raises:
        ValueError: for a shape, dtype, stride or device that is not supported.
    """
    tensors = mixed_qkv, a, b, A_log, dt_bias, initial_state, out, ssm_state_indices
    # A compiler, not the caller, decides which kernel runs before this one.
    prefetch = prefetch_state and not torch.compiler.is_compiling()
    launcher(_Call(*tensors, float(scale), use_qk_l2norm_in_kernel, first_slot, prefetch))
    return out, initial_state
