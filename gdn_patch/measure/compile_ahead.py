"""Fills Triton's cache from other processes, which never touch the GPU."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from gdn_decode.launch import Compiled, Launcher
from gdn_decode.schedule import Gpu, Variant
from gdn_decode.tuning import VARIANTS, AnySchedule

from .record import AnyLayer, Operation

_MOST_WORKERS = 16

Submit = Callable[[Operation, Variant, AnyLayer, AnySchedule | None], Future[None]]


def pretend_to_have(gpu: Gpu) -> None:
    target = GPUTarget(gpu.backend, gpu.arch, gpu.warp_size)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: target,  # Triton keeps its kernels by device
            get_current_stream=lambda _: 0,
            get_current_target=lambda: target,
        )
    )


def compile_variant(
    operation: Operation, variant: Variant, layer: AnyLayer, gpu: Gpu, calls: slice = slice(None)
) -> list[Compiled]:
    """After `pretend_to_have(gpu)`."""
    numbers = range(operation.call_count(layer))[calls]
    every = [operation.call_to_compile(variant, layer, number) for number in numbers]

    def run() -> None:
        for arguments in every:
            operation.function(**arguments)

    runs: dict[Launcher[Any], Callable[[], object]] = dict.fromkeys(operation.launchers, run)
    runs |= {} if gpu.held else operation.companions(variant, layer)
    return [kernel for launcher in runs for kernel in launcher.compile_for(gpu, runs[launcher])]


def _start_worker(gpu: Gpu) -> None:
    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()
    os.nice(10)
    torch.set_num_threads(1)
    pretend_to_have(gpu)


def _work(operation: Operation, variant: str, layer: AnyLayer, gpu: Gpu, call: int) -> None:
    # The caller meets the same error again; not every one of Triton's survives pickling.
    with contextlib.suppress(Exception):
        compile_variant(operation, VARIANTS[variant], layer, gpu, slice(call, call + 1))


def _worker_count() -> int:
    return min(max(len(os.sched_getaffinity(0)) - 1, 1), _MOST_WORKERS)


def compile_autotuned_side_by_side() -> None:
    """For the rest of this process. FLA's kernels would compile hundreds of configs one by one."""
    kind = triton.runtime.Autotuner
    run, seen = kind.run, set()

    def compile_then_run(kernel: Any, *arguments: Any, **named: Any) -> Any:
        if kernel not in seen:
            seen.add(kernel)
            given = {name: value for name, value in named.items() if name != "warmup"}
            with (
                ThreadPoolExecutor(_worker_count()) as pool,
                triton.AsyncCompileMode(pool, ignore_errors=True),  # the autotuner meets them again
            ):
                kernel.warmup(*arguments, **given)
        return run(kernel, *arguments, **named)

    kind.run = compile_then_run


@contextlib.contextmanager
def compilers(gpu: Gpu) -> Iterator[Submit]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "triton"])
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(_worker_count(), context, _start_worker, (gpu,))
    jobs: dict[object, Future[None]] = {}

    def submit(
        operation: Operation, variant: Variant, layer: AnyLayer, held: AnySchedule | None
    ) -> Future[None]:
        """None stands for all the schedules in use."""
        held = held and operation.compiled_as(held)
        if (job := (variant, layer, held)) not in jobs:
            try:
                work = operation, variant.name, layer, gpu._replace(held=held)
                for call in reversed(range(operation.call_count(layer))):  # the first takes longest
                    jobs[job] = pool.submit(_work, *work, call)
            except (BrokenExecutor, OSError) as error:  # the caller then compiles it itself
                jobs[job] = Future()
                jobs[job].set_exception(BrokenExecutor(error))
        return jobs[job]

    try:
        yield submit
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()  # Triton's cache takes only whole files
