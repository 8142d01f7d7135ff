"""One start's calibration: what earlier ones found, what is left to do, and what follows."""

import functools
import hashlib
import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import triton

from .. import settings
from ..errors import PatchError
from ..own_kernels import Ranges, always, kernels
from . import results, supervisor
from .needs import Need
from .results import Outcome, Result

SECONDS = 80  # at most, in one start. It may wait as long again for another server's.


@functools.cache
def _our_kernels() -> str:
    files = sorted(Path(kernels.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]


def in_words(result: Result | None) -> str:
    if not result:
        return "not reached"
    if result.outcome is not Outcome.TIMED:
        return f"{result.outcome.value}{f' ({result.detail})' * bool(result.detail)}"
    compared = (c.ours_runs for entry in result.table.values() for c in entry.hosts.values())
    takers = {ours for ranges in compared for ours in ranges.values}
    return (
        f"ours is faster{' at some sizes' * (False in takers)}"
        if True in takers
        else "no clear win"
    )


class Course:
    def __init__(self, needs: list[Need], host: str, model: Mapping[str, Any], ranks: int):
        """`model` has the fields of a `measure.checkpoint.Checkpoint`."""
        self.needs = sorted(needs, key=lambda need: need.turn)
        self.host, self.model, self.ranks = host, model, ranks
        self.found: dict[str, Result] = {}
        self.is_kept = True

    def conditions(self, need: Need) -> dict[str, Any]:
        return {
            "keys": [key._asdict() for key in need.keys],
            "dtype": self.model["dtype"],
            "host": self.host,
            "host_kernel": need.chosen,
            "triton": triton.__version__,
            "our_kernels": _our_kernels(),
        }

    def name_of(self, need: Need) -> str:
        return results.name_of(self.conditions(need))

    def result(self, need: Need) -> Result | None:
        return self.found.get(self.name_of(need))

    @property
    def todo(self) -> list[Need]:
        return [need for need in self.needs if not ((x := self.result(need)) and x.is_final)]

    def recall(self) -> None:
        stored = results.load()
        self.found = {
            name: stored[name] for name in map(self.name_of, self.needs) if name in stored
        }

    def table(self) -> "kernels.tuning.Table":
        """Stock keeps whatever was not timed."""
        tuning, table = kernels.tuning, kernels.tuning.Table()
        for need in self.needs:
            if (result := self.result(need)) and result.outcome is Outcome.TIMED:
                table.update(result.table)
            elif need.rival:
                lost = {need.rival: tuning.Comparison("", always(False))}
                table.update(dict.fromkeys(need.keys, tuning.Entry(Ranges(), lost)))
        return table

    def _job(self, device: int, ignores_shipped: bool) -> dict[str, Any]:
        timed = {n: x for n in self.needs if (x := self.result(n)) and x.outcome is Outcome.TIMED}
        return {
            "device": device,
            "model": self.model,
            "ranks": self.ranks,
            "ignores_shipped": ignores_shipped,
            "entries": [entry for result in timed.values() for entry in result.entries],
            "unproven": [need.operation for need in self.needs if need not in timed],
        }

    def _keep(self, result: Result, log: logging.Logger) -> None:
        try:
            if self.is_kept:
                results.save(result)
        except (OSError, PatchError) as error:
            self.is_kept = False
            log.warning(
                "gdn-decode cannot keep its calibration in %s (%s), so each start repeats it. To "
                "keep it, make that folder writable. XDG_CACHE_HOME and %s choose it",
                results.path(),
                getattr(error, "strerror", error),
                settings.TUNING,
            )

    def run(self, device: int, ignores_shipped: bool, seconds: float, log: logging.Logger) -> None:
        self.recall()
        if not self.todo:
            return
        waits = functools.partial(log.info, "gdn-decode waits for another server's calibration")
        with supervisor.our_turn(seconds, waits) as is_our_turn:
            self.recall()
            if not (is_our_turn and (todo := self.todo)):
                return
            said = "gdn-decode calibrates %d kernels on the %s, for at most %d s (off: %s=0)"
            log.info(said, len(todo), todo[0].keys[0].gpu, seconds, settings.CALIBRATE)
            job, start = functools.partial(self._job, device, ignores_shipped), time.monotonic()
            for number, (need, fields) in enumerate(supervisor.run(todo, seconds, job), 1):
                tries = 1 + getattr(self.result(need), "tries", 0)
                result = Result(self.conditions(need), tries=tries, **fields)
                self.found[self.name_of(need)] = result
                self._keep(result, log)
                progress = number, len(todo), time.monotonic() - start, need, in_words(result)
                log.info("gdn-decode calibration %d/%d, %.0f s: %s: %s", *progress)
