"""The `bench` command: ours beside the installed host's kernels."""

from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from functools import partial
from typing import Any

import torch

from gdn_decode.launch import gpu_of

from . import timing
from .compile_ahead import compilers
from .peers import Stock
from .record import AnyLayer, Benchmark, Operation
from .timing import Workload

FORMAT = 1

Cell = dict[str, Any]


def _with_copies(workload: Workload, moved: int) -> Workload:
    buffers = torch.randn(workload.layers, 2, moved // 8, device="cuda")
    # A large memcpy can be slower than an elementwise kernel: the faster is the yardstick.
    copies = {
        "memcpy": lambda: [target.copy_(source) for source, target in buffers],
        "copy": lambda: [torch.neg(source, out=target) for source, target in buffers],
    }
    return workload._replace(runs={**workload.runs, **copies})


def _cell(
    operation: Operation, benchmark: Benchmark, layer: AnyLayer, batch: int, stock: Stock | None
) -> Cell:
    moved = (benchmark.bytes_moved or partial(operation.bytes_moved, benchmark.variant))(
        layer, batch
    )
    try:
        workload = benchmark.workload(layer, batch, stock)
        times = timing.graph_microseconds(
            _with_copies(workload, moved) if benchmark.beside_a_copy else workload
        )
    except torch.OutOfMemoryError:
        times = {}
    if "memcpy" in times:
        times["copy"] = min(times["copy"], times.pop("memcpy"))
    compared = {"stock", *operation.rivals(layer, stock)} & times.keys()
    served = operation.served(benchmark.variant, layer, batch, stock if compared else None)
    times = {"ours": times[served.ours], **times} if times else {}
    return {
        "kernel": benchmark.name,
        **layer.columns,
        "batch": batch,
        "us": {run: round(time, 3) for run, time in times.items()},  # empty if it did not fit
        "host_keeps": served.host_keeps,
        "bytes": moved,
    }


def compile_ahead(layers: Mapping[Operation, Sequence[AnyLayer]]) -> None:
    with compilers(gpu_of(torch.device("cuda"))) as submit:
        futures.wait(
            [
                submit(operation, variant, layer, None)
                for operation in layers
                for layer in layers[operation]
                for variant in operation.variants_for(layer)
            ]
        )


def cells(
    layers: Mapping[Operation, Sequence[AnyLayer]], batches: Sequence[int], stock: Stock | None
) -> list[Callable[[], Cell]]:
    """No `batches` means each operation's own."""
    return [
        partial(_cell, operation, benchmark, layer, batch, stock)
        for operation in layers
        for benchmark in operation.benchmarks(stock)
        for layer in layers[operation]
        for batch in batches or benchmark.batches or operation.benchmark_batches
        if batch <= operation.most_rows
    ]


def python_time(operation: Operation, stock: Stock | None) -> dict[str, float]:
    times = timing.python_microseconds(operation.eager_calls(stock))
    return {run: round(time, 1) for run, time in times.items()}
