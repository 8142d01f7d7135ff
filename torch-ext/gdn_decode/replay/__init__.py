"""One decode step with deferred writes."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from .. import layout
from ..delta_rule.layout import (
    MAX_RING_LENGTH,
    check_half_reads,
    check_packed_row,
    check_rings,
    check_state,
)
from ..delta_rule.schedule import Schedule, chunk_width
from ..launch import Launch, Launcher, Plan, plan_from
from ..schedule import Gpu, padded
from . import reference, schedules
from .balance import GROUP
from .kernel import gdn_decode_replay_kernel


class _Call(NamedTuple):
    mixed_qkv: Tensor
    a: Tensor
    b: Tensor
    A_log: Tensor
    dt_bias: Tensor
    initial_state: Tensor
    d_cache: Tensor
    k_cache: Tensor
    g_cache: Tensor
    out: Tensor
    ssm_state_indices: Tensor
    write_pos: Tensor
    is_flush: Tensor
    scale: float
    use_qk_l2norm_in_kernel: bool
    first_slot: int
    half_reads: bool


def _plan(gpu: Gpu, call: _Call) -> Plan:
    state, indices, half_reads = call.initial_state, call.ssm_state_indices, call.half_reads
    HV, V, K = check_state("initial_state", state, call.first_slot)
    shape = check_packed_row(call.mixed_qkv, call.a, call.b, call.A_log, call.dt_bias, state)
    B, device = len(call.mixed_qkv), state.device
    L = check_rings(call.d_cache, call.k_cache, call.g_cache, state, shape.H, MAX_RING_LENGTH)
    layout.check_out(call.out, {"B": B, "1": 1, "HV": HV, "V": V}, device)
    layout.check_per_row("ssm_state_indices", indices, B, device)
    layout.check_per_row("write_pos", call.write_pos, B, device, may_be_longer=True)
    flags = (torch.int8, torch.bool)
    layout.check_per_row("is_flush", call.is_flush, B, device, may_be_longer=True, dtypes=flags)
    if half_reads:
        check_half_reads(call.mixed_qkv.dtype, state.dtype, K)

    def launch(schedule: Schedule) -> Launch:
        rows = min(schedule.rows * schedule.tiles, padded(V))
        spare = min(schedule.spare, B * (schedule.tiles - 1))
        arguments = dict(
            qkv_stride=call.mixed_qkv.stride(0),
            a_stride=call.a.stride(0),
            b_stride=call.b.stride(0),
            state_stride=state.stride(0),
            d_ring_stride=call.d_cache.stride(0),
            k_ring_stride=call.k_cache.stride(0),
            g_ring_stride=call.g_cache.stride(0),
            out_stride=call.out.stride(0),
            indices_stride=indices.stride(0),
            position_stride=call.write_pos.stride(0),
            flush_stride=call.is_flush.stride(0),
            first_slot=call.first_slot,
            slots=len(state),
            batch=B,
            spare=spare,
            H=shape.H,
            HV=HV,
            K=K,
            V=V,
            L=L,
            L2_NORM=bool(call.use_qk_l2norm_in_kernel),
            HALF_READS=bool(half_reads),
            RING=padded(L),
            PADDED_K=padded(K),
            CHUNK=chunk_width(K, torch.bfloat16 if half_reads else state.dtype, schedule),
            TILE=min(schedule.rows, rows),
            ROWS=rows,
            PRECISION=gpu.fp32_products,
            DEPENDENT_LAUNCH=schedule.dependent_launch,
            BALANCED=schedule.spare > 0,
        )
        turns = B + spare * triton.cdiv(B, GROUP.value)
        return Launch(schedule, turns * HV * triton.cdiv(V, rows), arguments)

    variant = schedules.HALF_READS if half_reads else schedules.FULL_READS
    return plan_from(variant.schedules(shape, gpu), B * HV, launch)


def _on_cpu(call: _Call) -> None:
    reference.fused_recurrent_gated_delta_rule_replayssm(**call._asdict())


_WRITTEN = ("initial_state", "d_cache", "k_cache", "g_cache", "out")
launcher = Launcher("replay_decode", gdn_decode_replay_kernel, _Call, _plan, _on_cpu, _WRITTEN)


def fused_recurrent_gated_delta_rule_replayssm(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    d_cache: Tensor,
    k_cache: Tensor,
    g_cache: Tensor,
    out: Tensor,
    ssm_state_indices: Tensor,
    write_pos: Tensor,
    is_flush: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    first_slot: int = 1,
    half_reads: bool = False,
) -> tuple[Tensor, Tensor]:
    """Advance each row by one token, and write its state only on a flush.

    Between flushes a slot of `initial_state` is a stale checkpoint. This is vLLM's interface, whose
    rings are not scaled: they have their dtype's range. `ReplayDecoder` keeps scaled ones for you.
    The arguments that are not listed are the packed function's.

    Args:
        d_cache: [slots, HV, L, V], each token's delta. L is at most 32.
        k_cache: [slots, H, L, K], each token's normalised key, in `d_cache`'s dtype.
        g_cache: fp32 [slots, HV, L], each token's log decay.
        write_pos: [>= B], the number of tokens in each row's rings, 0 to L.
        is_flush: int8 or bool [>= B]. If set, the rings and this token are folded into the
            state, and the row's next `write_pos` is 0. Otherwise this token is appended, which
            needs a `write_pos` below L.
        half_reads: between flushes, keep the checkpoint split into high and low halves, and
            read only the high ones. It changes rounding, and nothing else may read the slot
            until the next flush. Needs bf16 inputs, an fp32 state and K=128.

    Returns:
        (out, initial_state), the tensors that were passed.

    Raises:
        ValueError: for a shape, dtype, stride or device that is not supported.
    """
    tensors = mixed_qkv, a, b, A_log, dt_bias, initial_state, d_cache, k_cache, g_cache, out
    rows = ssm_state_indices, write_pos, is_flush
    launcher(_Call(*tensors, *rows, float(scale), use_qk_l2norm_in_kernel, first_slot, half_reads))
    return out, initial_state
