"""Fills Triton's cache from other processes, which never touch the GPU."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from gdn_decode.launch import Launch
from gdn_decode.schedule import Gpu
from gdn_decode.tuning import Schedule

from .inputs import Inputs, Layer
from .operations import OPERATIONS

_MOST_WORKERS = 16

Submit = Callable[[str, Layer, Schedule | None], Future[None]]


def pretend_to_have(gpu: Gpu) -> None:
    target = GPUTarget(gpu.backend, gpu.arch, gpu.warp_size)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: target,
        )
    )


def compile_kernel(kernel: str, layer: Layer, gpu: Gpu) -> list[tuple[Launch, Any]]:
    """After `pretend_to_have(gpu)`."""
    operation = OPERATIONS[kernel]
    arguments = operation.arguments(Inputs(layer, "cpu"), 2)
    return operation.launcher.compile_for(gpu, lambda: operation(**arguments))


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


def _work(kernel: str, layer: Layer, gpu: Gpu) -> None:
    # The caller meets the same error again; not every one of Triton's survives pickling.
    with contextlib.suppress(Exception):
        compile_kernel(kernel, layer, gpu)


@contextlib.contextmanager
def compilers(gpu: Gpu) -> Iterator[Submit]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "triton"])
    workers = min(max(len(os.sched_getaffinity(0)) - 1, 1), _MOST_WORKERS)
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(workers, context, _start_worker, (gpu,))
    jobs: dict[object, Future[None]] = {}

    def submit(kernel: str, layer: Layer, held: Schedule | None) -> Future[None]:
        """None stands for the whole ladder in use."""
        if held:  # the number of spare turns is a run-time argument
            held = held._replace(spare=min(held.spare, 1))
        if (job := (kernel, layer, held)) not in jobs:
            try:
                jobs[job] = pool.submit(_work, kernel, layer, gpu._replace(held=held))
            except BrokenExecutor as error:
                jobs[job] = Future()
                jobs[job].set_exception(error)
        return jobs[job]

    try:
        yield submit
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()  # Triton's cache takes only whole files
