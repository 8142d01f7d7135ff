"""A layer's whole decode step with deferred writes."""

from typing import NamedTuple

import triton
from torch import Tensor

from ... import layout
from ...delta_rule.layout import (
    MAX_RING_LENGTH,
    SCALED_RING_DTYPES,
    check_conv,
    check_half_reads,
    check_norm,
    check_packed_row,
    check_rings,
    check_state,
)
from ...delta_rule.schedule import Schedule as ConvSchedule
from ...launch import Launch, Launcher, Plan, plan_from
from ...layout import UnsupportedError
from ...schedule import Gpu, padded
from ..products import product_arguments
from ..schedule import Schedule
from . import reference, schedules
from .ages import entries_of as entries_of
from .kernel import gdn_decode_deferred_conv_kernel, gdn_decode_deferred_kernel


class _Call(NamedTuple):
    mixed_qkv: Tensor
    a: Tensor
    b: Tensor
    A_log: Tensor
    dt_bias: Tensor
    state: Tensor
    d_cache: Tensor
    k_cache: Tensor
    g_cache: Tensor
    out: Tensor
    indices: Tensor
    ring_indices: Tensor  # `indices`, unless `rings_are_apart`
    ages: Tensor
    conv_state: Tensor
    conv_weight: Tensor
    conv_bias: Tensor | None
    z: Tensor  # if `has_norm`
    norm_weight: Tensor
    parts: Tensor  # scratch, for the conv's output
    scale: float
    norm_eps: float
    gate: str
    has_norm: bool
    first_slot: int
    half_reads: bool
    rings_are_apart: bool


def _plan(gpu: Gpu, call: _Call) -> Plan:
    state, device = call.state, call.state.device
    HV, V, K = check_state("state", state, call.first_slot)
    shape = check_packed_row(call.mixed_qkv, call.a, call.b, call.A_log, call.dt_bias, state)
    (B, channels), rings = call.mixed_qkv.shape, (call.d_cache, call.k_cache, call.g_cache)
    limits = MAX_RING_LENGTH, SCALED_RING_DTYPES, call.rings_are_apart
    if (R := check_rings(*rings, state, shape.H, *limits)) < 2:
        raise UnsupportedError(f"`d_cache`: expected a length L of 2 to {MAX_RING_LENGTH}, got 1")
    one = {"1": 1} if call.out.ndim == 4 else {}
    layout.check_out(call.out, {"B": B, **one, "HV": HV, "V": V}, device)
    layout.check_per_row("indices", call.indices, B, device)
    for name in ("ring_indices", "ages"):
        layout.check_per_row(name, getattr(call, name), B, device, may_be_longer=True)
    width = check_conv(call.conv_state, call.conv_weight, call.conv_bias, state, channels)
    z, norm_weight = (call.z, call.norm_weight) if call.has_norm else (None, None)
    check_norm(z, norm_weight, call.gate, B, state)
    if call.half_reads:
        check_half_reads(call.mixed_qkv.dtype, state.dtype, K)

    def launch(schedule: Schedule) -> Launch:
        arguments = dict(
            a_stride=call.a.stride(0),
            b_stride=call.b.stride(0),
            state_stride=state.stride(0),
            d_ring_stride=call.d_cache.stride(0),
            k_ring_stride=call.k_cache.stride(0),
            g_ring_stride=call.g_cache.stride(0),
            out_stride=call.out.stride(0),
            indices_stride=call.indices.stride(0),
            ring_indices_stride=call.ring_indices.stride(0),
            ages_stride=call.ages.stride(0),
            z_stride=call.z.stride(0),
            first_slot=call.first_slot,
            slots=len(state),
            rings=len(call.d_cache),
            has_norm=int(call.has_norm),
            silu_gate=int(call.gate == "silu"),
            H=shape.H,
            HV=HV,
            K=K,
            V=V,
            R=R,
            RING=padded(R - 1),
            **product_arguments(gpu, schedule, shape, call.mixed_qkv, call.half_reads),
        )
        return Launch(schedule, B * HV, arguments, gdn_decode_deferred_kernel)

    block = min(padded(channels), 1 << 14 if gpu.interpreted else 256)
    conv = dict(
        qkv_stride=call.mixed_qkv.stride(0),
        indices_stride=call.indices.stride(0),
        history_stride=call.conv_state.stride(0),
        first_slot=call.first_slot,
        slots=len(state),
        D=channels,
        WIDTH=width,
        HISTORY=call.conv_state.stride()[1:],
        WEIGHTS=call.conv_weight.stride(),
        BLOCK=block,
        DEPENDENT_LAUNCH=gpu.overlaps_launches,
    )
    programs, schedule = (
        B * triton.cdiv(channels, block),
        ConvSchedule(block, 1, 4, gpu.overlaps_launches),
    )
    before = [Launch(schedule, programs, conv, gdn_decode_deferred_conv_kernel)]
    variant = schedules.HALF_READS if call.half_reads else schedules.FULL_READS
    return plan_from(variant.schedules(shape, gpu), B * HV, launch)._replace(before=before)


