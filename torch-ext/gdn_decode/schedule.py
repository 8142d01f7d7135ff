"""Shape and GPU -> how the work is cut up. The only place with tuning numbers."""

import math
from typing import NamedTuple

import torch

from .layout import Shape


class Gpu(NamedTuple):
    backend: str  # "cuda", "hip" or "interpreter"
    arch: int | str  # 90 for sm_90; "gfx942"
    warp_size: int


INTERPRETER = Gpu("interpreter", "", 32)


class Schedule(NamedTuple):
    rows: int  # of the state, per tile; a whole tile's loads are in flight at once
    tiles: int  # per program
    warps: int
    # Start while the previous kernel ends (programmatic dependent launch, sm_90 and up).
    dependent_launch: bool = False
    # With a dependent launch, take up the caller's `prefetch_state`.
    prefetch: bool = False


# (most heads in the batch, schedule), ascending. One ladder keeps one number of warps: for
# unaligned tensors the order of summation depends on it.
Ladder = tuple[tuple[float, Schedule], ...]


def always(schedule: Schedule) -> Ladder:
    return ((math.inf, schedule),)


def climb(ladder: Ladder, heads: int) -> Schedule:
    return next(schedule for most, schedule in ladder if heads <= most)


def _hopper(rows: int, prefetch: bool = True) -> Schedule:
    return Schedule(rows, 1, 4, dependent_launch=True, prefetch=prefetch)


# Measured on an H100.
_HOPPER_FP32: Ladder = ((128, _hopper(8)), (math.inf, _hopper(32)))
_HOPPER_16_BIT: Ladder = ((32, _hopper(8)), (math.inf, _hopper(32)))

# Not measured by us: the published best for the GB10, one program per head.
GB10 = Schedule(rows=32, tiles=4, warps=4)

# Not measured by us: the tiles that vLLM itself uses, on sm_100 and everywhere else.
_SM100_FEW_HEADS = (64, Schedule(4, 1, 1))
_SM100_FP32 = Schedule(8, 1, 1)
_HOST_TILE = Schedule(32, 1, 1)

# The interpreter's time goes by the number of operations, not by their size.
_INTERPRETED = Schedule(rows=128, tiles=1, warps=64)


def packed_ladder(shape: Shape, gpu: Gpu) -> Ladder:
    fp32 = shape.state_dtype == torch.float32
    if gpu == INTERPRETER:
        return always(_INTERPRETED)
    if gpu.arch == 121:
        return always(GB10._replace(tiles=math.ceil(shape.V / GB10.rows)))
    if shape.K == shape.V == 128:
        if gpu.arch == 90:
            return _HOPPER_FP32 if fp32 else _HOPPER_16_BIT
        if gpu.arch in range(100, 110):
            return (_SM100_FEW_HEADS, (math.inf, _SM100_FP32 if fp32 else _HOST_TILE))
    if shape.K > 128:  # 32 such rows would not fit one warp's registers
        return always(_HOST_TILE._replace(rows=16))
    return always(_HOST_TILE)


def chunk_and_band(shape: Shape, gpu: Gpu, warps: int) -> tuple[int, int]:
    """The columns and rows of a block of the state that gives each thread one 16-byte access."""
    per_thread = 16 // shape.state_dtype.itemsize
    chunk = min(16 * per_thread, 1 << (shape.K - 1).bit_length())
    return chunk, warps * gpu.warp_size * per_thread // max(chunk, per_thread)
