"""Which schedules a kernel runs: those of the user's table, of ours, or of a rule of thumb."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping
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
    def reads_fp8(self) -> bool:
        return self.backend != "cuda" or int(self.arch) >= 89


INTERPRETER = Gpu("interpreter", "", 32, "interpreter")

H100 = "NVIDIA H100 80GB HBM3"  # lends its defaults to the sm_90 GPUs that have none
SMALLEST_DOT = 16


def launch_options(warps: int, dependent_launch: bool, registers: int | None) -> dict[str, Any]:
    options = {"num_warps": warps, "launch_pdl": dependent_launch, "maxnreg": registers}
    # AMD's compiler refuses the last two even when they are off.
    return {name: value for name, value in options.items() if value}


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

    def runnable(self, schedule: ScheduleT, gpu: Gpu) -> ScheduleT:
        """Without the options that this GPU lacks."""
        return schedule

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

    def _shipped_like(self, key: AnyKey) -> list[AnyKey]:
        """The entries for its very GPU whose schedules would fit."""
        own = (other for other in tuning.shipped() if other.kernel == self.name)
        return [other for other in own if other.gpu == key.gpu and key.distance(other) < math.inf]

    def _nearest_shipped(self, shape: ShapeT, gpu: Gpu) -> Entry | None:
        key, table = self.key(shape, gpu), tuning.shipped()
        if gpu.arch == 90 and not any((k.gpu, k.kernel) == (key.gpu, self.name) for k in table):
            key = key._replace(gpu=H100)
        alike = self._shipped_like(key)
        return table[min(alike, key=key.distance)] if alike else None

    def defaults(self, shape: ShapeT, gpu: Gpu) -> Ranges[ScheduleT]:
        entry = self._nearest_shipped(shape, gpu)
        return entry.ladder if entry else self.rule_of_thumb(shape, gpu)

    def schedules(self, shape: ShapeT, gpu: Gpu) -> Ranges[ScheduleT]:
        if gpu.held:
            found = always(gpu.held)
        elif entry := tuning.users().get(self.key(shape, gpu)):
            found = entry.ladder
        else:
            found = self.defaults(shape, gpu)
        return Ranges((limit, self.runnable(schedule, gpu)) for limit, schedule in found)

    def shipped_wins(self, shape: ShapeT, gpu: Gpu) -> Entry | None:
        """The entry of ours whose comparisons with the hosts hold for this shape and GPU."""
        return self._nearest_shipped(shape, gpu)

    def compared_with(self, shape: ShapeT, gpu: Gpu, host: str) -> Ranges[bool] | None:
        """Where ours measured faster than this host's kernel, if anyone has timed the two."""
        for entry in (tuning.users().get(self.key(shape, gpu)), self.shipped_wins(shape, gpu)):
            if entry and host in entry.hosts:
                return entry.hosts[host].ours_runs
        return None

    def ours_runs(self, shape: ShapeT, gpu: Gpu, host: str) -> Ranges[bool]:
        """Where ours should replace this host's kernel."""
        found = self.compared_with(shape, gpu, host)
        return found or always(self.replaces_untuned or gpu.interpreted)

    def was_timed(self, shape: ShapeT, gpu: Gpu) -> bool:
        """On this very GPU: by the user for this shape, or by us for one like it."""
        key = self.key(shape, gpu)
        return bool(self._shipped_like(key)) or key in tuning.users() or gpu.interpreted

    def origin(self, shape: ShapeT, gpu: Gpu) -> str | None:
        """Where the schedules come from, if they were timed for this very GPU and shape."""
        key = self.key(shape, gpu).main
        if key in tuning.users():
            return f"your table: {tuning.path()}"
        return "its own defaults" if key in tuning.shipped() else None


class ExactVariant(Variant[ShapeT, ScheduleT]):
    """Its rivals come close, so only figures for this very GPU and shape show a win."""

    def runnable(self, schedule: Any, gpu: Gpu) -> ScheduleT:
        return schedule if gpu.overlaps_launches else schedule._replace(dependent_launch=False)

    def shipped_wins(self, shape: ShapeT, gpu: Gpu) -> Entry | None:
        return tuning.shipped().get(self.key(shape, gpu))
