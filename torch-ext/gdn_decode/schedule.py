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
    lanes: int = 16  # threads side by side in a row of the state
    registers: int | None = None  # at most, per thread; NVIDIA only
    ahead: int = 0

    def prefetches(self, promised: bool) -> bool:
        return self.dependent_launch and self.prefetch and bool(promised)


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
_INTERPRETED = Schedule(rows=128, tiles=1, warps=64, lanes=32)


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


def step_schedule(shape: Shape, gpu: Gpu, with_norm: bool) -> Schedule:
    """The norm spans a head, so with it a head is one program."""
    rows = _power_of_2(shape.V)
    if not with_norm:
        rows = min(rows, 64 if gpu == INTERPRETER else 32)
    warps = 8 if rows * shape.K > 128 * 128 else 4
    return Schedule(rows, 1, warps, lanes=64 if gpu == INTERPRETER else 8)


def has_figures(K: int, V: int, gpu: Gpu) -> bool:
    """Whether our kernels were timed against the host's. Elsewhere only packed replaces one."""
    return gpu == INTERPRETER or (gpu.arch == 90 and K == V == 128)


def most_fused_rows(HV: int, with_norm: bool) -> int:
    """The largest batch at which `decode_step` beats separate kernels, where we have figures."""
    return min(16, 256 // HV)


def replay_ladder(shape: Shape, gpu: Gpu, half_reads: bool) -> Ladder:
    """A flush works through a program's tiles one by one; a plain step loads them all at once."""
    if gpu == INTERPRETER:
        return always(_INTERPRETED)
    return always(Schedule(32, 2, 4, dependent_launch=gpu.arch == 90, lanes=8))


def tokens_ladder(shape: Shape, gpu: Gpu) -> Ladder:
    if gpu == INTERPRETER:
        return always(_INTERPRETED)
    return always(Schedule(32, 1, 4, dependent_launch=gpu.arch == 90))


def _power_of_2(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def chunk_width(K: int, dtype: torch.dtype, schedule: Schedule) -> int:
    """The columns that give each of the schedule's lanes one 16-byte access."""
    return min(schedule.lanes * 16 // dtype.itemsize, _power_of_2(K))


def tiling(shape: Shape, gpu: Gpu, schedule: Schedule) -> tuple[int, int, int]:
    """(columns of a chunk, rows of a band, bands of a program).

    A band's chunk gives each thread one 16-byte access.
    """
    per_thread = 16 // shape.state_dtype.itemsize
    chunk = chunk_width(shape.K, shape.state_dtype, schedule)
    band = schedule.warps * gpu.warp_size * per_thread // max(chunk, per_thread)
    band = min(band, _power_of_2(shape.V))
    return chunk, band, math.ceil(min(schedule.rows * schedule.tiles, shape.V) / band)
