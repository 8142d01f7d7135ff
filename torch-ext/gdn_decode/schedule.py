"""Which schedules a kernel runs: those that were measured, or those of a rule of thumb."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Hashable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from . import tuning
from .tuning import AnyKey, AnySchedule, Entry, Ranges, always

ShapeT = TypeVar("ShapeT")
ScheduleT = TypeVar("ScheduleT", bound=AnySchedule)


class Gpu(NamedTuple):
    backend: str  # "cuda", "hip" or "interpreter"
    arch: int | str  # 90 for sm_90; "gfx942"
    warp_size: int
    name: str = ""
    held: Any = None  # a schedule that stands in for all others, while it is tried
    processors: int = 128  # multiprocessors, or compute units

    @property
    def interpreted(self) -> bool:
        return self.backend == "interpreter"

    @property
    def fp32_products(self) -> str:
        return "tf32x3" if self.backend == "cuda" else "ieee"

    @property
    def overlaps_launches(self) -> bool:
        return self.backend == "cuda" and int(self.arch) >= 90

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one program can have."""
        if self.backend != "cuda":
            return 64 << 10
        return (227 if 90 <= int(self.arch) < 120 else 163 if self.arch in (80, 87) else 99) << 10

    @property
    def reads_fp8(self) -> bool:
        return self.backend != "cuda" or int(self.arch) >= 89


INTERPRETER = Gpu("interpreter", "", 32, "interpreter")

H100 = "NVIDIA H100 80GB HBM3"  # lends its schedules to the sm_90 GPUs that have none
SMALLEST_DOT = 16


def launch_options(warps: int, dependent_launch: bool, registers: int | None) -> dict[str, Any]:
    options = {"num_warps": warps, "launch_pdl": dependent_launch, "maxnreg": registers}
    # AMD's compiler refuses the last two even when they are off.
    return {name: value for name, value in options.items() if value}


def size_for(tokens: int, sizes: tuple[int, ...]) -> int:
    """Of the ascending sizes that a kernel is compiled for, the first that holds them."""
    return next(size for size in sizes if size >= tokens)


def power_of_2(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def padded(size: int) -> int:
    """As a side of a matrix product."""
    return max(power_of_2(size), SMALLEST_DOT)


@dataclass(eq=False)
class Variant(ABC, Generic[ShapeT, ScheduleT]):
    """A way to run an operation that has schedules of its own: one `kernel` of a tuning table.

    A subclass says what its key and its schedule are. A shape is all that a schedule may depend
    on, apart from the GPU and the batch's size.
    """

    key_type: ClassVar[Any]
    schedule_type: ClassVar[Any]
    choices: ClassVar[Mapping[str, Container[object]]]  # what a table may hold, by field

    name: str
    rule_of_thumb: Callable[[ShapeT, Gpu], Ranges[ScheduleT]]
    _: KW_ONLY
    same_bits_as: "Variant[ShapeT, ScheduleT] | None" = None
    replaces_untuned: bool = False  # takes the host's place even where nobody compared the two

    def __post_init__(self) -> None:
        tuning.VARIANTS[self.name] = self

    @abstractmethod
    def key(self, shape: ShapeT, gpu: Gpu) -> AnyKey: ...

    def runnable(self, schedule: Any, gpu: Gpu) -> ScheduleT:
        """Without the options that this GPU lacks."""
        lacks_it = getattr(schedule, "dependent_launch", False) and not gpu.overlaps_launches
        return schedule._replace(dependent_launch=False) if lacks_it else schedule

    def family(self, schedule: Any) -> Hashable:
        """A table may mix only the schedules of one, as others round differently."""
        return schedule.family

    def fault_in(self, schedule: ScheduleT) -> str | None:
        """Why a table must not give it this schedule."""
        for name, value in schedule._asdict().items():
            if value not in self.choices[name] or type(value) is float:
                return f"{name} is {value!r}"
        return None

    @property
    def group(self) -> list["Variant[ShapeT, ScheduleT]"]:
        """The variants, this one among them, that must give a row the same bits."""
        first = self.same_bits_as or self
        return [other for other in tuning.VARIANTS.values() if first in (other, other.same_bits_as)]

    def defaults(self, shape: ShapeT, gpu: Gpu) -> Ranges[ScheduleT]:
        """Ours for the nearest shape. They make a good guess, and show no win."""
        key, table = self.key(shape, gpu), tuning.shipped()
        own = [other for other in table if other.kernel == self.name]
        if gpu.arch == 90 and not any(other.gpu == key.gpu for other in own):
            key = key._replace(gpu=H100)
        alike = [other for other in own if other.gpu == key.gpu and key.distance(other) < math.inf]
        return (
            table[min(alike, key=key.distance)].ladder if alike else self.rule_of_thumb(shape, gpu)
        )

    def figures(self, shape: ShapeT, gpu: Gpu) -> list[Entry]:
        """For this very GPU and shape. An earlier one wins."""
        key = self.key(shape, gpu)
        return [table[key] for table in tuning.tables().values() if key in table]

    def schedules(self, shape: ShapeT, gpu: Gpu) -> Ranges[ScheduleT]:
        if gpu.held:
            found = always(gpu.held)
        else:  # a failed calibration leaves an entry without any
            ladders = [entry.ladder for entry in self.figures(shape, gpu) if entry.ladder]
            found = ladders[0] if ladders else self.defaults(shape, gpu)
        return Ranges((limit, self.runnable(schedule, gpu)) for limit, schedule in found)

    def compared_with(self, shape: ShapeT, gpu: Gpu, host: str) -> Ranges[bool] | None:
        """Where ours measured faster than this host's kernel, if anyone has timed the two."""
        found = (entry.hosts[host] for entry in self.figures(shape, gpu) if host in entry.hosts)
        return next((comparison.ours_runs for comparison in found), None)

    def ours_runs(self, shape: ShapeT, gpu: Gpu, host: str) -> Ranges[bool]:
        """Where ours should replace this host's kernel."""
        found = self.compared_with(shape, gpu, host)
        return found or always(self.replaces_untuned or gpu.interpreted)

    def was_timed(self, shape: ShapeT, gpu: Gpu) -> bool:
        return bool(self.figures(shape, gpu)) or gpu.interpreted

    def origin(self, shape: ShapeT, gpu: Gpu) -> str | None:
        """Where the schedules come from, if they were timed for this very GPU and shape."""
        key = self.key(shape, gpu).main
        tables = tuning.tables().items()
        return next((name for name, table in tables if key in table and table[key].ladder), None)
