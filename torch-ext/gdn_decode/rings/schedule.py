"""The schedule of the kernels that append to rings, and its choice for GPUs that nobody tuned."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from ..delta_rule.schedule import Key, Shape, key_of
from ..schedule import Gpu, Variant, launch_options
from ..tuning import Ranges, always

MAX_TOKENS = 16  # that a row appends in one step


class Schedule(NamedTuple):
    warps: int
    columns: int  # of the checkpoint, per product; twice as many of its high halves
    stages: int  # products whose loads are in flight at once
    dependent_launch: bool = False
    registers: int | None = None  # at most, per thread; NVIDIA only

    @property
    def family(self) -> tuple[int, int]:
        return self.warps, self.columns

    @property
    def compiler_options(self) -> dict[str, Any]:
        return launch_options(self.warps, self.dependent_launch, self.registers) | {"num_stages": 1}


@dataclass(eq=False)
class RingVariant(Variant[Shape, Schedule]):
    key_type = Key
    schedule_type = Schedule
    choices: ClassVar[Mapping[str, Container[object]]] = {
        "warps": (2, 4, 8),
        "columns": (16, 32, 64, 128, 256),
        "stages": range(1, 6),
        "dependent_launch": (False, True),
        "registers": (None, *range(32, 256)),
    }

    def key(self, shape: Shape, gpu: Gpu) -> Key:
        return key_of(self.name, shape, gpu)

    def runnable(self, schedule: Schedule, gpu: Gpu) -> Schedule:
        schedule = super().runnable(schedule, gpu)
        return schedule if gpu.backend == "cuda" else schedule._replace(registers=None)


def rule_of_thumb(shape: Shape, gpu: Gpu) -> Ranges[Schedule]:
    if gpu.backend == "cuda":
        return always(Schedule(4, 32, 3, dependent_launch=True, registers=168))
    return always(Schedule(4, 256 if gpu.interpreted else 32, 1))
