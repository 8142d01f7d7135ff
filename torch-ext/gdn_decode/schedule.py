"""Shape and GPU -> how the work is cut up: by the user's table, by ours, or by rule of thumb."""

import math
from typing import NamedTuple

import torch

from . import tuning
from .layout import Shape
from .tuning import Entry, Ladder, Rungs, Schedule, always


class Gpu(NamedTuple):
    backend: str  # "cuda", "hip" or "interpreter"
    arch: int | str  # 90 for sm_90; "gfx942"
    warp_size: int
    name: str = ""
    held: Schedule | None = None  # in place of every ladder, while that schedule is tried

    @property
    def overlaps_launches(self) -> bool:
        return self.backend == "cuda" and int(self.arch) >= 90


INTERPRETER = Gpu("interpreter", "", 32, "interpreter")

H100 = "NVIDIA H100 80GB HBM3"  # lends its defaults to the sm_90 GPUs that have none

MOST_FUSED_ROWS = 16  # beyond, saving two launches no longer counts

# The interpreter's time goes by the number of operations, not by their size.
_INTERPRETED = {
    "step": Schedule(64, 1, 4, lanes=64),
    "replay": Schedule(64, 2, 64, lanes=32, spare=2),
}

# Not measured by us: the published best for the GB10, one program per head.
GB10 = Schedule(rows=32, tiles=4, warps=4)

# For other GPUs: vLLM's own 32 rows. With its one warp, not four, ours was the slower on an H100.
_HOST_TILE = Schedule(32, 1, 4)


def _rule_of_thumb(kernel: str, shape: Shape, gpu: Gpu) -> Ladder:
    function = kernel.partition(",")[0]
    if gpu.backend == "interpreter":
        return always(_INTERPRETED.get(function, Schedule(128, 1, 64, lanes=32)))
    if function == "packed" and gpu.arch == 121:
        return always(GB10._replace(tiles=math.ceil(shape.V / GB10.rows)))
    if function == "packed" and gpu.arch in range(100, 110):  # vLLM, too, takes fewer rows there
        return ((64, _HOST_TILE._replace(rows=8)), (math.inf, _HOST_TILE))
    if function in ("packed", "tokens"):
        return always(_HOST_TILE)
    if kernel == "step, norm":
        rows = _power_of_2(shape.V)
        return always(Schedule(rows, 1, 8 if rows * shape.K > 128 * 128 else 4, lanes=4))
    return always(Schedule(32, 4 if kernel == "replay, half reads" else 1, 4, lanes=8))


def key_for(kernel: str, shape: Shape, gpu: Gpu) -> tuning.Key:
    H, HV, K, V, dtype = shape
    if kernel == "recurrent":  # transformers' releases differ in H, and all keep fp32 states
        H, dtype = HV, torch.float32
    return tuning.Key(gpu.name, H, HV, K, V, str(dtype).removeprefix("torch."), kernel)


def _shipped(key: tuning.Key, gpu: Gpu) -> Entry | None:
    """That of the nearest head counts: a ladder goes by the heads in a batch, so it fits."""
    table = tuning.shipped()
    if gpu.arch == 90 and not any(other.gpu == key.gpu for other in table):
        key = key._replace(gpu=H100)
    key = key._replace(state="bfloat16") if key.state == "float16" else key
    alike = [other for other in table if other._replace(H=key.H, HV=key.HV) == key]
    nearest = min(alike, key=lambda other: abs(math.log(other.HV / key.HV)), default=None)
    return table[nearest] if nearest else None


def runnable(schedule: Schedule, gpu: Gpu) -> Schedule:
    if not gpu.overlaps_launches:
        schedule = schedule._replace(dependent_launch=False, prefetch=False)
    return schedule if gpu.backend == "cuda" else schedule._replace(registers=None)


def default_ladder(kernel: str, shape: Shape, gpu: Gpu) -> Ladder:
    entry = _shipped(key_for(kernel, shape, gpu), gpu)
    return entry.ladder if entry else _rule_of_thumb(kernel, shape, gpu)


def ladder_for(kernel: str, shape: Shape, gpu: Gpu) -> Ladder:
    if gpu.held:
        ladder = always(gpu.held)
    elif entry := tuning.users().get(key_for(kernel, shape, gpu)):
        ladder = entry.ladder
    else:
        ladder = default_ladder(kernel, shape, gpu)
    return tuple((most, runnable(schedule, gpu)) for most, schedule in ladder)


def ours_runs(kernel: str, shape: Shape, gpu: Gpu, host: str) -> Rungs[bool]:
    """Where ours should replace this host's kernel. Without a contest, only packed does."""
    key = key_for(kernel, shape, gpu)
    for entry in (tuning.users().get(key), _shipped(key, gpu)):
        if entry and host in entry.hosts:
            return entry.hosts[host].ours_runs
    return always(kernel.startswith("packed") or gpu.backend == "interpreter")


def most_fused_rows(fuses: Rungs[bool], HV: int) -> int:
    """The largest batch that `decode_step` takes over from separate kernels."""
    most, ours = fuses[0]
    return int(min(most / HV, MOST_FUSED_ROWS)) if ours else 0


def origin(shape: Shape, gpu: Gpu) -> str | None:
    """Where the packed function's schedules come from, if they were timed for this very case."""
    key = key_for("packed", shape, gpu)
    if key in tuning.users():
        return str(tuning.path())
    return "its own defaults" if key in tuning.shipped() else None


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
