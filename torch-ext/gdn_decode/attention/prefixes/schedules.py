"""The one variant of attention with shared prefixes, and its schedules."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import ClassVar

from ...schedule import Gpu, Variant
from ...tuning import Ranges, always
from ..schedules import AttentionVariant, Key, Schedule, Shape, key_of

MOST_ROWS, MOST_PROGRAMS = 64, 320  # scratch is sized for these


@dataclass(eq=False)
class PrefixVariant(Variant[Shape, Schedule]):
    """Its ranges count requests."""

    key_type = Key
    schedule_type = Schedule
    choices: ClassVar[Mapping[str, Container[object]]] = {
        **AttentionVariant.choices,
        "rows": (16, 32, MOST_ROWS),
        "programs": range(1, MOST_PROGRAMS + 1),
    }

    def key(self, shape: Shape, gpu: Gpu) -> Key:
        return key_of(self.name, shape, gpu.name)


def one_wave(gpu: Gpu) -> int:
    return min(gpu.processors, MOST_PROGRAMS)


def _rule_of_thumb(shape: Shape, gpu: Gpu) -> Ranges[Schedule]:
    if gpu.interpreted:
        return always(Schedule(MOST_ROWS, 64, 4, 1, programs=6))
    if gpu.backend != "cuda" or shape.cache_dtype.itemsize == 4:
        return always(Schedule(16, 16, 4, 1, one_wave(gpu), dependent_launch=True))
    # The first was the fastest of ten on an H200.
    sizes = (MOST_ROWS, 32, 4, 5) if gpu.arch == 90 else (32, 32, 4, 3)
    return always(Schedule(*sizes, one_wave(gpu), dependent_launch=True))


SHARED = PrefixVariant("attention, shared prefixes", _rule_of_thumb)
