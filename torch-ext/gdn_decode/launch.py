"""Runs an operation with little Python per call.

The input checks, the choice of schedule and Triton's own argument handling depend only on the
tensors' layouts and the options. They run once for each of those; later calls look up the
compiled kernel and launch it.
"""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import triton
from torch import Tensor

from ._ops import add_op_namespace_prefix
from .layout import UnsupportedError
from .schedule import INTERPRETER, Gpu, ScheduleT
from .tuning import AnySchedule, Ranges

if [int(number) for number in re.findall(r"\d+", triton.__version__)[:2]] < [3, 6]:
    raise ImportError(
        f"gdn-decode needs Triton 3.6 or newer, and {triton.__version__} is installed"
    )

# Triton reads this when a kernel is defined, so a later change must not count here either.
INTERPRETED: bool = triton.knobs.runtime.interpret

_MAX_REMEMBERED = 8192

# LLVM may pack two index computations into a vector, and shift the unused one past its top. The
# LLVM in Triton 3.6 then lets that overflow into the other. No shape that we tried still does it.
_MISCOMPILED = re.compile(r"shl nuw[ a-z]*<2 x i32> %[\w.]+, <i32 (2[2-9]|3[01]),")

CallT = TypeVar("CallT", bound=tuple[Any, ...])


class Launch(NamedTuple):
    schedule: AnySchedule
    programs: int
    arguments: dict[str, Any]  # the kernel's parameters after its tensors and floats
    # One of an operation's several. It names the call's tensors that it takes FIELD_ptr.
    kernel: Any = None

    @classmethod
    def of(
        cls, kernel: Any, schedule: AnySchedule, programs: int, known: dict[str, Any]
    ) -> "Launch":
        """The kernel takes those of the known arguments that it names."""
        taken = {name: known[name] for name in kernel.arg_names if name in known}
        return cls(schedule, programs, taken, kernel)


class Plan(NamedTuple):
    chosen: Launch
    # What any batch size would choose: compiled now, so that nothing compiles while serving.
    every: Sequence[Launch]
    before: Sequence[Launch] = ()  # run first, whatever the batch, once all kernels are loaded
    compiles_slowly: bool = False  # then a thread takes each kernel


class Compiled(NamedTuple):
    launch: Launch
    kernel: Any  # Triton's


def plan_from(
    schedules: Ranges[ScheduleT], size: int, launch: Callable[[ScheduleT], Launch]
) -> Plan:
    return Plan(launch(schedules.at(size)), list(map(launch, schedules.values)))


def gpu_of(device: torch.device) -> Gpu:
    if INTERPRETED or device.type != "cuda":
        return INTERPRETER
    with torch.cuda.device(device):
        target = triton.runtime.driver.active.get_current_target()
    found = torch.cuda.get_device_properties(device)
    processors = found.multi_processor_count
    return Gpu(target.backend, target.arch, target.warp_size, found.name, processors=processors)


@functools.cache
def _is_sound(compiled: Any) -> bool:
    return not _MISCOMPILED.search(compiled.asm.get("llir", ""))


