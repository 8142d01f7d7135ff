"""The first launch: the conv, and the norms of q and k."""

import triton
import triton.language as tl

from ..arithmetic import LOG2_E, rounded
from ..delta_rule.recurrence import is_live, is_set
from .chunks import CHUNK, find_chunk
from .fp16 import largest_of, peak_at

TABLES = (
    *("cu_seqlens_ptr", "checkpoint_offsets_ptr", "starts_stride", "offsets_stride"),
    *("has_checkpoints", "tokens", "sequences"),
)
SLOTS = (
    *("indices_ptr", "has_initial_state_ptr", "indices_stride", "initial_stride"),
    *("first_slot", "slots"),
)


@triton.jit
def _per_channel(
    ptr: tl.tensor, stride: tl.constexpr, offset: tl.tensor, size: tl.tensor, LANES: tl.constexpr
) -> tl.tensor:
    lanes = tl.arange(0, LANES)
    x = tl.load(ptr + (offset + lanes) * stride, lanes < size, other=0.0).to(tl.float32)
    return x[None, :]


@triton.jit
def _silu(x: tl.tensor) -> tl.tensor:
    """`tl.sigmoid` takes twice the instructions, to treat subnormal numbers with care."""
    root = tl.rsqrt(1 + tl.exp2(x * -LOG2_E))
    return x * root * root


@triton.jit(do_not_specialize=[*TABLES, *SLOTS])
def gdn_decode_prefill_conv_kernel(
    mixed_qkv_ptr: tl.tensor,
    state_ptr: tl.tensor,
    conv_state_ptr: tl.tensor,
    conv_weight_ptr: tl.tensor,
    conv_bias_ptr: tl.tensor | None,
    workspace_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor,
    checkpoint_offsets_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    has_initial_state_ptr: tl.tensor,
    scale: tl.float32,
    starts_stride: tl.int64,
    offsets_stride: tl.int64,
    has_checkpoints: tl.int32,
    tokens: tl.int32,
    sequences: tl.int32,
    qkv_stride: tl.int64,
    history_stride: tl.int64,
    indices_stride: tl.int64,
    initial_stride: tl.int64,
    first_slot: tl.int64,
    slots: tl.int64,
    state_stride: tl.int64,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SCRATCH: tl.constexpr,
    WIDTH: tl.constexpr,
    HISTORY: tl.constexpr,  # strides: (channel, tap)
    WEIGHTS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """q, k, v = SiLU(conv(history, mixed_qkv));  q <- scale q / |q|;  k <- k / |k|

    mixed_qkv [T, D]    conv_state [slots, D, >= WIDTH - 1]    conv_weight [D, WIDTH]

    A program takes one head of q, k or v in one chunk. A thread walks along RUN tokens, so that it
    loads each input once and not WIDTH times.
    """
    PADDED_K: tl.constexpr = SCRATCH[0]
    PADDED_V: tl.constexpr = SCRATCH[1]
    LANES: tl.constexpr = PADDED_K if PADDED_K > PADDED_V else PADDED_V
    HEADS: tl.constexpr = 2 * H + HV
    IS_FP16: tl.constexpr = workspace_ptr.dtype.element_ty == tl.float16
    head = tl.program_id(0) % HEADS
    is_value = head >= 2 * H
    lanes = tl.arange(0, LANES)[None, :]
    offset = tl.where(is_value, 2 * H * K + (head - 2 * H) * V, head * K)
    channels, size = offset + lanes, K if K == V else tl.where(is_value, V, K)
    if K == V:
        real, kept, place = lanes < K, lanes < PADDED_K, head * PADDED_K
    else:
        real, kept = (
            lanes < tl.where(is_value, V, K),
            lanes < tl.where(is_value, PADDED_V, PADDED_K),
        )
        place = tl.where(is_value, SCRATCH[3] + (head - 2 * H) * PADDED_V, head * PADDED_K)

    tables: tl.tuple = cu_seqlens_ptr, starts_stride, checkpoint_offsets_ptr, offsets_stride
    tables += has_checkpoints, tokens
    sequence, start, first, rows = find_chunk(tl.program_id(0) // HEADS, sequences, tables)
    if rows > 0:
        runs = tl.arange(0, CHUNK // RUN)[:, None] * RUN
        inputs_ptr = mixed_qkv_ptr + first * qkv_stride + (runs * qkv_stride + channels)
        inputs: tl.tuple = ()
        for i in tl.static_range(1 - WIDTH, RUN):
            mask = real & (runs + i < rows)
            if i < 0:
                mask &= runs + i >= start - first
            inputs += (tl.load(inputs_ptr + i * qkv_stride, mask, other=0.0),)
        taps: tl.tuple = ()
        for i in tl.static_range(WIDTH):
            taps += (
                _per_channel(conv_weight_ptr + i * WEIGHTS[1], WEIGHTS[0], offset, size, LANES),
            )
        bias = 0.0 if conv_bias_ptr is None else _per_channel(conv_bias_ptr, 1, offset, size, LANES)

        window: tl.tuple = ()
        for i in tl.static_range(WIDTH - 1):
            window += (inputs[i].to(tl.float32),)
        if first - start < WIDTH - 1:
            slot = tl.load(indices_ptr + sequence * indices_stride).to(tl.int64)
            if is_set(has_initial_state_ptr + sequence * initial_stride) & is_live(
                slot, first_slot, slots
            ):
                history_ptr = conv_state_ptr + slot * history_stride + channels * HISTORY[0]
                filled: tl.tuple = ()
                for i in tl.static_range(WIDTH - 1):
                    age = first - start + runs + i
                    old = tl.load(history_ptr + age * HISTORY[1], real & (age < WIDTH - 1), 0.0)
                    filled += (window[i] + old.to(tl.float32),)
                window = filled

        row_ptr = workspace_ptr + first.to(tl.int64) * SCRATCH[7] + place
        row_ptr += runs * SCRATCH[7] + lanes
        gain = tl.where(head < H, scale, 1.0)
        peaks = tl.zeros([CHUNK // RUN, 1], tl.float32)
        for i in tl.static_range(RUN):
            window += (inputs[WIDTH - 1 + i].to(tl.float32),)
            x = bias
            for tap in tl.static_range(WIDTH):
                x = tl.fma(window[i + tap], taps[tap], x)
            x = _silu(x)
            if not is_value:
                x *= tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) + 1e-6) * gain
            elif IS_FP16:
                peaks = tl.maximum(peaks, tl.max(tl.abs(x), axis=1, keep_dims=True))
            x = rounded(x, workspace_ptr.dtype.element_ty)
            tl.store(row_ptr + i * SCRATCH[7], x, kept & (runs + i < rows))
        if IS_FP16 and is_value:
            peak, head = tl.max(peaks), head - 2 * H
            if first == start:  # not beside the history, where it would take more registers
                slot = tl.load(indices_ptr + sequence * indices_stride).to(tl.int64)
                resumes = is_set(has_initial_state_ptr + sequence * initial_stride)
                if resumes & is_live(slot, first_slot, slots):
                    head_ptr = state_ptr + slot * state_stride + head * V * K
                    peak = tl.maximum(peak, largest_of(head_ptr, V * K))
            peak = tl.minimum(peak, 2.0**15)  # so that it fits
            tl.store(peak_at(workspace_ptr, first, head, SCRATCH), peak)
