"""One group of kernels, for one layer: from candidates to stored ladders."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from statistics import fmean

import torch

from gdn_decode import tuning
from gdn_decode.launch import gpu_of
from gdn_decode.schedule import default_ladder, key_for, ladder_for
from gdn_decode.tuning import Contest, Entry, Ladder, Schedule, climb

from ..errors import PatchError
from ..measure.compile_ahead import Submit, compilers
from ..measure.inputs import Layer
from ..measure.operations import applies
from ..measure.peers import Stock
from . import choose, courses, store, vet
from .candidates import candidates

FORMAT = 1

_SECONDS = 110  # for each layer; what is not compiled by its share of them is not tried


@dataclass(frozen=True)
class Row:
    """Microseconds per layer."""

    kernel: str
    batch: int
    before: float | None  # None if that schedule was dropped
    after: float
    rival: float | None
    ours_runs: bool


@dataclass(frozen=True)
class Result:
    layer: str
    kernel: str
    tried: int
    dropped: dict[str, int]  # why -> how many
    rows: list[Row]


class Trial:
    def __init__(
        self, group: tuple[str, ...], layer: Layer, device: str, stock: Stock | None, room: int
    ):
        self.group, self.layer, self.device = group, layer, device
        self.stock, self.room, self.gpu = stock, room, gpu_of(torch.device(device))
        self.before = {kernel: ladder_for(kernel, layer.shape, self.gpu) for kernel in group}
        ladders = [
            *(default_ladder(k, layer.shape, self.gpu) for k in group),
            *self.before.values(),
        ]
        self.in_use = [schedule for ladder in ladders for _, schedule in ladder]
        found = [*self.in_use, *candidates(group, layer.shape, self.gpu)]
        self.schedules = list(dict.fromkeys(found))
        self.dropped: Counter[str] = Counter()
        self.jobs: dict[Schedule, futures.Future[None]] = {}

    def start_compiling(self, submit: Submit) -> None:
        self.jobs = {s: submit(self.group[-1], self.layer, s) for s in self.schedules}

    def _vet(self, deadline: float) -> dict[Schedule, Hashable]:
        families: dict[Schedule, Hashable] = {}
        for schedule, job in self.jobs.items():
            # Those in use go first, and one sound schedule is needed however long it takes.
            needed = schedule in self.in_use or not families
            try:
                job.result(None if needed else max(deadline - time.monotonic(), 0))
            except (futures.TimeoutError, futures.CancelledError, futures.BrokenExecutor):
                if not needed:
                    job.cancel()
                    self.dropped["were not compiled in time (a second run gets further)"] += 1
                    continue
            try:
                families[schedule] = vet.family_of(
                    self.group[-1], self.layer, schedule, self.device
                )
            except vet.DroppedError as why:
                self.dropped[str(why)] += 1
        if not families:
            raise PatchError(
                f"No schedule of the {self.group[0]} kernel passed for {self.layer}: they "
                f"{', '.join(self.dropped)}. Run `check`, and do not apply the kernels if it fails."
            )
        return families

    def _time(self, families: dict[Schedule, Hashable]) -> dict[str, choose.Heats]:
        """All schedules at three batch sizes, then the promising ones at the others."""
        timed: dict[str, choose.Heats] = {kernel: {} for kernel in self.group}
        for first_round in (True, False):
            if not (first_round or all(timed.values())):
                raise torch.OutOfMemoryError
            finalists = families if first_round else choose.finalists(families, timed.values())
            for kernel in self.group:
                batches = courses.batches(kernel, self.layer, self.room)
                first = {batches[0], batches[len(batches) // 3], batches[-2:][0]}
                for batch in (batch for batch in batches if (batch in first) == first_round):
                    before = climb(self.before[kernel], batch * self.layer.HV)
                    runners = [
                        schedule
                        for schedule in families
                        if (schedule in finalists or schedule == before)
                        and (not schedule.prefetch or "prefetch" in kernel)
                    ]
                    work = kernel, self.layer, batch, runners, self.stock, self.room
                    if heats := courses.run_heats(*work):
                        timed[kernel][batch] = heats
        return timed

    def _rows(self, kernel: str, ladder: Ladder, by_batch: choose.Heats) -> Iterator[Row]:
        def mean(times: list[float | None]) -> float | None:
            return round(fmean(filter(None, times)), 3) if all(times) else None

        for batch, heats in sorted(by_batch.items()):
            old, new = (climb(x, batch * self.layer.HV) for x in (self.before[kernel], ladder))
            before, after = (mean([heat.ours.get(s) for heat in heats]) for s in (old, new))
            rival = mean([heat.rival for heat in heats])
            yield Row(kernel, batch, before, after or 0, rival, choose.wins(new, heats))

    def run(self, deadline: float) -> Result:
        families = self._vet(deadline)
        timed = self._time(families)
        members = choose.winners(families, timed.values())
        entries, all_rows = {}, []
        for kernel, by_batch in timed.items():
            ladder = choose.ladder(members, by_batch, self.layer.HV)
            all_rows += (rows := list(self._rows(kernel, ladder, by_batch)))
            hosts = {}
            if self.stock and rows[0].rival:
                won = {row.batch: row.ours_runs for row in rows}
                if kernel.startswith("step"):  # its lead ends somewhere past the last one timed
                    won[max(won) + 1] = False
                contest = Contest(self.stock.version, choose.ours_runs(won, self.layer.HV))
                hosts[self.stock.host.package] = contest
            entries[key_for(kernel, self.layer.shape, self.gpu)] = Entry(ladder, hosts)
        store.save(entries)
        return Result(str(self.layer), self.group[0], len(self.jobs), dict(self.dropped), all_rows)


@contextlib.contextmanager
def trials(
    layers: Sequence[Layer], functions: Sequence[str], stock: Stock | None, device: str = "cuda"
) -> Iterator[list[Callable[[], Result]]]:
    """The work, to be done in order. Each piece stores its result. No `functions` means all."""
    start, room = time.monotonic(), courses.room()
    groups = [g for g in tuning.GROUPS if not functions or g[0].partition(",")[0] in functions]
    todo = [
        Trial(group, layer, device, stock, room)
        for layer in layers
        for group in groups
        if applies(group[0], layer)
    ]
    jobs = list(accumulate(len(trial.schedules) for trial in todo))
    deadlines = [start + _SECONDS * len(layers) * done / jobs[-1] for done in jobs]
    with compilers(todo[0].gpu) as submit:
        for trial in todo:
            trial.start_compiling(submit)
        try:
            yield [partial(trial.run, end) for trial, end in zip(todo, deadlines, strict=True)]
        except torch.OutOfMemoryError as error:
            raise PatchError(
                "The GPU ran out of memory. The kernels that were finished are stored. Free some "
                "memory, then run this again."
            ) from error
