"""The shape, key and schedule of the kernels that step through tokens one by one."""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ..schedule import Gpu, Variant, launch_options, power_of_2

if TYPE_CHECKING:
    import torch


class Shape(NamedTuple):
    """With it, a batch's size is its number of value heads, over all rows."""

    H: int
    HV: int
    K: int
    V: int
    state_dtype: "torch.dtype"

    def __str__(self) -> str:
        return f"{self.H},{self.HV} heads"


class Key(NamedTuple):
    gpu: str
    H: int
    HV: int
    K: int
    V: int
    state: str  # "float32"
    kernel: str

    def __str__(self) -> str:
        return f"{self.H},{self.HV} heads with {self.state} state"

    @property
    def main(self) -> "Key":
        return self._replace(kernel="packed")  # every patched server runs that one

    def distance(self, other: "Key") -> float:
        """Other head counts fit, as a batch's size is counted in heads."""
        state = "bfloat16" if self.state == "float16" else self.state
        fits = (other.K, other.V, other.state) == (self.K, self.V, state)
        return abs(math.log(other.HV / self.HV)) if fits else math.inf


def key_of(kernel: str, shape: Shape, gpu: Gpu) -> Key:
    state = str(shape.state_dtype).removeprefix("torch.")
    return Key(gpu.name, shape.H, shape.HV, shape.K, shape.V, state, kernel)


class Schedule(NamedTuple):
    rows: int  # of the state, per tile; a whole tile's loads are in flight at once
    tiles: int  # per program
    warps: int
    # Start while the previous kernel ends (programmatic dependent launch, sm_90 and up).
    dependent_launch: bool = False
    prefetch: bool = False  # load the state before that kernel has ended
    lanes: int = 16  # threads side by side in a row of the state
    registers: int | None = None  # at most, per thread; NVIDIA only
    spare: int = 0  # turns that help the rows which flush (replay/balance.py)

    @property
    def family(self) -> tuple[int, int]:
        return self.warps, self.lanes

    @property
    def compiler_options(self) -> dict[str, Any]:
        return launch_options(self.warps, self.dependent_launch, self.registers)


# vLLM's own 32 rows. With its one warp, not four, ours was the slower on an H100.
HOST_TILE = Schedule(32, 1, 4)

# The interpreter's time goes by the number of operations, not by their size.
WHOLE_HEAD = Schedule(128, 1, 64, lanes=32)


@dataclass(eq=False, kw_only=True)
class DeltaRuleVariant(Variant[Shape, Schedule]):
    key_type = Key
    schedule_type = Schedule
    choices: ClassVar[Mapping[str, Container[object]]] = {
        "rows": (4, 8, 16, 32, 64, 128, 256),
        "tiles": (1, 2, 4, 8),
        "warps": (1, 2, 4, 8, 16),
        "dependent_launch": (False, True),
        "prefetch": (False, True),
        "lanes": (2, 4, 8, 16, 32),
        "registers": (None, *range(32, 256)),
        "spare": range(33),
    }

    may_prefetch: bool = False
    fewest_rows: int = 1

    def key(self, shape: Shape, gpu: Gpu) -> Key:
        return key_of(self.name, shape, gpu)

    def runnable(self, schedule: Schedule, gpu: Gpu) -> Schedule:
        if not gpu.overlaps_launches:
            schedule = schedule._replace(dependent_launch=False, prefetch=False)
        return schedule if gpu.backend == "cuda" else schedule._replace(registers=None)

    def fault_in(self, schedule: Schedule) -> str | None:
        if fault := super().fault_in(schedule):
            return fault
        if schedule.prefetch and not (self.may_prefetch and schedule.dependent_launch):
            return f"{self.name} cannot prefetch"
        if schedule.rows < self.fewest_rows:
            return f"{self.name} needs {self.fewest_rows} rows"
        return None


class Tiling(NamedTuple):
    """A band's chunk gives each thread one 16-byte access."""

    chunk: int  # columns
    band: int  # rows
    bands: int  # per program


def chunk_width(K: int, dtype: "torch.dtype", schedule: Schedule) -> int:
    """The columns that give each of the schedule's lanes one 16-byte access."""
    return min(schedule.lanes * 16 // dtype.itemsize, power_of_2(K))


def tiling(shape: Shape, gpu: Gpu, schedule: Schedule) -> Tiling:
    per_thread = 16 // shape.state_dtype.itemsize
    chunk = chunk_width(shape.K, shape.state_dtype, schedule)
    band = schedule.warps * gpu.warp_size * per_thread // max(chunk, per_thread)
    band = min(band, power_of_2(shape.V))
    return Tiling(chunk, band, math.ceil(min(schedule.rows * schedule.tiles, shape.V) / band))
