"""What the head's kernels hand to each other, and numbers that sort as its results must."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..schedule import size_for
from .copies import ROW_MULTIPLE, padded, width_of
from .schedules import TOKENS

GROUPS = tl.constexpr(1024)  # of rows. Each has a floor: the best of its rows' lower bounds.
ID_BITS, SCORER_BITS = tl.constexpr(20), tl.constexpr(10)
LOWEST = tl.constexpr(-(2**31))  # below the ordinal of -inf


class Scratch(NamedTuple):
    """Offsets in words of 4 bytes. The first word counts the survivors."""

    rows: int  # padded
    width: int
    lanes: int  # the tokens that it has room for
    facts: int  # [4, tokens]: t, |y|, |r| and m.y
    thresholds: int  # [tokens]
    z: int  # int8 [tokens, 2, width]: the high byte, and the low one
    floors: int  # [tokens, GROUPS]
    bests: int  # int64 [tokens, scorers]
    survivors: int  # [2, rows]: their ids, and a bit for each token that kept them
    tokens: int  # [B, 2 rows]: first its upper bounds, then its survivors' keys as int64

    def size(self, B: int) -> int:
        return self.tokens + B * 2 * self.rows


def scratch_for(vocabulary: int, C: int, B: int) -> Scratch:
    rows, width = padded(vocabulary, ROW_MULTIPLE), width_of(C)
    lanes = size_for(B, TOKENS)
    per_token = 4, 1, width // 2, GROUPS.value, 2 << SCORER_BITS.value
    offsets = [32]
    for size in (*(lanes * words for words in per_token), 2 * rows):
        offsets.append(offsets[-1] + padded(size, 32))
    return Scratch(rows, width, lanes, *offsets)


@triton.jit
def part_of(scratch_ptr: tl.tensor, offset: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return (scratch_ptr + offset).to(tl.pointer_type(DTYPE), bitcast=True)


@triton.jit
def _flipped(bits: tl.tensor) -> tl.tensor:
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def ordinal_of(x: tl.tensor) -> tl.tensor:
    """An int32 in the order of the floats. Both zeros are one, and NaN is the largest."""
    bits = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))
    return _flipped(tl.where(x == x, bits, 0x7FC00000))


@triton.jit
def float_of(ordinal: tl.tensor) -> tl.tensor:
    return _flipped(ordinal).to(tl.float32, bitcast=True)
