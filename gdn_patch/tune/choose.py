"""Times -> ladders."""

import math
from collections.abc import Collection, Hashable, Mapping
from itertools import groupby, pairwise, product
from statistics import fmean
from typing import NamedTuple

from gdn_decode.tuning import Ladder, Rungs, Schedule

_NOISE = math.log(1.01)
_FINAL_FAMILIES, _NEAR = 3, 1.15
_LOSING_WEIGHT = 3  # a percent slower than the host costs this many percent more


class Heat(NamedTuple):
    """One race at one batch size, in microseconds."""

    ours: Mapping[Schedule, float]
    rival: float | None


Heats = dict[int, list[Heat]]  # by batch size
Families = Mapping[Schedule, Hashable]


def _cost(schedule: Schedule, heats: list[Heat]) -> float:
    if schedule not in heats[0].ours:
        return math.inf
    times = [(heat.ours[schedule], heat.rival or math.inf) for heat in heats]
    return fmean(math.log(t) + _LOSING_WEIGHT * math.log(max(t / rival, 1)) for t, rival in times)


def _family_costs(families: Families, kernels: Collection[Heats]) -> dict[Hashable, float]:
    """The mean over batch sizes, each with the family's best schedule for it."""

    def cost(family: Hashable) -> float:
        members = [schedule for schedule in families if families[schedule] == family]
        cells = [heats for by_batch in kernels for heats in by_batch.values()]
        return fmean(min(_cost(schedule, heats) for schedule in members) for heats in cells)

    return {family: cost(family) for family in dict.fromkeys(families.values())}


def winners(families: Families, kernels: Collection[Heats]) -> list[Schedule]:
    """The first family that is as good as any, so that noise does not change the rounding."""
    costs = _family_costs(families, kernels)
    first = next(f for f in costs if costs[f] <= min(costs.values()) + _NOISE / 2)
    return [schedule for schedule in families if families[schedule] == first]


def finalists(families: Families, kernels: Collection[Heats]) -> set[Schedule]:
    """Of the first family and the best ones: the schedules near its best in some heat."""
    heats = [heat for by_batch in kernels for heats in by_batch.values() for heat in heats]
    costs = _family_costs(families, kernels)
    best = {*sorted(costs, key=costs.__getitem__)[:_FINAL_FAMILIES], next(iter(costs))}
    found: set[Schedule] = set()
    for family, heat in product(best, heats):
        times = {s: time for s, time in heat.ours.items() if families[s] == family}
        found |= {s for s in times if times[s] <= _NEAR * min(times.values())}
    return found


def ladder(members: Collection[Schedule], by_batch: Heats, HV: int) -> Ladder:
    """As few rungs as keep each batch within the noise of its best: a server compiles them all."""
    spans: list[tuple[list[int], list[Schedule]]] = []
    for batch, heats in sorted(by_batch.items()):
        costs = {schedule: _cost(schedule, heats) for schedule in members}
        good = [s for s in members if costs[s] <= min(costs.values()) + _NOISE]
        if spans and (shared := [s for s in spans[-1][1] if s in good]):
            spans[-1] = [*spans[-1][0], batch], shared
        else:
            spans.append(([batch], good))
    limits = [int(HV * math.sqrt(low[-1] * high[0])) for (low, _), (high, _) in pairwise(spans)]
    rungs = [
        min(good, key=lambda s: sum(_cost(s, by_batch[batch]) for batch in batches))
        for batches, good in spans
    ]
    return tuple(zip([*limits, math.inf], rungs, strict=True))


def wins(schedule: Schedule, heats: list[Heat]) -> bool:
    """A draw counts, or noise would cut the batch sizes up between two kernels."""
    return all(math.log(h.ours[schedule] / h.rival) <= _NOISE for h in heats if h.rival)


def ours_runs(won: Mapping[int, bool], HV: int) -> Rungs[bool]:
    """The host keeps all that lies between a batch that it won and the next one measured."""
    runs = [(ours, list(group)) for ours, group in groupby(sorted(won), won.__getitem__)]
    limits = [
        batches[-1] * HV if ours else following[0] * HV - 1
        for (ours, batches), (_, following) in pairwise(runs)
    ]
    return tuple(zip([*limits, math.inf], (ours for ours, _ in runs), strict=True))
