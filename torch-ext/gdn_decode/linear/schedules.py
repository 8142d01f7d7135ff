"""The schedules of the projections. They are timed as the chain of one model's layer."""

import math
from collections.abc import Container, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from .. import tuning
from ..schedule import Gpu, ScheduleT, Variant, launch_options
from ..tuning import Ranges, always

if TYPE_CHECKING:
    import torch

TOKENS = (1, 2, 4, 8, 16)  # each has a kernel, which also takes fewer


class Shape(NamedTuple):
    """One rank's share of a GDN layer."""

    C: int
    wide: int  # the input projection's outputs: q, k, v and z
    core: int  # the output projection's inputs
    inner: int  # of the MLP, or 0 where experts take its place
    ranks: int
    weights: "torch.dtype"


class Key(NamedTuple):
    gpu: str
    C: int
    wide: int
    core: int
    inner: int
    ranks: int
    weights: str  # "bfloat16"
    kernel: str

    def __str__(self) -> str:
        return f"{self.weights} projections of {self.C} to {self.wide} and {self.inner}"

    @property
    def main(self) -> "Key":
        return self

    def distance_to(self, rows: int, columns: int) -> float:
        """From the nearest of its matrices."""
        C = self.C
        matrices = (self.wide, C), (C, self.core), (2 * self.inner, C), (C, self.inner)
        ratios = ((N / rows, K / columns) for N, K in matrices if N > 0 and K > 0)
        return min((abs(math.log(a)) + abs(math.log(b)) for a, b in ratios), default=math.inf)

    def distance(self, other: "Key") -> float:
        is_alike = self.weights.removeprefix("b") == other.weights.removeprefix("b")
        return other.distance_to(self.wide, self.C) if is_alike else math.inf


class Schedule(NamedTuple):
    rows: int  # of a warp's product. A row of the weights takes `fold` of them (tiles.py).
    warps: int
    depth: int  # of that product, with 16-bit weights
    ahead: int  # products whose weights are on their way
    dependent_launch: bool = False
    registers: int | None = None  # without a budget, ptxas issues loads late
    least_fold: int = 1

    @property
    def family(self) -> None:
        """The order of summation changes with the number of tokens in any case."""

    @property
    def compiler_options(self) -> dict[str, Any]:
        options = launch_options(self.warps, self.dependent_launch, self.registers)
        return options | {"num_stages": 1, "enable_fp_fusion": True}


class LayerVariant(Variant[Shape, ScheduleT]):
    """Its ranges count tokens."""

    key_type = Key

    def key(self, shape: Shape, gpu: Gpu) -> Key:
        return Key(gpu.name, *shape[:5], str(shape.weights).removeprefix("torch."), self.name)

    def for_matrix(
        self, rows: int, columns: int, weights: "torch.dtype", gpu: Gpu
    ) -> Ranges[ScheduleT]:
        """Those of the timed layer that has the most similar matrix."""
        shape = Shape(columns, rows, columns, 0, 1, weights)
        own = self.key(shape, gpu)
        timed = [
            key
            for table in tuning.tables().values()
            for key, entry in table.items()
            if isinstance(key, Key) and key.kernel == self.name
            if (key.gpu, key.weights) == (own.gpu, own.weights) and entry.ladder
        ]
        nearest = min(timed, key=lambda key: key.distance_to(rows, columns), default=own)
        return self.schedules(Shape(*nearest[1:6], weights), gpu)


class LinearVariant(LayerVariant[Schedule]):
    schedule_type = Schedule
    choices: ClassVar[Mapping[str, Container[object]]] = {
        "rows": (16, 32, 64),
        "warps": (1, 2, 4, 8),
        "depth": (32, 64, 128),
        "ahead": range(1, 9),
        "dependent_launch": (False, True),
        "registers": (None, *range(32, 256)),
        "least_fold": (1, 2),
    }

    def runnable(self, schedule: Schedule, gpu: Gpu) -> Schedule:
        if gpu.backend != "cuda":
            schedule = schedule._replace(registers=None)
        return super().runnable(schedule, gpu)


def _rule_of_thumb(shape: Shape, gpu: Gpu) -> Ranges[Schedule]:
    if gpu.interpreted:
        return always(Schedule(128, 1, 64, 1))
    if shape.weights.itemsize == 1:
        few, many = Schedule(16, 4, 64, 5, True, 128), Schedule(32, 4, 64, 3, True, 255)
    else:
        few, many = Schedule(16, 4, 32, 5, True, 128), Schedule(16, 4, 64, 5, True, 255)
    return Ranges([(4 if shape.weights.itemsize == 1 else 2, few), (math.inf, many)])


PROJECTIONS = LinearVariant("projections", _rule_of_thumb)
