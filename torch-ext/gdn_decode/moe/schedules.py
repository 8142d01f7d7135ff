"""The schedules of the mixture of experts."""

import math
from collections.abc import Container, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ..schedule import Gpu, Variant, launch_options, padded
from ..tuning import Ranges, always

if TYPE_CHECKING:
    import torch


class Shape(NamedTuple):
    E: int
    top: int
    C: int
    inner: int
    shared: int  # the shared expert's inner size, or 0
    weights: "torch.dtype"

    def __str__(self) -> str:
        return str(key_of("", self, ""))


class Key(NamedTuple):
    gpu: str
    E: int
    top: int
    C: int
    inner: int
    shared: int
    weights: str  # "bfloat16"
    kernel: str

    def __str__(self) -> str:
        return f"{self.top} of {self.E} {self.weights} experts of {self.C} x {self.inner}"

    @property
    def main(self) -> "Key":
        return self

    def distance(self, other: "Key") -> float:
        """The weights' width decides how many of them fit in registers."""
        if self.weights.removeprefix("b") != other.weights.removeprefix("b"):
            return math.inf
        pairs = (self.inner, other.inner), (self.top, other.top), (self.C, other.C)
        return sum(abs(math.log(ours / theirs)) for ours, theirs in pairs)


def key_of(kernel: str, shape: Shape, gpu: str) -> Key:
    return Key(gpu, *shape[:5], str(shape.weights).removeprefix("torch."), kernel)


class Schedule(NamedTuple):
    units: int  # inner units, of a program that projects up
    chunk: int  # the columns that it takes at a time
    warps: int
    rows: int  # of the output, for a program that projects down
    down_warps: int
    early: int  # experts whose rows it loads while the kernel before still runs
    dependent_launch: bool = False
    registers: int | None = None  # for projecting up. Without a budget, ptxas issues loads late.
    down_registers: int | None = None

    @property
    def family(self) -> tuple[int, ...]:
        return self.chunk, self.warps, self.down_warps

    @property
    def compiler_options(self) -> dict[str, Any]:
        """Without fused multiply-adds, FP8 would be bound by arithmetic."""
        options = launch_options(self.warps, self.dependent_launch, self.registers)
        return options | {"num_stages": 1, "enable_fp_fusion": True}


def down_chunk(shape: Shape) -> int:
    """The columns that a program projects down at a time."""
    return min(padded(shape.inner), 512)


def down_rows_in(loads: int, shape: Shape) -> int:
    """The rows of such a chunk that this many loads of 16 bytes cover."""
    return 16 * loads // (down_chunk(shape) * shape.weights.itemsize)


class MoeVariant(Variant[Shape, Schedule]):
    """Its ranges count tokens."""

    key_type = Key
    schedule_type = Schedule
    choices: ClassVar[Mapping[str, Container[object]]] = {
        **dict.fromkeys(("units", "rows"), (1, 2, 4, 8, 16, 32, 64, 128)),
        "chunk": (128, 256, 512, 1024, 2048, 4096),
        **dict.fromkeys(("warps", "down_warps"), (1, 2, 4, 8)),
        "early": range(17),
        "dependent_launch": (False, True),
        **dict.fromkeys(("registers", "down_registers"), (None, *range(32, 256))),
    }

    def runnable(self, schedule: Schedule, gpu: Gpu) -> Schedule:
        if gpu.backend != "cuda":
            schedule = schedule._replace(registers=None, down_registers=None)
        return super().runnable(schedule, gpu)

    def key(self, shape: Shape, gpu: Gpu) -> Key:
        return key_of(self.name, shape, gpu.name)


def _rule_of_thumb(shape: Shape, gpu: Gpu) -> Ranges[Schedule]:
    if gpu.interpreted:
        return always(Schedule(128, 512, 1, 128, 1, early=1))
    rows = 4 if shape.weights.itemsize == 1 else 2
    return always(Schedule(2, 512, 1, rows, 2, early=4, dependent_launch=True, registers=80))


EXPERTS = MoeVariant("experts", _rule_of_thumb)
