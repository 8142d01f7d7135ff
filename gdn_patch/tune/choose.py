"""From times to a table's entry: which schedule, and whose kernel, for which batches."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping
from itertools import groupby, pairwise, product
from statistics import fmean
from typing import NamedTuple

from gdn_decode.tuning import AnySchedule, Ranges

_NOISE = math.log(1.01)
_FINAL_FAMILIES, _NEAR = 3, 1.15
_LOSING_WEIGHT = 3  # a percent slower than the host costs this many percent more


class Timing(NamedTuple):
    """One workload at one batch size, in microseconds."""

    ours: Mapping[AnySchedule, float]
    peers: Mapping[str, float]  # by run
    least: Mapping[str, float] = {}  # the peers', with the least disturbance
    noise: float = 0  # the most of any run
    allowed: Callable[[float], float] = float  # of a peer's time: the most that is still a draw

    @property
    def peer(self) -> float | None:
        """The fastest."""
        return min(self.peers.values(), default=None)


ByBatch = dict[int, list[Timing]]
Families = Mapping[AnySchedule, Hashable]


def _cost(schedule: AnySchedule, timings: list[Timing]) -> float:
    if schedule not in timings[0].ours:
        return math.inf
    times = [(timing.ours[schedule], timing.allowed(timing.peer or math.inf)) for timing in timings]
    return fmean(math.log(t) + _LOSING_WEIGHT * math.log(max(t / peer, 1)) for t, peer in times)


def _family_costs(families: Families, variants: Collection[ByBatch]) -> dict[Hashable, float]:
    """The mean over batch sizes, each with the family's best schedule for it."""

    def cost(family: Hashable) -> float:
        members = [schedule for schedule in families if families[schedule] == family]
        cells = [timings for by_batch in variants for timings in by_batch.values()]
        return fmean(min(_cost(schedule, timings) for schedule in members) for timings in cells)

    return {family: cost(family) for family in dict.fromkeys(families.values())}


def winners(families: Families, variants: Collection[ByBatch]) -> list[AnySchedule]:
    """The first family that is as good as any, so that noise does not change the rounding."""
    costs = _family_costs(families, variants)
    first = next(f for f in costs if costs[f] <= min(costs.values()) + _NOISE / 2)
    return [schedule for schedule in families if families[schedule] == first]


def finalists(families: Families, variants: Collection[ByBatch]) -> set[AnySchedule]:
    """Of the first family and the best ones: the schedules near its best in some timing."""
    timings = [
        timing for by_batch in variants for timings in by_batch.values() for timing in timings
    ]
    costs = _family_costs(families, variants)
    best = {*sorted(costs, key=costs.__getitem__)[:_FINAL_FAMILIES], next(iter(costs))}
    found: set[AnySchedule] = set()
    for family, timing in product(best, timings):
        times = {s: time for s, time in timing.ours.items() if families[s] == family}
        found |= {s for s in times if times[s] <= _NEAR * min(times.values())}
    return found


def schedules(
    members: Collection[AnySchedule], by_batch: ByBatch, row_size: int
) -> Ranges[AnySchedule]:
    """As few as keep each batch within the noise of its best: a server compiles them all."""
    spans: list[tuple[list[int], list[AnySchedule]]] = []
    for batch, timings in sorted(by_batch.items()):
        costs = {schedule: _cost(schedule, timings) for schedule in members}
        good = [s for s in members if costs[s] <= min(costs.values()) + _NOISE]
        if spans and (shared := [s for s in spans[-1][1] if s in good]):
            spans[-1] = [*spans[-1][0], batch], shared
        else:
            spans.append(([batch], good))
    limits = [
        int(row_size * math.sqrt(low[-1] * high[0])) for (low, _), (high, _) in pairwise(spans)
    ]
    best = [
        min(good, key=lambda s: sum(_cost(s, by_batch[batch]) for batch in batches))
        for batches, good in spans
    ]
    return Ranges(zip([*limits, math.inf], best, strict=True))


def wins(schedule: AnySchedule, timings: list[Timing], run: str = "") -> bool:
    """A draw counts, or noise would cut the batch sizes up between two kernels.

    It is against the peer with this run, or else the fastest.
    """
    peers = ((t, t.peers[run] if run else t.peer) for t in timings)
    return all(math.log(t.ours[schedule] / t.allowed(peer)) <= _NOISE for t, peer in peers if peer)


def wins_clearly(schedule: AnySchedule, timings: list[Timing]) -> bool:
    """Ours at its usual against every peer at its best, so that noise counts against us."""
    leads = (t.allowed(min(t.least.values())) / t.ours[schedule] for t in timings)
    return all(math.log(lead) > _NOISE for lead in leads)


def without_lone_wins(won: Mapping[int, bool], below: int) -> dict[int, bool]:
    """Those between two of the host's."""
    lost = [batch for batch in won if not won[batch]]
    first, last = min(lost, default=0), min(max(lost, default=0), below)
    return {batch: ours and not first < batch < last for batch, ours in won.items()}


def ours_runs(won: Mapping[int, bool], row_size: int) -> Ranges[bool]:
    """The host keeps all that lies between a batch that it won and the next one measured."""
    runs = [(ours, list(group)) for ours, group in groupby(sorted(won), won.__getitem__)]
    limits = [
        batches[-1] * row_size if ours else following[0] * row_size - 1
        for (ours, batches), (_, following) in pairwise(runs)
    ]
    return Ranges(zip([*limits, math.inf], (ours for ours, _ in runs), strict=True))
