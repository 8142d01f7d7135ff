"""A calibration's search: few schedules at few sizes, and every doubt counts against us."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

from gdn_decode.schedule import Variant
from gdn_decode.tuning import AnyKey, AnySchedule, Entry

from . import choose, validate
from .search import Search

_MOST_NOISE, _MOST_NOISY_SHARE = 0.2, 1 / 3  # of one timing, and of all of them
_RETAKES = 3


def _is_quiet(found: list[choose.Timing]) -> bool:
    return all(timing.noise <= _MOST_NOISE for timing in found)


class WrongError(Exception):
    pass


class NoisyError(Exception):
    pass


class ShortSearch(Search):
    """Its `group` has only the variants that the server runs."""

    def __init__(self, *given: Any, on_check: Callable[[bool], None]):
        """`on_check` is told when a check begins, and when it ends."""
        super().__init__(*given)
        self.checked, self.on_check = self.group, on_check

    @cached_property
    def candidates(self) -> list[AnySchedule]:
        return self._runnable(self.operation.shortlist(self.group[0], self.layer, self.gpu))

    @cached_property
    def in_use(self) -> list[AnySchedule]:
        """So that each is waited for. The server keeps the time."""
        return self.candidates

    def _batches(self, variant: Variant) -> list[int]:
        every = super()._batches(variant)
        return [batch for batch in every if batch in self.operation.calibrated_batches] or every

    def _wins(self, schedule: AnySchedule, found: list[choose.Timing], run: str) -> bool:
        return _is_quiet(found) and choose.wins_clearly(schedule, found)

    def _family(self, schedule: AnySchedule) -> Hashable:
        self.on_check(True)
        try:
            family = super()._family(schedule)
        except validate.DroppedError as why:
            self.on_check(False)
            if str(why) == validate.WRONG:  # its neighbours have the same source and compiler
                raise WrongError from why
            raise
        self.on_check(False)
        return family

    def _time(self, families: choose.Families) -> dict[Variant, choose.ByBatch]:
        timed = super()._time(families)
        every = [t for by_batch in timed.values() for found in by_batch.values() for t in found]
        if sum(timing.noise > _MOST_NOISE for timing in every) > _MOST_NOISY_SHARE * len(every):
            raise NoisyError
        # The result is kept, so a moment's noise would give a size to the host for good.
        for _ in range(_RETAKES):
            self._retake_noisy(timed)
        return timed

    def _retake_noisy(self, timed: dict[Variant, choose.ByBatch]) -> None:
        for variant, by_batch in timed.items():
            for batch, found in by_batch.items():
                if not _is_quiet(found):
                    by_batch[batch] = self._time_at(variant, batch, [*found[0].ours]) or found

    def entries(self) -> dict[AnyKey, Entry]:
        """The rest of the group must round alike. The host keeps its work."""
        found, _ = self.find(deadline=0)
        first, shape = next(iter(found.values())), self.layer.shape
        rest = {each.key(shape, self.gpu): first._replace(hosts={}) for each in self.group[0].group}
        return rest | found
