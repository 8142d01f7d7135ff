"""What the three kernels share: how sequences divide into chunks, and the scratch between them.

A sequence is cut at its checkpoint, and each of the two parts into chunks of CHUNK tokens. The
scratch has a row for each token, in the inputs' dtype, with heads padded to powers of two:

    q [H, K] | k [H, K] | v [HV, V] | inverse [HV, CHUNK] | scores [HV, CHUNK] | fp32 [HV, 2]

In fp16, a chunk's first row ends with each head's largest value, [HV]: of v, and in a sequence's
first chunk also of the state.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..bounds import within
from ..schedule import padded

CHUNK = tl.constexpr(64)

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Scratch(NamedTuple):
    """Sizes and offsets in a row, in elements. Kernels get a plain tuple of them."""

    K: int
    V: int
    k: int
    v: int
    inverse: int
    scores: int
    decays: int
    row: int
    peaks: int


def scratch_for(H: int, HV: int, K: int, V: int, dtype: torch.dtype) -> Scratch:
    K, V = padded(K), padded(V)
    inverse = 2 * H * K + HV * V
    scores, decays = inverse + HV * CHUNK.value, inverse + 2 * HV * CHUNK.value
    floats, peaks = HV * 8 // dtype.itemsize, HV if dtype == torch.float16 else 0
    row = decays + (floats + peaks + 63) // 64 * 64
    return Scratch(K, V, H * K, 2 * H * K, inverse, scores, decays, row, decays + floats)


def most_chunks(tokens: int, sequences: int) -> int:
    """Sequence n's chunks are numbered from cu_seqlens[n] // CHUNK + 2 n, so no table is needed."""
    return tokens // CHUNK.value + 2 * sequences


@triton.jit
def span_of(sequence: tl.tensor, tables: tl.tuple) -> tl.tuple:
    """The rows (start, cut, end) of a sequence. Without a checkpoint, cut is start."""
    starts_ptr, starts_stride, offsets_ptr, offsets_stride, has_checkpoints, tokens = tables
    start = tl.load(starts_ptr + sequence * starts_stride)
    end = tl.load(starts_ptr + (sequence + 1) * starts_stride)
    offset = tl.load(offsets_ptr + sequence * offsets_stride)
    start = within(start, 0, tokens)
    end = within(end, start, tokens)
    offset = tl.where(
        (has_checkpoints != 0) & (offset > 0) & (offset <= end - start), offset, 0
    ).to(tl.int32)
    return start, start + offset, end


@triton.jit
def find_chunk(number: tl.tensor, sequences: tl.tensor, tables: tl.tuple) -> tl.tuple:
    """(sequence, its first row, the chunk's first row, its rows). Spare numbers get no rows."""
    low, high = number * 0, sequences
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(tables[0] + middle * tables[1]) // CHUNK + 2 * middle <= number
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    start, cut, end = span_of(low, tables)
    chunk = number - (start // CHUNK + 2 * low)
    past_cut = chunk - (cut - start + CHUNK - 1) // CHUNK
    first = tl.where(past_cut < 0, start + chunk * CHUNK, cut + past_cut * CHUNK)
    rows = tl.minimum(tl.where(past_cut < 0, cut, end) - first, CHUNK)
    return low, start, first, tl.where(chunk < 0, 0, rows)


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if _INTERPRETED and dtype == tl.bfloat16:  # it would truncate, and a state adds that up
        bits = x.to(tl.uint32, bitcast=True)
        nearest = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.uint16)
        return tl.where(x == x, nearest, 0x7FC0).to(tl.uint16).to(dtype, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def product(x: tl.tensor, y: tl.tensor, total: tl.tensor | None = None) -> tl.tensor:
    """total + x @ y on the tensor cores, accumulated in fp32."""
    if _INTERPRETED:  # its bf16 products are wrong
        return tl.dot(x.to(tl.float32), y.to(tl.float32), total, input_precision="ieee")
    elif x.dtype == tl.float32:
        return tl.dot(x, y, total, input_precision="bf16x6")
    else:
        return tl.dot(x, y, total)
