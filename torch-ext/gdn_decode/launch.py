"""Runs an operation with little Python per call.

The input checks, the choice of schedule and Triton's own argument handling depend only on the
tensors' layouts and the options. They run once for each of those; later calls look up the
compiled kernel and launch it.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from torch.torch_version import TorchVersion

from .layout import UnsupportedError
from .schedule import INTERPRETER, Gpu
from .tuning import Ladder, Schedule, climb

if TorchVersion(triton.__version__) < "3.6":
    raise ImportError(
        f"gdn-decode needs Triton 3.6 or newer, and {triton.__version__} is installed"
    )

# Triton reads this when a kernel is defined, so a later change must not count here either.
INTERPRETED: bool = triton.knobs.runtime.interpret

# Each copy of this package in a process (pip, Hub, patched server) needs its own operators.
OP_NAMESPACE = re.sub(r"\W", "_", __name__.rpartition(".")[0])

_MAX_REMEMBERED = 8192

# LLVM may pack two index computations into a vector, and shift the unused one past its top. The
# LLVM in Triton 3.6 then lets that overflow into the other. No shape that we tried still does it.
_MISCOMPILED = re.compile(r"shl nuw[ a-z]*<2 x i32> %[\w.]+, <i32 (2[2-9]|3[01]),")

Tensors = Sequence[Tensor | None]
Call = tuple[Tensors, Sequence[float], Sequence[Any]]


class Launch(NamedTuple):
    schedule: Schedule
    programs: int
    arguments: dict[str, Any]  # the kernel's parameters after its tensors and floats


class Plan(NamedTuple):
    chosen: Launch
    # What other batch sizes would choose: compiled now, so that nothing compiles while serving.
    ladder: Sequence[Launch]


def plan_from(ladder: Ladder, heads: int, launch: Callable[[Schedule], Launch]) -> Plan:
    return Plan(launch(climb(ladder, heads)), [launch(schedule) for _, schedule in ladder])


def gpu_of(device: torch.device) -> Gpu:
    if INTERPRETED or device.type != "cuda":
        return INTERPRETER
    with torch.cuda.device(device):
        target = triton.runtime.driver.active.get_current_target()
    return Gpu(target.backend, target.arch, target.warp_size, torch.cuda.get_device_name(device))


@functools.cache
def _is_sound(compiled: Any) -> bool:
    return not _MISCOMPILED.search(compiled.asm.get("llir", ""))


class Launcher:
    """One kernel. Its parameters are tensors, then floats, then what `plan` gives.

    `plan(gpu, *tensors, *options)` checks the inputs and returns a Plan.
    `on_cpu(tensors, *floats, *options)` serves CPU tensors when the interpreter is off.
    """

    def __init__(self, kernel: Any, plan: Callable[..., Plan], on_cpu: Callable[..., object]):
        self.kernel, self.plan, self.on_cpu = kernel, plan, on_cpu
        self._ready: dict[Hashable, Callable[..., None]] = {}
        self._held: Schedule | None = None
        self._recorded: list[Call] | None = None

    def __call__(self, tensors: Tensors, floats: Sequence[float], options: Sequence[Any]) -> None:
        pointers = [t if t is None else t.data_ptr() for t in tensors]
        key = (
            self._held,
            *options,
            *[t if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in tensors],
            *[p and p & 15 for p in pointers],
        )
        if (ready := self._ready.get(key)) is not None:
            return ready(*pointers, *floats)

        if self._recorded is not None:
            return self._recorded.append((tensors, floats, options))
        device = next(t.device for t in tensors if t is not None)
        plan = self.plan(gpu_of(device)._replace(held=self._held), *tensors, *options)
        if not plan.chosen.programs:
            return None
        if INTERPRETED:
            return self.kernel[(plan.chosen.programs,)](*tensors, *floats, **plan.chosen.arguments)
        if device.type == "cpu":
            self.on_cpu(tensors, *floats, *options)
            return None
        with torch.cuda.device(device):
            ready = self._load(plan, tensors, floats, device.index)
        if len(self._ready) >= _MAX_REMEMBERED:
            self._ready.clear()
        self._ready[key] = ready
        return ready(*pointers, *floats)

    @contextlib.contextmanager
    def held_to(self, schedule: Schedule) -> Iterator[None]:
        """For trying a schedule. It holds for all threads."""
        self._held = schedule
        try:
            yield
        finally:
            self._held = None

    def forget(self) -> None:
        """Plan afresh, as after a change of table."""
        self._ready.clear()

    def compile_for(self, gpu: Gpu, call: Callable[[], object]) -> list[tuple[Launch, Any]]:
        """Compile what `call`, on CPU tensors, would need on the GPU of Triton's active driver."""
        recorded: list[Call] = []
        self._recorded = recorded
        try:
            call()
        finally:
            self._recorded = None
        return [
            (launch, self.compile(launch, tensors, floats))
            for tensors, floats, options in recorded
            for launch in self.plan(gpu, *tensors, *options).ladder
        ]

    def compile(self, launch: Launch, tensors: Tensors, floats: Sequence[float]) -> Any:
        schedule = launch.schedule
        options = {"num_warps": schedule.warps, "enable_fp_fusion": False}
        if schedule.dependent_launch:  # AMD's compiler refuses the option even when it is off
            options["launch_pdl"] = True
        if schedule.registers:
            options["maxnreg"] = schedule.registers
        compiled = self.kernel.warmup(*tensors, *floats, **launch.arguments, **options, grid=(1,))
        if not _is_sound(compiled):
            raise UnsupportedError(
                f"Triton {triton.__version__} miscompiles these head sizes: use another version"
            )
        return compiled

    def _load(
        self, plan: Plan, tensors: Tensors, floats: Sequence[float], device: int
    ) -> Callable[..., None]:
        # Giving a compiled kernel its grid loads it onto the GPU.
        runners = [
            self.compile(launch, tensors, floats)[(launch.programs, 1, 1)] for launch in plan.ladder
        ]
        run = runners[plan.ladder.index(plan.chosen)]
        names = self.kernel.arg_names[len(tensors) + len(floats) :]
        fixed = [plan.chosen.arguments[name] for name in names]
        current_stream = triton.runtime.driver.active.get_current_stream

        def ready(*varying: object) -> None:
            if torch.cuda.current_device() == device:
                run(*varying, *fixed, stream=current_stream(device))
            else:
                with torch.cuda.device(device):
                    run(*varying, *fixed)

        return ready