class Launcher(Generic[CallT]):
    """One operation, eager or under `torch.compile`.

    Args:
        name: of its custom operator.
        call_type: a named tuple of tensors, then floats, then options. The tensors and floats are
            the kernel's first parameters, in order. Build it without keywords: they cost 1 us.
        plan: checks a call, and gives the kernel's other parameters.
        on_cpu: serves CPU tensors when the interpreter is off.
        written: the tensors that the kernel changes.
        before: the kernels of the plan's earlier launches.
    """

    def __init__(
        self,
        name: str,
        kernel: Any,
        call_type: type[CallT],
        plan: Callable[[Gpu, CallT], Plan],
        on_cpu: Callable[[CallT], None],
        written: tuple[str, ...],
        before: Sequence[Any] = (),
    ):
        self.kernel, self.plan, self.on_cpu = kernel, plan, on_cpu
        self.kernels, self._fields = (*before, kernel), list(call_type.__annotations__)
        types = list(call_type.__annotations__.values())
        self._tensors_end = sum(kind in (Tensor, Tensor | None) for kind in types)
        self._floats_end = self._tensors_end + types.count(float)
        self._ready: dict[object, Callable[..., None]] = {}
        self._held: AnySchedule | None = None
        self._recorded: list[CallT] | None = None

        def operator(*fields: Any) -> None:
            self._run(call_type(*fields))

        signature = inspect.signature(call_type).replace(return_annotation=None)
        operator.__signature__ = signature  # type: ignore[attr-defined]
        self._op = torch.library.custom_op(
            add_op_namespace_prefix(name), operator, mutates_args=written
        )

    def __call__(self, call: CallT) -> None:
        if torch.compiler.is_compiling():
            self._op(*call)  # not when eager: it costs about 40 microseconds
        else:
            self._run(call)

    def _run(self, call: CallT) -> None:
        tensors, floats = call[: self._tensors_end], call[self._tensors_end : self._floats_end]
        pointers = [t if t is None else t.data_ptr() for t in tensors]
        key = (
            self._held,
            *call[self._floats_end :],
            *[t if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in tensors],
            *[p and p & 15 for p in pointers],
        )
        if (ready := self._ready.get(key)) is not None:
            return ready(*pointers, *floats)

        if self._recorded is not None:
            return self._recorded.append(call)
        device = next(t.device for t in tensors if t is not None)
        plan = self.plan(gpu_of(device)._replace(held=self._held), call)
        if not plan.chosen.programs:
            return None
        if INTERPRETED:
            for launch in (*plan.before, plan.chosen):
                kernel, taken = self._kernel_of(launch)
                kernel[(launch.programs,)](*taken(call), **launch.arguments)
            return None
        if device.type == "cpu":
            return self.on_cpu(call)
        try:
            with torch.cuda.device(device):
                ready = self._load(plan, call, device.index)
        except UnsupportedError:
            raise
        except ValueError as error:  # callers take that kind for a fault in their arguments
            raise RuntimeError(f"Triton could not build the kernel: {error}") from error
        if len(self._ready) >= _MAX_REMEMBERED:
            self._ready.clear()
        self._ready[key] = ready
        return ready(*pointers, *floats)

    @contextlib.contextmanager
    def held_to(self, schedule: AnySchedule) -> Iterator[None]:
        """For trying a schedule. It holds for all threads."""
        self._held = schedule
        try:
            yield
        finally:
            self._held = None

    def forget(self) -> None:
        """Plan afresh, as after a change of table."""
        self._ready.clear()

    def compile_for(self, gpu: Gpu, run: Callable[[], object]) -> list[Compiled]:
        """Compile what `run`, on CPU tensors, would need on the GPU of Triton's active driver."""
        recorded: list[CallT] = []
        self._recorded = recorded
        try:
            run()
        finally:
            self._recorded = None
        return [
            Compiled(launch, self.compile(launch, call))
            for call in recorded
            for plan in [self.plan(gpu, call)]
            for launch in (*plan.before, *plan.every)
        ]

    def _kernel_of(self, launch: Launch) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
        """And what picks its tensors and floats from a call."""
        if launch.kernel is None:
            return self.kernel, itemgetter(slice(self._floats_end))
        names = launch.kernel.arg_names[: -len(launch.arguments)]
        first, *others = (self._fields.index(name.removesuffix("_ptr")) for name in names)
        return launch.kernel, itemgetter(first if others else slice(first, first + 1), *others)

    def _start_compiling(self, launch: Launch, call: CallT) -> Any:
        options = {"enable_fp_fusion": False, **launch.schedule.compiler_options, "grid": (1,)}
        kernel, taken = self._kernel_of(launch)
        return kernel.warmup(*taken(call), **launch.arguments, **options)

    def compile(self, launch: Launch, call: CallT) -> Any:
        if not _is_sound(compiled := self._start_compiling(launch, call)):
            raise UnsupportedError(
                f"Triton {triton.__version__} miscompiles these head sizes: use another version"
            )
        return compiled

    def _load(self, plan: Plan, call: CallT, device: int) -> Callable[..., None]:
        def load(launch: Launch) -> tuple[Any, ...]:
            kernel, taken = self._kernel_of(launch)
            fixed = [launch.arguments[name] for name in kernel.arg_names[-len(launch.arguments) :]]
            # Giving a compiled kernel its grid loads it onto the GPU.
            return self.compile(launch, call)[(launch.programs, 1, 1)], taken, fixed

        if plan.compiles_slowly:
            # An error comes again below. Raised here, it would leave Triton in this mode for good.
            pool = ThreadPoolExecutor(len(plan.every))
            with pool, triton.AsyncCompileMode(pool, ignore_errors=True):
                for launch in plan.every:
                    self._start_compiling(launch, call)
        choices = list(map(load, plan.every))
        steps = *map(load, plan.before), choices[plan.every.index(plan.chosen)]
        current_stream = triton.runtime.driver.active.get_current_stream

        def ready(*varying: object) -> None:
            if torch.cuda.current_device() == device:
                stream = current_stream(device)
                for run, taken, fixed in steps:
                    run(*taken(varying), *fixed, stream=stream)
            else:
                with torch.cuda.device(device):
                    for run, taken, fixed in steps:
                        run(*taken(varying), *fixed)

        return ready
