"""Times schedules in `bench`'s workloads."""

from collections.abc import Callable, Collection
from functools import partial

import torch

from gdn_decode.schedule import Variant
from gdn_decode.tuning import AnySchedule

from ..errors import PatchError
from ..measure import timing
from ..measure.peers import Stock
from ..measure.record import AnyLayer, Operation, Target
from .choose import Timing

_LEAST_FREE = 1 << 30
_WORKLOAD_SIZE = 12  # a workload's memory at most, in rooms
_FAST_MEMORY = 2e6  # bytes a microsecond


def room() -> int:
    """The bytes that a run goes through: fewer where memory is short or slow."""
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
    copy = timing.graph_microseconds(timing.Workload({"": partial(target.copy_, source)}, 1))[""]
    speed = min(max(2 * len(source) / copy / _FAST_MEMORY, 0.25), 1)
    return int(min(timing.ROOM * speed, (free - timing.FLUSH_BYTES) / _WORKLOAD_SIZE))


def time_schedules(
    operation: Operation,
    variant: Variant,
    layer: AnyLayer,
    batch: int,
    schedules: Collection[AnySchedule],
    stock: Stock | None,
    room: int,
    left_out: Collection[str] = (),  # peers
) -> list[Timing]:
    """One for each of the variant's targets, or none if the batch does not fit."""

    def held(schedule: AnySchedule, run: Callable[[], object]) -> None:
        with operation.held_to(schedule):
            run()

    def measure(target: Target) -> Timing:
        workload = target.workload(layer, batch, stock, room=room)
        wanted = {*target.peers, "overhead"}.difference(left_out)
        runs = {name: run for name, run in workload.runs.items() if name in wanted}
        runs |= {str(s): partial(held, s, workload.runs[target.ours]) for s in schedules}
        # A time that is the difference of two needs more replays.
        replays = timing.REPLAYS if "overhead" in runs else 7
        times = timing.gpu_times(workload._replace(runs=runs), replays, 2, target.is_eager)
        peers = {name: times[name] for name in target.peers if name in times}
        return Timing(
            {schedule: times[str(schedule)].usual for schedule in schedules},
            {name: time.usual for name, time in peers.items()},
            {name: time.least for name, time in peers.items()},
            0 if target.is_eager else max(time.noise for time in times.values()),  # a CPU's varies
            target.allowed,
        )

    try:
        return list(map(measure, operation.targets(variant, stock)))
    except torch.OutOfMemoryError:
        return []
    finally:
        torch.cuda.empty_cache()
