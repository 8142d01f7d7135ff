"""The small copies of a head's weights, and the proof that the 8-bit one loses no row.

Notation. Each column has a gain, a power of two. With w = a row / gains and y = x * gains, the
product is still w.y, but no few columns dominate either side. In real numbers,

    w = m + s q + e       m: the mean row     q: whole numbers     e: what is left
    y = t z + r           t: a power of two   z: 16-bit whole numbers, taken as two bytes

Claim. A score, summed in fp32 from the original weights, is within `bound` of `rough`:

    rough = s t (q.z) + m.y
    bound = slack |y| + size |r|      size = |m| + |s q| + |e|      slack = |e| + (C + 8) u size

where |.| is the Euclidean length, and u = 2^-22.

1. w.y - rough = e.y + s q.r, which is at most |e| |y| + size |r| by Cauchy and Schwarz.
2. The score's products are exact. Each of its C additions, even one that truncates, errs by at
   most u / 2 of the sum of their magnitudes, which is at most |w| |y| <= size |y|.
3. Likewise, m.y errs by at most (C + 1) u / 4 size |y|.
4. q.z is summed without error in int32, a byte of z at a time, as C <= 2^16. Each byte's part of
   t z is at most 2 |y| long. So converting, scaling and adding these errs by under 6 u size |y|.
5. That leaves over u size |y| for rounding rough + bound and rough - bound. The lengths and
   `bound` have relative errors under 2^-7, and `_MARGIN` makes up for those.
6. Range. A row or a token with a number above `TAME`, or a NaN, gets an infinite bound. For the
   others nothing overflows. Underflow loses under 2^-55 of a length, and under 2^-79 of a sum.
   Lengths are raised by 2^-50 and `slack` by 2^-25, which covers both.

Rounding keeps order, so adding the same bias to all three keeps lower <= score <= upper. If k rows
have lower >= T, a row with upper < T is strictly behind k others, and may be left out.

A host may change the weights and not tell us. So one weight of each column is kept as a probe, and
a call that finds another value there gets an infinite bound.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

TAME, LEAST_LENGTH = 2.0**30, 2.0**-50
TILE_ROWS, TILE_BYTES = 64, 128  # a copy is stored tile by tile, as the screen reads it
ROW_MULTIPLE = 256  # the most that a program takes

_MARGIN, _LEAST_SLACK, _ROUNDING = 1 + 2.0**-6, 2.0**-25, 2.0**-22
_MOST_GAIN = 20  # as an exponent
_STEP_OF_4_BITS = 0.35  # of a row's rms. It gives normal numbers the least error.
_AT_ONCE = 1 << 22  # weights, in float64


class Copy(NamedTuple):
    tiles: Tensor  # int8 [rows / 64, bytes / 128, 64, 128]
    rows: Tensor  # fp32 [3, rows]: s, slack and size. The 4-bit copy has only s.


def padded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def width_of(C: int) -> int:
    """Whole tiles, even with two columns in a byte."""
    return padded(C, 2 * TILE_BYTES)


def empty_copy(weight: Tensor, bits: int) -> Copy:
    rows, across = padded(len(weight), ROW_MULTIPLE), width_of(weight.shape[1]) * bits // 8
    tiles = rows // TILE_ROWS, across // TILE_BYTES, TILE_ROWS, TILE_BYTES
    facts = weight.new_empty(3 if bits == 8 else 1, rows, dtype=torch.float32)
    return Copy(weight.new_empty(tiles, dtype=torch.int8), facts)


def _parts(weight: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Their padded rows, these in float64, and which are tame. The others are zero."""
    step = padded(_AT_ONCE // weight.shape[1], ROW_MULTIPLE)
    for first in range(0, len(weight), step):
        part = weight[first : first + step].double()
        height, C = padded(len(part), ROW_MULTIPLE), part.shape[1]
        part = torch.nn.functional.pad(part, (0, width_of(C) - C, 0, height - len(part)))
        is_tame = part.abs().amax(1) <= TAME
        yield slice(first, first + height), part.where(is_tame[:, None], 0), is_tame


def probe_step(vocabulary: int, C: int) -> int:
    """Column c has its probe in row c * step % vocabulary."""
    return vocabulary // C + 1


def fill_columns(columns: Tensor, weight: Tensor) -> None:
    """fp32 [3, width]: the gains, m, and the probes."""
    sums = torch.zeros_like(columns[:2], dtype=torch.float64)
    for _, part, _ in _parts(weight):
        sums += torch.stack([part.sum(0), part.square().sum(0)]) / len(weight)
    spread = (sums[1] - sums[0].square()).clamp_min(0).sqrt()
    exponents = spread.log2().round().clamp(-_MOST_GAIN, _MOST_GAIN).int()
    columns[0] = ((exponents + 127) << 23).view(torch.float32)  # `exp2` need not be exact
    columns[1] = sums[0] / columns[0]
    column = torch.arange(C := weight.shape[1], device=weight.device)
    columns[2, :C] = weight[column * probe_step(*weight.shape) % len(weight), column]


def _store(copy: Copy, rows: slice, numbers: Tensor, *facts: Tensor) -> None:
    tiled = numbers.unflatten(1, (-1, TILE_BYTES)).unflatten(0, (-1, TILE_ROWS)).transpose(1, 2)
    copy.tiles[rows.start // TILE_ROWS : rows.stop // TILE_ROWS] = tiled
    copy.rows[:, rows] = torch.stack(facts)


def _scales(wanted: Tensor) -> Tensor:
    return wanted.clamp_min(LEAST_LENGTH).float().double()


def fill_copies(bytes_: Copy, nibbles: Copy | None, columns: Tensor, weight: Tensor) -> None:
    C, (gains, mean) = weight.shape[1], columns[:2].double()
    for rows, part, is_tame in _parts(weight):
        centred = part / gains - mean
        s = _scales(centred.abs().amax(1) / 127)
        q = (centred / s[:, None]).round()
        left = (centred - q * s[:, None]).norm(dim=1)
        size = mean.norm() + s * q.norm(dim=1) + left
        slack = (left + (C + 8) * _ROUNDING * size + _LEAST_SLACK).where(is_tame, torch.inf)
        _store(bytes_, rows, q, s, slack * _MARGIN, size * _MARGIN)
        if nibbles:
            s = _scales(centred.norm(dim=1) * C**-0.5 * _STEP_OF_4_BITS)
            high, low = (centred / s[:, None]).round().clamp(-8, 7).chunk(2, 1)
            _store(nibbles, rows, 16 * high + low % 16, s / 16)
