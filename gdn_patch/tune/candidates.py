"""The schedules that are worth trying, likelier ones first."""

from collections.abc import Iterator
from itertools import product

from gdn_decode.layout import Shape
from gdn_decode.schedule import Gpu, runnable, tiling
from gdn_decode.tuning import Schedule

_MOST_VALUES = 64  # of a tile, in one thread: more would not stay in registers


def _banded(
    shape: Shape, gpu: Gpu, warps: tuple[int, ...], tiles: tuple[tuple[int, int], ...]
) -> Iterator[Schedule]:
    for count, lanes, (rows, times) in product(warps, (16, 8), tiles):
        schedule = Schedule(rows, times, count, dependent_launch=True, lanes=lanes)
        band = tiling(shape, gpu, schedule)[1]
        if band <= rows and rows * shape.K <= _MOST_VALUES * count * gpu.warp_size:
            yield schedule


def _packed(shape: Shape, gpu: Gpu) -> Iterator[Schedule]:
    for schedule in _banded(shape, gpu, (4, 2, 8), ((32, 1), (16, 1), (8, 1), (64, 1), (32, 4))):
        yield schedule
        if schedule.tiles == 1:
            yield schedule._replace(prefetch=True)


def _step(tiles: tuple[tuple[int, int], ...], lanes: tuple[int, ...]) -> Iterator[Schedule]:
    for (rows, warps), side_by_side, overlaps in product(tiles, lanes, (False, True)):
        yield Schedule(rows, 1, warps, overlaps, lanes=side_by_side)


def _tokens(shape: Shape, gpu: Gpu) -> Iterator[Schedule]:
    for schedule in _banded(shape, gpu, (2, 4, 1), ((16, 1), (32, 1), (8, 1), (64, 1))):
        yield schedule
        if schedule.rows == 8 * schedule.warps:  # the limit costs only the loop over several tokens
            yield schedule._replace(registers=80)


def _replay() -> Iterator[Schedule]:
    for rows, warps, tiles, registers in (
        *((32, 4, 4, 128), (32, 4, 1, None), (16, 1, 2, None), (16, 1, 1, None)),
        *((32, 4, 2, 128), (16, 2, 4, 128), (16, 2, 1, None)),
    ):
        for spare in (0,) if tiles == 1 else (0, 2) if tiles == 2 else (0, 4, 8, 18):
            yield Schedule(rows, tiles, warps, True, lanes=8, registers=registers, spare=spare)


def _recurrent(shape: Shape, gpu: Gpu) -> Iterator[Schedule]:
    # No strip under 128 bytes: it wins at some small batches, but costs 4% at all large ones.
    for columns, warps, overlaps in product((32, 64), (4, 2, 8), (True, False)):
        if 8 <= columns * shape.K // (warps * gpu.warp_size) <= _MOST_VALUES:
            yield Schedule(columns, 1, warps, overlaps, lanes=columns // 4)


def candidates(group: tuple[str, ...], shape: Shape, gpu: Gpu) -> list[Schedule]:
    found = {
        "packed": _packed(shape, gpu),
        "step, norm": _step(((128, 4), (128, 8)), (4, 8)),
        "step": _step(((32, 4), (16, 4), (64, 4), (16, 2), (32, 2)), (8,)),
        "tokens": _tokens(shape, gpu),
        "replay": _replay(),
        "replay, half reads": _replay(),
        "recurrent": _recurrent(shape, gpu),
    }
    return list(dict.fromkeys(runnable(schedule, gpu) for schedule in found[group[0]]))