def _on_cpu(call: _Call) -> None:
    named = call._asdict()
    del named["parts"], named["rings_are_apart"]
    if not named.pop("has_norm"):
        named["z"] = None
    reference.deferred_step(**named)


_WRITTEN = ("state", "d_cache", "k_cache", "g_cache", "out", "conv_state", "parts")
launcher = Launcher(
    "deferred_step",
    gdn_decode_deferred_kernel,
    _Call,
    _plan,
    _on_cpu,
    _WRITTEN,
    [gdn_decode_deferred_conv_kernel],
)


def deferred_step(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    state: Tensor,
    d_cache: Tensor,
    k_cache: Tensor,
    g_cache: Tensor,
    out: Tensor,
    indices: Tensor,
    ages: Tensor,
    *,
    conv_state: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None = None,
    z: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    gate: str = "silu",
    first_slot: int = 1,
    half_reads: bool = False,
    ring_indices: Tensor | None = None,
) -> Tensor:
    """`decode_step`, which appends each token to its slot's ring and seldom writes the state.

    Add 1 to a slot's age after each step. Before anything else reads the slot, fold it with
    `RingFolder`, for which `deferred.entries_of(ages, L)` gives start and count. Its age is then 0.
    The arguments that are not listed are `decode_step`'s.

    Args:
        d_cache, k_cache, g_cache: [slots, HV, L, V] and [slots, H, L, K], both fp16 or both fp32,
            and fp32 [slots, HV, L]. L is 2 to 32. What they hold is for this function and
            `RingFolder` alone.
        ages: [>= B], the steps that each row's slot has taken since it held its true state.
        half_reads: as in `fused_recurrent_gated_delta_rule_replayssm`. A slot is split exactly
            while its age is above 0.
        ring_indices: [>= B], each row's ring, if that is not its slot's. The three caches may then
            hold any number of rings, from 0 on. A row whose ring they lack gets NaN.

    Returns:
        `out`.

    Raises:
        ValueError: for a shape, dtype, stride or device that is not supported.
    """
    pair = layout.both_or_neither("`z` and `norm_weight`", z, norm_weight)
    norm = pair or (mixed_qkv, mixed_qkv)  # stand-ins, so that one kernel serves both
    parts = mixed_qkv.new_empty(2 * mixed_qkv.numel())
    tensors = mixed_qkv, a, b, A_log, dt_bias, state, d_cache, k_cache, g_cache, out
    rows = indices, indices if ring_indices is None else ring_indices, ages
    options: tuple = float(scale), float(norm_eps), gate, pair is not None, first_slot, half_reads
    options += (ring_indices is not None,)
    launcher(_Call(*tensors, *rows, conv_state, conv_weight, conv_bias, *norm, parts, *options))
    return out
