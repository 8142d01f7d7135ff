"""The causal conv over a row's tokens, as the first part of the kernel that verifies them.

Call the history from the last accepted token's place on, followed by the new inputs, a channel's
sequence. Token t sees its entries t to t + WIDTH - 1. All but its first become the next history.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...delta_rule.conv import convolve, load_weights


class Conv(NamedTuple):
    width: int
    length: int  # of a history
    channel_stride: int  # of the history
    entry_stride: int
    weight_channel_stride: int
    weight_tap_stride: int
    tokens: int  # at most, in a row


@triton.jit
def _sequence(
    raw: tl.tuple,
    past_ptr: tl.tensor,
    channels: tl.tensor,
    counts: tl.tensor,
    CONV: tl.constexpr,
) -> tl.tuple:
    KEPT: tl.constexpr = CONV.width - 1
    TOKENS: tl.constexpr = CONV.tokens
    past_ptr += channels * CONV.channel_stride
    found: tl.tuple = ()
    for i in tl.static_range(KEPT):
        found += (tl.load(past_ptr + i * CONV.entry_stride, counts > 0),)
    for t in tl.static_range(TOKENS):
        found += (tl.load(raw[0] + t * raw[1] + channels, counts > t),)
    return found


@triton.jit
def _keep(
    history_ptr: tl.tensor,
    channels: tl.tensor,
    counts: tl.tensor,
    sequence: tl.tuple,
    CONV: tl.constexpr,
) -> None:
    history_ptr += channels * CONV.channel_stride
    for i in tl.static_range(1, len(sequence)):
        tl.store(
            history_ptr + (i - 1) * CONV.entry_stride,
            sequence[i],
            counts > max(i + 1 - CONV.width, 0),
        )


@triton.jit
def convolve_head(
    raw: tl.tuple,
    out: tl.tuple,
    history_ptr: tl.tensor,
    skipped: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor | None,
    arrivals_ptr: tl.tensor,
    channels: tl.tuple,
    masks: tl.tuple,
    n: tl.tensor,
    SHARERS: tl.constexpr,
    CONV: tl.constexpr,
) -> None:
    """`raw` and `out` are a pointer and a token's stride. `channels` and `masks` have q, k and v.

    The programs of a key head all write the same q and k. The last to have read their history
    replaces it, so nobody waits.
    """
    STRIDES: tl.constexpr = (CONV.weight_channel_stride, CONV.weight_tap_stride)
    WIDTH: tl.constexpr = CONV.width
    TOKENS: tl.constexpr = CONV.tokens
    past_ptr = history_ptr + skipped * CONV.entry_stride
    counts: tl.tuple = ()  # of each channel's tokens
    sequences: tl.tuple = ()
    weights: tl.tuple = ()
    for i in tl.static_range(3):
        counts += (tl.where(masks[i], n, 0),)
        sequences += (_sequence(raw, past_ptr, channels[i], counts[i], CONV),)
        weights += (load_weights(weight_ptr, bias_ptr, channels[i], masks[i], STRIDES, WIDTH),)
    for i in tl.static_range(3):
        for t in tl.static_range(TOKENS):
            found = convolve(sequences[i][t : t + WIDTH], weights[i])
            tl.store(out[0] + t * out[1] + channels[i], found, counts[i] > t)
    # Past this, every thread has used its history, and sees the others' results.
    tl.debug_barrier()
    _keep(history_ptr, channels[2], counts[2], sequences[2], CONV)
    is_last = True
    if SHARERS > 1:
        is_last = tl.atomic_add(arrivals_ptr, 1, sem="relaxed") == SHARERS - 1
        tl.store(arrivals_ptr, 0, is_last)
    if is_last:
        for i in tl.static_range(2):
            _keep(history_ptr, channels[i], counts[i], sequences[i], CONV)
