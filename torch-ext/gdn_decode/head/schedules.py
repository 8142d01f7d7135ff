"""The schedules of the head's two screens."""

import math
from collections.abc import Container, Mapping
from typing import Any, ClassVar, NamedTuple

from ..schedule import Gpu, Variant, launch_options
from ..tuning import Ranges, always

TOKENS = 16, 32  # the kernels are compiled for each, and a call takes the first that holds it
MOST_TOKENS = TOKENS[-1]


class Shape(NamedTuple):
    vocabulary: int
    C: int


class Key(NamedTuple):
    gpu: str
    vocabulary: int
    C: int
    kernel: str

    def __str__(self) -> str:
        return f"a head of {self.vocabulary} by {self.C}"

    @property
    def main(self) -> "Key":
        return self

    def distance(self, other: "Key") -> float:
        return abs(math.log(other.C / self.C))


class Schedule(NamedTuple):
    rows: int  # of a copy, for each program
    warps: int
    stages: int
    dependent_launch: bool = False

    @property
    def family(self) -> None:
        """The scores are summed alike under all."""

    @property
    def compiler_options(self) -> dict[str, Any]:
        return launch_options(self.warps, self.dependent_launch, None) | {"num_stages": self.stages}


class HeadVariant(Variant[Shape, Schedule]):
    """Its ranges count tokens."""

    key_type = Key
    schedule_type = Schedule
    choices: ClassVar[Mapping[str, Container[object]]] = {
        "rows": (64, 128, 256),
        "warps": (4, 8),
        "stages": range(1, 9),
        "dependent_launch": (False, True),
    }

    def key(self, shape: Shape, gpu: Gpu) -> Key:
        return Key(gpu.name, *shape, self.name)


def _rule_of_thumb(shape: Shape, gpu: Gpu) -> Ranges[Schedule]:
    if gpu.interpreted:
        return always(Schedule(256, 4, 1))
    return always(Schedule(64, 4, 3 if gpu.backend == "cuda" else 2, True))


TOPK = HeadVariant("head", _rule_of_thumb)
DRAFT = HeadVariant("head, draft", _rule_of_thumb)
