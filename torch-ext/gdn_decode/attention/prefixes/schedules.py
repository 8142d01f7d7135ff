"""The variants of attention with shared prefixes, by a request's queries, and their schedules."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from ...schedule import Gpu, Variant
from ...tuning import Ranges, always
from ..schedules import FEW_QUERIES, AttentionVariant, Key, Schedule, Shape, key_of

MOST_ROWS, MOST_PROGRAMS = 128, 320  # scratch is sized for these,
MOST_CELLS = 20480  # and for so many rows in all programs


@dataclass(eq=False)
class PrefixVariant(Variant[Shape, Schedule]):
    """Its ranges count requests."""

    key_type = Key
    schedule_type = Schedule
    choices: ClassVar[Mapping[str, Container[object]]] = {
        **AttentionVariant.choices,
        "programs": range(1, MOST_PROGRAMS + 1),
    }

    most_queries: int

    def key(self, shape: Shape, gpu: Gpu) -> Key:
        return key_of(self.name, shape, gpu.name)

    def family(self, schedule: Schedule) -> None:
        """A row's bits depend on its batch anyway."""

    def fault_in(self, schedule: Schedule) -> str | None:
        fault = super().fault_in(schedule)
        if not fault and schedule.rows * schedule.programs > MOST_CELLS:
            return f"programs is {schedule.programs!r}"
        return fault


def one_wave(gpu: Gpu, rows: int) -> int:
    return min(gpu.processors, MOST_PROGRAMS, MOST_CELLS // rows)


def track_of(schedule: Schedule) -> dict[str, Any]:
    """A step's keys, and the relative times of a start-up, a low tile's step and a tall one's."""
    step = max(schedule.keys, 8 * schedule.warps, 32)  # a low tile's warps divide its keys
    start_up, tall = (64, 12) if schedule.rows == MOST_ROWS else (128, 8)  # the first is in keys
    return dict(STEP=step, COSTS=(8 * start_up // step, 8, tall))


def _rule_of_thumb(shape: Shape, gpu: Gpu) -> Ranges[Schedule]:
    if gpu.interpreted:
        return always(Schedule(64, 64, 4, 1, programs=6))
    if gpu.backend != "cuda" or shape.cache_dtype.itemsize == 4:
        sizes = 16, 16, 4, 1
    else:
        sizes = (64, 32, 4, 5) if gpu.arch == 90 else (32, 32, 4, 3)
    return always(Schedule(*sizes, one_wave(gpu, sizes[0]), dependent_launch=True))


ONE = PrefixVariant("shared prefixes", _rule_of_thumb, 1)
DRAFTS = PrefixVariant("shared prefixes, 2-4", _rule_of_thumb, 4)
MORE_DRAFTS = PrefixVariant("shared prefixes, 5-16", _rule_of_thumb, FEW_QUERIES)
VARIANTS = ONE, DRAFTS, MORE_DRAFTS


def variant_for(max_query_len: int) -> PrefixVariant:
    return next(variant for variant in VARIANTS if max_query_len <= variant.most_queries)
