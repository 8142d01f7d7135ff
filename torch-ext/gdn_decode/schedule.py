"""Shape and GPU -> how the work is cut up. The only place with tuning numbers."""

import math
from functools import partial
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
    prefetch: bool = False  # load the state before that kernel has ended
    lanes: int = 16  # threads side by side in a row of the state
    registers: int | None = None  # at most, per thread; NVIDIA only
    spare: int = 0  # turns that help the rows which flush (balance.py)


# (most heads in the batch, schedule), ascending. One ladder keeps one number of warps: for
# unaligned tensors the order of summation depends on it.
Ladder = tuple[tuple[float, Schedule], ...]


def always(schedule: Schedule) -> Ladder:
    return ((math.inf, schedule),)


def climb(ladder: Ladder, heads: int) -> Schedule:
    return next(schedule for most, schedule in ladder if heads <= most)


# The interpreter's time goes by the number of operations, not by their size.
_INTERPRETED = Schedule(rows=128, tiles=1, warps=64, lanes=32)

# Not measured by us: the published best for the GB10, one program per head.
GB10 = Schedule(rows=32, tiles=4, warps=4)

# For other GPUs: vLLM's own 32 rows. With its one warp, not four, ours was the slower on an H100.
_HOST_TILE = Schedule(32, 1, 4)

# All schedules made with this were measured on an H100.
_hopper = partial(Schedule, tiles=1, warps=4, dependent_launch=True)


def _is_hopper(shape: Shape, gpu: Gpu) -> bool:
    return gpu.arch == 90 and shape.K == shape.V == 128


def has_figures(K: int, V: int, gpu: Gpu) -> bool:
    """Whether our kernels were timed against the host's. Elsewhere only packed replaces one."""
    return gpu == INTERPRETER or (gpu.arch == 90 and K == V == 128)


def packed_ladder(shape: Shape, gpu: Gpu, may_prefetch: bool) -> Ladder:
    if gpu == INTERPRETER:
        return always(_INTERPRETED)
    if gpu.arch == 121:
        return always(GB10._replace(tiles=math.ceil(shape.V / GB10.rows)))
    if gpu.arch in range(100, 110):  # where vLLM, too, takes fewer rows for few heads
        return ((64, _HOST_TILE._replace(rows=8)), (math.inf, _HOST_TILE))
    if not _is_hopper(shape, gpu):
        return always(_HOST_TILE)
    if shape.state_dtype != torch.float32:
        few = _hopper(32, lanes=8, prefetch=may_prefetch)
        return ((192, few), (512, _hopper(32, lanes=8)), (math.inf, _hopper(64, lanes=8)))
    if may_prefetch:  # the middle rung wins between a layer's other kernels, not on its own
        rungs = ((128, 16), (448, 8), (math.inf, 32))
        return tuple((most, _hopper(rows, prefetch=True)) for most, rows in rungs)
    return ((255, _hopper(8)), (math.inf, _hopper(32)))


def step_schedule(shape: Shape, gpu: Gpu, with_norm: bool) -> Schedule:
    """The norm spans a head, so with it a head is one program."""
    rows = _power_of_2(shape.V)
    if gpu == INTERPRETER:
        return Schedule(rows if with_norm else min(rows, 64), 1, 4, lanes=64)
    if with_norm:
        return Schedule(rows, 1, 8 if rows * shape.K > 128 * 128 else 4, lanes=4)
    overlaps = _is_hopper(shape, gpu) and shape.HV < 16  # with more heads that measured slower
    return Schedule(min(rows, 32), 1, 4, dependent_launch=overlaps, lanes=8)


def most_fused_rows(HV: int, with_norm: bool) -> int:
    """The largest batch at which `decode_step` beats separate kernels, where we have figures."""
    return min(16, 256 // HV) if with_norm else min(8, 128 // HV)


def replay_ladder(shape: Shape, gpu: Gpu, half_reads: bool) -> Ladder:
    """A flush works through a program's tiles one by one; a plain step loads them all at once."""
    if gpu == INTERPRETER:
        return always(Schedule(64, 2, 64, lanes=32, spare=2))
    if not _is_hopper(shape, gpu):
        return always(Schedule(32, 4 if half_reads else 1, 4, lanes=8))
    if shape.state_dtype == torch.float32 and not half_reads:
        exact = _hopper(16, tiles=2, warps=1, lanes=8)
        return ((1024, exact._replace(spare=2)), (math.inf, exact))
    whole = _hopper(32, tiles=4, lanes=8, registers=128)
    helped = [(most, whole._replace(spare=n)) for most, n in ((512, 18), (1024, 8), (4096, 4))]
    return ((128, _hopper(32, lanes=8)), *helped, (math.inf, whole))


def tokens_ladder(shape: Shape, gpu: Gpu, mostly_single: bool) -> Ladder:
    if gpu == INTERPRETER:
        return always(_INTERPRETED)
    if not _is_hopper(shape, gpu):
        return always(_HOST_TILE)
    if shape.state_dtype == torch.float32:
        return always(_hopper(16, warps=2))
    if mostly_single:  # the limit costs only the loop over several tokens
        return always(_hopper(16, warps=2, registers=80))
    return ((512, _hopper(16, warps=2)), (math.inf, _hopper(32, warps=2)))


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
