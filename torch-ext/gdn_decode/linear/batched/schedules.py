"""The schedules of the batched projections. They are timed as the chain of one model's layer."""

from collections.abc import Container, Mapping
from typing import Any, ClassVar, NamedTuple

from ...schedule import Gpu, launch_options
from ...tuning import Ranges, always
from ..schedules import LayerVariant, Shape

TOKENS = (16, 32, 64)  # each has a kernel, which also takes fewer
MOST_ROWS, MOST_PROGRAMS = 128, 320  # scratch is sized for these


class Schedule(NamedTuple):
    rows: int  # of the weights, in a program
    depth: int  # their columns in a step
    warps: int
    stages: int  # of the pipeline that loads them, at most
    programs: int  # that a matrix with few rows is cut into
    dependent_launch: bool = False

    @property
    def family(self) -> None:
        """The order of summation may change with the number of tokens."""

    @property
    def compiler_options(self) -> dict[str, Any]:
        options = launch_options(self.warps, self.dependent_launch, None)
        return options | {"num_stages": 1, "enable_fp_fusion": True}


class BatchedVariant(LayerVariant[Schedule]):
    schedule_type = Schedule
    choices: ClassVar[Mapping[str, Container[object]]] = {
        "rows": (32, 64, MOST_ROWS),
        "depth": (64, 128, 256),
        "warps": (4, 8),
        "stages": range(1, 9),
        "programs": range(1, MOST_PROGRAMS + 1),
        "dependent_launch": (False, True),
    }


def waves(gpu: Gpu, count: int) -> int:
    return min(count * gpu.processors, MOST_PROGRAMS)


def _rule_of_thumb(shape: Shape, gpu: Gpu) -> Ranges[Schedule]:
    if gpu.interpreted:
        return always(Schedule(64, 128, 4, 1, 4))
    stages = 8 if gpu.backend == "cuda" else 1
    return always(Schedule(64, 64, 4, stages, waves(gpu, 1), True))


BATCHED = BatchedVariant("batched projections", _rule_of_thumb)
