"""Gives fp16 operands the range of an fp32 state. Scaling is slow, so most sequences go without."""

import triton
import triton.language as tl

from ..rings.entries import excess, power_of_2
from .chunks import CHUNK

_CHUNKS_AT_ONCE, _VALUES_AT_ONCE = tl.constexpr(128), tl.constexpr(4096)


@triton.jit
def peak_at(
    workspace_ptr: tl.tensor, first: tl.tensor, head: tl.tensor, SCRATCH: tl.constexpr
) -> tl.tensor:
    """Where a head's largest value lies, for the chunk that begins at row `first`."""
    return workspace_ptr + first.to(tl.int64) * SCRATCH[7] + SCRATCH[8] + head


@triton.jit
def largest_of(values_ptr: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    largest = tl.zeros([_VALUES_AT_ONCE], tl.float32)
    for first in range(0, COUNT, _VALUES_AT_ONCE):
        places = first + tl.arange(0, _VALUES_AT_ONCE)
        values = tl.load(values_ptr + places, places < COUNT, other=0.0)
        largest = tl.maximum(largest, tl.abs(values.to(tl.float32)))
    return tl.max(largest)


@triton.jit
def needs_scaling(
    workspace_ptr: tl.tensor,
    span: tl.tuple,
    head: tl.tensor,
    K: tl.constexpr,
    SCRATCH: tl.constexpr,
) -> tl.tensor:
    """Could this head leave fp16's range in this sequence?

    A token adds at most v^2 to the squared norm of a row of S. A delta is at most that norm + |v|.
    """
    peaks = tl.zeros([_CHUNKS_AT_ONCE], tl.float32)
    for part in tl.static_range(2):
        for first in range(span[part], span[part + 1], _CHUNKS_AT_ONCE * CHUNK):
            firsts = first + tl.arange(0, _CHUNKS_AT_ONCE) * CHUNK
            peaks_ptr = peak_at(workspace_ptr, firsts, head, SCRATCH)
            peaks = tl.maximum(peaks, tl.load(peaks_ptr, firsts < span[part + 1], other=0.0))
    size = tl.max(peaks)
    return (size < 2.0**-8) | (size * tl.sqrt(K + span[2] - span[0] + 0.0) > 2.0**14)


@triton.jit
def row_scales(state: tl.tensor, seen: tl.tensor) -> tl.tuple:
    """Powers of two that bring each row's largest value to 16-32, and back.

    A row of S depends linearly on itself and its values. A delta sums 64 products with unit keys
    of up to 256, and so stays below 32 * 16 * 64.
    """
    largest = tl.maximum(tl.max(tl.abs(state), 1), tl.max(tl.abs(seen), 1))[:, None]
    exponent = excess(largest, 4)
    return power_of_2(-exponent), power_of_2(exponent)
