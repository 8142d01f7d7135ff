"""One group of variants, for one layer: from candidates to stored entries."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, chain
from statistics import fmean

import torch

from gdn_decode.launch import gpu_of
from gdn_decode.schedule import Variant
from gdn_decode.tuning import AnyKey, AnySchedule, Comparison, Entry, Ranges

from ..errors import PatchError
from ..measure.compile_ahead import Submit, compilers
from ..measure.peers import Stock
from ..measure.record import AnyLayer, Operation
from . import choose, store, timings, validate

FORMAT = 1

_SECONDS = 110  # for each layer; what is not compiled by its share of them is not tried


@dataclass(frozen=True)
class Row:
    """Microseconds per layer."""

    kernel: str
    batch: int
    before: float | None  # None if that schedule was dropped
    after: float
    rival: float | None  # the fastest peer
    ours_runs: bool


@dataclass(frozen=True)
class Result:
    layer: str
    kernel: str
    tried: int
    dropped: dict[str, int]  # why -> how many
    rows: list[Row]


class NoScheduleError(PatchError):
    pass


class Search:
    """As `tune` makes it."""

    def __init__(
        self,
        operation: Operation,
        group: Sequence[Variant],
        layer: AnyLayer,
        device: str,
        stock: Stock | None,
        room: int,
    ):
        self.operation, self.group, self.layer, self.device = operation, group, layer, device
        self.stock, self.room, self.gpu = stock, room, gpu_of(torch.device(device))
        self.checked = group[-1:]  # it can run the others' schedules too
        self.left_out: set[str] = set()  # peers
        self.before = {variant: variant.schedules(layer.shape, self.gpu) for variant in group}
        self.dropped: Counter[str] = Counter()
        self.jobs: dict[AnySchedule, list[futures.Future[None]]] = {}

    def _runnable(self, schedules: Iterable[AnySchedule]) -> list[AnySchedule]:
        return list(dict.fromkeys(self.group[0].runnable(s, self.gpu) for s in schedules))

    @cached_property
    def in_use(self) -> list[AnySchedule]:
        defaults = [variant.defaults(self.layer.shape, self.gpu) for variant in self.group]
        return self._runnable(s for r in (*defaults, *self.before.values()) for s in r.values)

    @cached_property
    def candidates(self) -> list[AnySchedule]:
        found = self.operation.candidates(self.group[0], self.layer, self.gpu)
        return self._runnable([*self.in_use, *found])

    def _batches(self, variant: Variant) -> list[int]:
        return self.operation.tuned_batches(variant, self.layer, self.room)

    def _wins(self, schedule: AnySchedule, found: list[choose.Timing], run: str) -> bool:
        own = self.operation.own_peers.keys() & found[0].peers.keys()
        return all(choose.wins(schedule, found, each) for each in (run, *own))

    def _family(self, schedule: AnySchedule) -> Hashable:
        work = self.layer, schedule, self.device
        return tuple(validate.family_of(self.operation, each, *work) for each in self.checked)

    def start_compiling(self, submit: Submit) -> None:
        self.jobs = {
            schedule: [submit(self.operation, each, self.layer, schedule) for each in self.checked]
            for schedule in self.candidates
        }

    def _validate(self, deadline: float) -> choose.Families:
        families: dict[AnySchedule, Hashable] = {}
        for schedule, jobs in self.jobs.items():
            # Those in use go first, and one sound schedule is needed however long it takes.
            needed = schedule in self.in_use or not families
            try:
                for job in jobs:
                    job.result(None if needed else max(deadline - time.monotonic(), 0))
            except (futures.TimeoutError, futures.CancelledError, futures.BrokenExecutor):
                if not needed:
                    job.cancel()
                    self.dropped["were not compiled in time (a second run gets further)"] += 1
                    continue
            try:
                families[schedule] = self._family(schedule)
            except validate.DroppedError as why:
                self.dropped[str(why)] += 1
        if not families:
            raise NoScheduleError(
                f"No schedule of the {self.group[0].name} kernel passed for {self.layer}: they "
                f"{', '.join(self.dropped)}. Run `check`, and do not apply the kernels if it fails."
            )
        return families

    def _time_at(
        self, variant: Variant, batch: int, schedules: list[AnySchedule]
    ) -> list[choose.Timing]:
        work = self.operation, variant, self.layer, batch, schedules
        return timings.time_schedules(*work, self.stock, self.room, self.left_out)

    def _time(self, families: choose.Families) -> dict[Variant, choose.ByBatch]:
        """All schedules at three batch sizes, then the promising ones at the others."""
        timed: dict[Variant, choose.ByBatch] = {variant: {} for variant in self.group}
        for first_round in (True, False):
            if not (first_round or all(timed.values())):
                raise torch.OutOfMemoryError
            finalists = families if first_round else choose.finalists(families, timed.values())
            for variant in self.group:
                batches = self._batches(variant)
                first = {batches[0], batches[len(batches) // 3], batches[-2:][0]}
                for batch in (batch for batch in batches if (batch in first) == first_round):
                    before = self.before[variant].at(batch * self.layer.row_size)
                    schedules = [
                        schedule
                        for schedule in families
                        if (schedule in finalists or schedule == before)
                        and not variant.fault_in(schedule)
                    ]
                    if found := self._time_at(variant, batch, schedules):
                        timed[variant][batch] = found
        return timed

    def _rows(self, variant: Variant, chosen: Ranges, by_batch: choose.ByBatch) -> Iterator[Row]:
        def mean(times: list[float | None]) -> float | None:
            return round(fmean(filter(None, times)), 3) if all(times) else None

        for batch, found in sorted(by_batch.items()):
            old, new = (r.at(batch * self.layer.row_size) for r in (self.before[variant], chosen))
            before, after = (mean([timing.ours.get(s) for timing in found]) for s in (old, new))
            peer = mean([timing.peer for timing in found])
            yield Row(variant.name, batch, before, after or 0, peer, choose.wins(new, found))

    def _comparisons(self, chosen: Ranges, by_batch: choose.ByBatch) -> dict[str, Comparison]:
        if not (self.stock and all(timing.peer for timing in by_batch[min(by_batch)])):
            return {}
        size, found = self.layer.row_size, {}
        rivals = self.operation.rivals(self.layer, self.stock) or {"": self.stock.host.package}
        for run, name in rivals.items():
            won = {b: self._wins(chosen.at(b * size), by_batch[b], run) for b in by_batch}
            won = choose.without_lone_wins(won, self.operation.lone_wins_from)
            if self.operation.wins_only_where_timed:
                won[max(won) + 1] = False
            found[name] = Comparison(self.stock.version, choose.ours_runs(won, size))
        return found

    def find(self, deadline: float) -> tuple[dict[AnyKey, Entry], list[Row]]:
        families = self._validate(deadline)
        timed = self._time(families)
        members = choose.winners(families, timed.values())
        entries = {}
        all_rows: list[Row] = []
        for variant, by_batch in timed.items():
            chosen = choose.schedules(members, by_batch, self.layer.row_size)
            all_rows += self._rows(variant, chosen, by_batch)
            entries[variant.key(self.layer.shape, self.gpu)] = Entry(
                chosen, self._comparisons(chosen, by_batch)
            )
        return entries, all_rows

    def run(self, deadline: float) -> Result:
        entries, rows = self.find(deadline)
        store.save(entries)
        name = self.group[0].name
        return Result(str(self.layer), name, len(self.jobs), dict(self.dropped), rows)


@contextlib.contextmanager
def searches(
    layers: Mapping[Operation, Sequence[AnyLayer]], stock: Stock | None, device: str = "cuda"
) -> Iterator[list[Callable[[], Result]]]:
    """The work, to be done in order. Each call stores its result."""
    start, room = time.monotonic(), timings.room()
    every_layer = dict.fromkeys(chain(*layers.values()))
    todo = [
        Search(operation, variant.group, layer, device, stock, room)
        for layer in every_layer
        for operation in layers
        if layer in layers[operation]
        for variant in operation.variants_for(layer)
        if not variant.same_bits_as
    ]
    jobs = list(accumulate(len(search.candidates) for search in todo))
    deadlines = [start + _SECONDS * len(every_layer) * done / jobs[-1] for done in jobs]
    with compilers(todo[0].gpu) as submit:
        for search in todo:
            search.start_compiling(submit)
        try:
            yield [partial(search.run, end) for search, end in zip(todo, deadlines, strict=True)]
        except torch.OutOfMemoryError as error:
            raise PatchError(
                "The GPU ran out of memory. The kernels that were finished are stored. Free some "
                "memory, then run this again."
            ) from error
