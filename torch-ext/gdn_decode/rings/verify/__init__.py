"""Speculation on one checkpoint: a row's tokens, drafts included, with deferred writes."""

from typing import NamedTuple

from torch import Tensor

from ... import layout
from ...delta_rule.layout import (
    MAX_RING_LENGTH,
    SCALED_RING_DTYPES,
    check_half_reads,
    check_norm,
    check_packed_row,
    check_rings,
    check_state,
)
from ...launch import Launch, Launcher, Plan, plan_from
from ...layout import UnsupportedError
from ...schedule import Gpu, padded, power_of_2
from ..products import product_arguments
from ..schedule import MAX_TOKENS, Schedule
from . import reference, schedules
from .kernel import gdn_decode_verify_kernel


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
    cu_seqlens: Tensor
    ring_start: Tensor
    ring_count: Tensor
    z: Tensor  # if `has_norm`
    norm_weight: Tensor
    scale: float
    norm_eps: float
    gate: str
    has_norm: bool
    window: int
    first_slot: int
    half_reads: bool
    use_qk_l2norm_in_kernel: bool


def check_window(window: int, most_tokens: int) -> None:
    if not (1 <= most_tokens <= min(window, MAX_TOKENS) and window <= MAX_RING_LENGTH):
        raise UnsupportedError(
            f"expected a window of at most {MAX_RING_LENGTH}, and rings with room past it for 1 to "
            f"{MAX_TOKENS} tokens but no more than the window, got a window of {window} and room "
            f"for {most_tokens}"
        )


def _plan(gpu: Gpu, call: _Call) -> Plan:
    state, window, device = call.state, call.window, call.state.device
    HV, V, K = check_state("state", state, call.first_slot)
    shape = check_packed_row(call.mixed_qkv, call.a, call.b, call.A_log, call.dt_bias, state)
    rings = call.d_cache, call.k_cache, call.g_cache
    R = check_rings(*rings, state, shape.H, MAX_RING_LENGTH + MAX_TOKENS, SCALED_RING_DTYPES)
    check_window(window, R - window)
    T, N = len(call.mixed_qkv), layout.check_starts(call.cu_seqlens, device)
    layout.check_out(call.out, {"T": T, "HV": HV, "V": V}, device)
    layout.check_per_row("indices", call.indices, N, device, may_be_longer=True)
    for name in ("ring_start", "ring_count"):
        sizes: dict[str, int | None] = {"slots": len(state)}
        layout.expect(
            name, getattr(call, name), sizes, device, dense_from=1, dtypes=layout.INTEGERS
        )
    z, norm_weight = (call.z, call.norm_weight) if call.has_norm else (None, None)
    check_norm(z, norm_weight, call.gate, T, state)
    if call.half_reads:
        check_half_reads(call.mixed_qkv.dtype, state.dtype, K)

    def launch(schedule: Schedule) -> Launch:
        arguments = dict(
            qkv_stride=call.mixed_qkv.stride(0),
            a_stride=call.a.stride(0),
            b_stride=call.b.stride(0),
            state_stride=state.stride(0),
            d_ring_stride=call.d_cache.stride(0),
            k_ring_stride=call.k_cache.stride(0),
            g_ring_stride=call.g_cache.stride(0),
            out_stride=call.out.stride(0),
            indices_stride=call.indices.stride(0),
            starts_stride=call.cu_seqlens.stride(0),
            ring_start_stride=call.ring_start.stride(0),
            ring_count_stride=call.ring_count.stride(0),
            z_stride=call.z.stride(0),
            tokens=T,
            first_slot=call.first_slot,
            slots=len(state),
            has_norm=int(call.has_norm),
            silu_gate=int(call.gate == "silu"),
            H=shape.H,
            HV=HV,
            K=K,
            V=V,
            R=R,
            WINDOW=window,
            L2_NORM=bool(call.use_qk_l2norm_in_kernel),
            TOKENS=max(power_of_2(R - window), 4),
            RING=padded(window),
            **product_arguments(gpu, schedule, shape, call.mixed_qkv, call.half_reads),
        )
        return Launch(schedule, N * HV if T else 0, arguments)

    variant = schedules.HALF_READS if call.half_reads else schedules.FULL_READS
    return plan_from(variant.schedules(shape, gpu), N * HV, launch)


def _on_cpu(call: _Call) -> None:
    named = call._asdict()
    if not named.pop("has_norm"):
        named["z"] = None
    reference.verify_tokens(**named)


_WRITTEN = ("state", "d_cache", "k_cache", "g_cache", "out")
launcher = Launcher("verify_tokens", gdn_decode_verify_kernel, _Call, _plan, _on_cpu, _WRITTEN)


def verify_tokens(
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
    cu_seqlens: Tensor,
    ring_start: Tensor,
    ring_count: Tensor,
    *,
    window: int,
    first_slot: int = 1,
    half_reads: bool = False,
    z: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    gate: str = "silu",
    use_qk_l2norm_in_kernel: bool = True,
) -> Tensor:
    """Run each row's tokens from its slot's checkpoint and ring, and append them to the ring.

    A slot's true state is its checkpoint plus `ring_count` entries from `ring_start`, in a circle.
    Once you know how many of a row's n tokens are accepted, update both, as `ReplayDecoder` does:

        if count + n > window:  # this call has folded the old entries into the checkpoint
            start, count = (start + count) % R, 0
        count += accepted

    The arguments that are not listed are `decode_step`'s.

    Args:
        mixed_qkv: [T, 2*H*K + HV*V], after the conv.
        d_cache, k_cache, g_cache: [slots, HV, R, V] and [slots, H, R, K], both fp16 or both fp32,
            and fp32 [slots, HV, R]. What they hold is for this function and `RingFolder` alone.
        out: [T, HV, V]. Rows outside `cu_seqlens` are left alone.
        indices: [>= N], each row's slot.
        cu_seqlens: [N + 1], ascending. A row has 0 to R - window tokens. A longer one gets NaN
            and changes nothing.
        ring_start, ring_count: [slots], below R and at most `window`. They are only read.
        window: at most 32. R - window is 1 to 16, and at most `window`.
        half_reads: as in `fused_recurrent_gated_delta_rule_replayssm`. A slot is split exactly
            while its count is above 0, so accept at least one token of a row that has any.
        use_qk_l2norm_in_kernel: as in the packed function.

    Returns:
        `out`.

    Raises:
        ValueError: for a shape, dtype, stride or device that is not supported.
    """
    pair = layout.both_or_neither("`z` and `norm_weight`", z, norm_weight)
    given = pair is not None
    norm = pair or (mixed_qkv, mixed_qkv)  # stand-ins, so that one kernel serves both
    tensors = mixed_qkv, a, b, A_log, dt_bias, state, d_cache, k_cache, g_cache, out
    rows = indices, cu_seqlens, ring_start, ring_count
    options: tuple = float(scale), float(norm_eps), gate, given, window, first_slot, half_reads
    options += (use_qk_l2norm_in_kernel,)
    launcher(_Call(*tensors, *rows, *norm, *options))
    return out
