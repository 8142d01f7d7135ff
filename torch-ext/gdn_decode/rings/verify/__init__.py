"""Speculation on one checkpoint: a row's tokens, drafts included, with deferred writes."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import layout
from ...delta_rule.layout import (
    MAX_RING_LENGTH,
    SCALED_RING_DTYPES,
    check_arrivals,
    check_conv,
    check_half_reads,
    check_norm,
    check_packed_row,
    check_rings,
    check_state,
)
from ...launch import Launch, Launcher, Plan, plan_from
from ...layout import UnsupportedError, row_stride
from ...schedule import Gpu, padded, power_of_2
from ..products import product_arguments
from ..schedule import MAX_TOKENS, Schedule
from . import reference, schedules
from .conv import Conv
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
    ring_indices: Tensor  # `indices`, unless `rings_are_apart`
    cu_seqlens: Tensor
    ring_start: Tensor
    ring_count: Tensor
    z: Tensor  # if `has_norm`
    norm_weight: Tensor
    convolved: Tensor | None  # scratch
    conv_state: Tensor | None
    conv_weight: Tensor | None
    conv_bias: Tensor | None
    num_accepted_tokens: Tensor | None
    workspace: Tensor | None
    scale: float
    norm_eps: float
    gate: str
    has_norm: bool
    window: int
    first_slot: int
    half_reads: bool
    use_qk_l2norm_in_kernel: bool
    rings_are_apart: bool


def check_window(window: int, most_tokens: int) -> None:
    if not (1 <= most_tokens <= min(window, MAX_TOKENS) and window <= MAX_RING_LENGTH):
        raise UnsupportedError(
            f"expected a window of at most {MAX_RING_LENGTH}, and rings with room past it for 1 to "
            f"{MAX_TOKENS} tokens but no more than the window, got a window of {window} and room "
            f"for {most_tokens}"
        )


def _checked_conv(call: _Call, H: int, N: int, room: int) -> Conv | None:
    history, weight = call.conv_state, call.conv_weight
    accepted, workspace, device = call.num_accepted_tokens, call.workspace, call.state.device
    if all(x is None for x in (history, weight, call.conv_bias, accepted, workspace)):
        return None
    if history is None or weight is None or accepted is None or workspace is None:
        raise ValueError(
            "the conv: expected `conv_state`, `conv_weight` and `num_accepted_tokens`, got a part"
        )
    width = check_conv(history, weight, call.conv_bias, call.state, call.mixed_qkv.shape[1])
    layout.check_per_row("num_accepted_tokens", accepted, N, device, may_be_longer=True)
    check_arrivals(workspace, N, H, device)
    strides = history.stride(1), history.stride(2), weight.stride(0), weight.stride(1)
    return Conv(width, history.shape[2], *strides, reference.most_tokens(room, history, weight))


def _plan(gpu: Gpu, call: _Call) -> Plan:
    state, window, device = call.state, call.window, call.state.device
    HV, V, K = check_state("state", state, call.first_slot)
    shape = check_packed_row(call.mixed_qkv, call.a, call.b, call.A_log, call.dt_bias, state)
    rings = call.d_cache, call.k_cache, call.g_cache
    limits = MAX_RING_LENGTH + MAX_TOKENS, SCALED_RING_DTYPES, call.rings_are_apart
    R = check_rings(*rings, state, shape.H, *limits)
    check_window(window, R - window)
    T, N = len(call.mixed_qkv), layout.check_starts(call.cu_seqlens, device)
    layout.check_out(call.out, {"T": T, "HV": HV, "V": V}, device)
    for name in ("indices", "ring_indices"):
        layout.check_per_row(name, getattr(call, name), N, device, may_be_longer=True)
    for name in ("ring_start", "ring_count"):
        sizes: dict[str, int | None] = {"slots": len(state)}
        layout.expect(
            name, getattr(call, name), sizes, device, dense_from=1, dtypes=layout.INTEGERS
        )
    z, norm_weight = (call.z, call.norm_weight) if call.has_norm else (None, None)
    check_norm(z, norm_weight, call.gate, T, state)
    if call.half_reads:
        check_half_reads(call.mixed_qkv.dtype, state.dtype, K)
    conv = _checked_conv(call, shape.H, N, R - window)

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
            ring_indices_stride=call.ring_indices.stride(0),
            starts_stride=call.cu_seqlens.stride(0),
            ring_start_stride=call.ring_start.stride(0),
            ring_count_stride=call.ring_count.stride(0),
            z_stride=call.z.stride(0),
            convolved_stride=row_stride(call.convolved),
            history_stride=row_stride(call.conv_state),
            accepted_stride=row_stride(call.num_accepted_tokens),
            tokens=T,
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
            WINDOW=window,
            MOST=conv.tokens if conv else R - window,
            CONV=conv,
            L2_NORM=bool(call.use_qk_l2norm_in_kernel),
            TOKENS=max(power_of_2(R - window), 4),
            RING=padded(window),
            **product_arguments(gpu, schedule, shape, call.mixed_qkv, call.half_reads),
        )
        return Launch(schedule, N * HV if T else 0, arguments)

    variant = schedules.HALF_READS if call.half_reads else schedules.FULL_READS
    plan = plan_from(variant.schedules(shape, gpu), N * HV, launch)
    return plan._replace(compiles_slowly=conv is not None)


def _on_cpu(call: _Call) -> None:
    named = call._asdict()
    if not named.pop("has_norm"):
        named["z"] = None
    del named["convolved"], named["rings_are_apart"]
    reference.verify_tokens(**named)


_WRITTEN = ("state", "d_cache", "k_cache", "g_cache", "out", "convolved", "conv_state", "workspace")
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
    conv_state: Tensor | None = None,
    conv_weight: Tensor | None = None,
    conv_bias: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    workspace: Tensor | None = None,
    ring_indices: Tensor | None = None,
) -> Tensor:
    """Run each row's tokens from its slot's checkpoint and ring, and append them to the ring.

    A slot's true state is its checkpoint plus `ring_count` entries from `ring_start`, in a circle.
    Once you know how many of a row's n tokens are accepted, update both, as `ReplayDecoder` does:

        if count + n > window:  # this call has folded the old entries into the checkpoint
            start, count = (start + count) % R, 0
        count += accepted

    The arguments that are not listed are `decode_step`'s.

    Args:
        mixed_qkv: [T, 2*H*K + HV*V]. It is after the conv, unless `conv_state` is given.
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
        conv_state: [slots, D, width - 2 + a row's most tokens]. Turns on the conv with SiLU, whose
            result is rounded to `mixed_qkv`'s dtype. The history keeps all of this step's inputs.
        num_accepted_tokens: [>= N], needed with it: how many of the row's last step count. It
            is 1 for a history that `decode_step` or `prefill_step` left.
        workspace: as in `decode_step`, of [>= N, H].
        ring_indices: [>= N], as in `deferred_step`. The starts and counts stay by slot.

    Returns:
        `out`.

    Raises:
        ValueError: for a shape, dtype, stride or device that is not supported.
    """
    pair = layout.both_or_neither("`z` and `norm_weight`", z, norm_weight)
    given = pair is not None
    norm = pair or (mixed_qkv, mixed_qkv)  # stand-ins, so that one kernel serves both
    tensors = mixed_qkv, a, b, A_log, dt_bias, state, d_cache, k_cache, g_cache, out
    rings = indices if ring_indices is None else ring_indices
    rows = indices, rings, cu_seqlens, ring_start, ring_count
    options: tuple = float(scale), float(norm_eps), gate, given, window, first_slot, half_reads
    options += use_qk_l2norm_in_kernel, ring_indices is not None
    convolved = None
    if conv_state is not None:
        convolved = mixed_qkv.new_empty(mixed_qkv.shape)
        if workspace is None:
            workspace = indices.new_zeros(
                *indices.shape[:1], *k_cache.shape[1:2], dtype=torch.int32
            )
    conv = convolved, conv_state, conv_weight, conv_bias, num_accepted_tokens, workspace
    launcher(_Call(*tensors, *rows, *norm, *conv, *options))
    return out
