"""Where each kernel's schedules are timed: in `bench`'s races, in place of one contestant."""

from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

import torch

from gdn_decode.schedule import MOST_FUSED_ROWS
from gdn_decode.tuning import Schedule

from ..errors import PatchError
from ..measure import races, timing
from ..measure.inputs import Layer
from ..measure.operations import OPERATIONS
from ..measure.peers import Stock
from .choose import Heat

_LEAST_FREE = 1 << 30
_RACE_SIZE = 12  # a race's memory at most, in rooms
_FAST_MEMORY = 2e6  # bytes a microsecond


class Course(NamedTuple):
    race: Callable[..., timing.Race]
    ours: str = "ours"
    rivals: tuple[str, ...] = ("stock",)  # what a patched server could run instead


def _courses(kernel: str, stock: Stock | None) -> list[Course]:
    spread = partial(races.replay, spread=True)
    separate = ("separate", "stock")
    # Prefetching pays only between a layer's other kernels.
    prefetch = Course(races.core, "separate") if stock and stock.conv else None
    return {
        "packed": [Course(races.packed)],
        "packed, prefetch": [prefetch or Course(races.packed, "prefetch")],
        "step, norm": [Course(partial(races.core, norm=True), "fused", separate)],
        "step": [Course(partial(races.core, norm=False), "fused", separate)],
        "tokens": [Course(races.tokens)],
        "tokens, single": [Course(partial(races.tokens, length=1))],
        "replay": [Course(races.replay), Course(spread)],
        "replay, half reads": [Course(races.replay, "half", ()), Course(spread, "half", ())],
        "recurrent": [Course(races.recurrent, rivals=())],
    }[kernel]


def room() -> int:
    """The bytes of state that a race goes through: fewer where memory is short or slow."""
    try:
        free = torch.cuda.mem_get_info()[0]
    except torch.AcceleratorError:  # there is not even room for a context
        free = 0
    if free < _LEAST_FREE:
        raise PatchError(
            f"`tune` needs {_LEAST_FREE >> 20} MiB of GPU memory, and {free >> 20} are free. "
            "Stop the server, or pick another GPU with CUDA_VISIBLE_DEVICES."
        )
    source, target = torch.zeros(2, 128 << 20, dtype=torch.uint8, device="cuda")
    copy = timing.graph_microseconds(timing.Race({"": partial(target.copy_, source)}, 1))[""]
    speed = min(max(2 * len(source) / copy / _FAST_MEMORY, 0.25), 1)
    return int(min(races.ROOM * speed, (free - timing.FLUSH_BYTES) / _RACE_SIZE))


def batches(kernel: str, layer: Layer, room: int) -> list[int]:
    """Past the last one, memory has long been the only limit."""
    row = layer.state_bytes * (races.DRAFT_LENGTH if kernel == "tokens" else 1)
    most = MOST_FUSED_ROWS if kernel.startswith("step") else max(2 * room // row, 1)
    found = [2**n for n in range(10)]
    if kernel.startswith(("packed", "tokens", "recurrent")):
        # While a launch only just fills the GPU, the best schedule changes quickly.
        found += [3 * batch for batch in found if 64 < 3 * batch * layer.HV <= 512]
    return sorted(batch for batch in found if batch <= most)


def run_heats(
    kernel: str,
    layer: Layer,
    batch: int,
    schedules: Collection[Schedule],
    stock: Stock | None,
    room: int,
) -> list[Heat]:
    """Empty if the batch does not fit."""

    def held(schedule: Schedule, run: Callable[[], object]) -> None:
        with OPERATIONS[kernel].launcher.held_to(schedule):
            run()

    def heat(course: Course) -> Heat:
        race = course.race(layer, batch, stock, room=room)
        runs = {n: f for n, f in race.contestants.items() if n in (*course.rivals, "overhead")}
        runs |= {str(s): partial(held, s, race.contestants[course.ours]) for s in schedules}
        # A time that is the difference of two needs more replays.
        replays = timing.REPLAYS if "overhead" in runs else 7
        times = timing.graph_microseconds(race._replace(contestants=runs), replays, least_cycles=2)
        rival = min((times[name] for name in course.rivals if name in times), default=None)
        return Heat({schedule: times[str(schedule)] for schedule in schedules}, rival)

    try:
        return [heat(course) for course in _courses(kernel, stock)]
    except torch.OutOfMemoryError:
        return []
    finally:
        torch.cuda.empty_cache()
