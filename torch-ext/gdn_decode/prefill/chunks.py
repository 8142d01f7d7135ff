"""What the three kernels share: how sequences divide into chunks, and the scratch between them.

A sequence is cut at its checkpoint, and each of the two parts into chunks of CHUNK tokens. The
scratch has a row for each token, in the inputs' dtype, with heads padded to powers of two:

    q [H, K] | k [H, K] | v [HV, V] | inverse [HV, CHUNK] | scores [HV, CHUNK] | fp32 [HV, 2]

A chunk's first row goes on with an int32 counter for each head, for scan.py. In fp16 it ends with
each head's largest value, [HV]: of v, and in a sequence's first chunk also of the state.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..bounds import within
from ..schedule import padded

CHUNK = tl.constexpr(64)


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
    counters: int


def scratch_for(H: int, HV: int, K: int, V: int, dtype: torch.dtype) -> Scratch:
    K, V = padded(K), padded(V)
    inverse = 2 * H * K + HV * V
    scores, decays = inverse + HV * CHUNK.value, inverse + 2 * HV * CHUNK.value
    counters = decays + HV * 8 // dtype.itemsize
    peaks = counters + HV * 4 // dtype.itemsize
    row = decays + (peaks - decays + HV * (dtype == torch.float16) + 63) // 64 * 64
    return Scratch(K, V, H * K, 2 * H * K, inverse, scores, decays, row, peaks, counters)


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
def counter_at(chunk_ptr: tl.tensor, head: tl.tensor, SCRATCH: tl.constexpr) -> tl.tensor:
    return (chunk_ptr + SCRATCH[9]).to(tl.pointer_type(tl.int32)) + head
