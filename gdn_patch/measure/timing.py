"""How GPU time and Python time are measured."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import torch

REPLAYS = 15
FLUSH_BYTES = 256 << 20  # several times any L2 cache
ROOM = 384 << 20  # bytes that a run goes through, over all its layers

Arguments = dict[str, Any]
Runs = Mapping[str, Callable[[], object]]


class Workload(NamedTuple):
    runs: Runs  # ours and its peers; each goes through all the layers once
    layers: int
    before_round: Callable[[], None] = lambda: None
    cycle: int = 1  # rounds after which the work repeats itself


class Time(NamedTuple):
    """Microseconds a layer. Other work on the GPU can only add to them."""

    usual: float  # the median, over cycles, of a cycle's mean
    least: float  # from each round's fastest replay
    noise: float  # the share of a usual replay that the fastest did not need


def layer_count(layer_bytes: int, room: int) -> int:
    """Enough that the graph's own launch hardly counts."""
    return min(max(room // layer_bytes, 2), 128)


def over(layers: list[Arguments], functions: Mapping[str, Any]) -> dict[str, Callable[[], object]]:
    """A run for each function that is not None."""

    def run(function: Callable[..., object]) -> None:
        for arguments in layers:
            function(**arguments)

    return {name: partial(run, function) for name, function in functions.items() if function}


def calls(arguments: Arguments, functions: Mapping[str, Any]) -> dict[str, Callable[[], object]]:
    """The same for one layer, with no Python of ours around the call."""
    return {name: partial(f, **arguments) for name, f in functions.items() if f}


@cache
def _stream(device: int) -> torch.cuda.Stream:
    """Streams come from a small pool. Taking one each time would meet a peer's side stream."""
    return torch.cuda.Stream(device)


def _captured(workload: Workload) -> Runs:
    graphs, pool = {}, torch.cuda.graph_pool_handle()
    stream = _stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for name, run in workload.runs.items():
            run()  # compiles
            graphs[name] = graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool)  # torch.cuda.graph() would empty the allocator's cache
            try:
                run()
            finally:
                graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    return {name: graph.replay for name, graph in graphs.items()}


def gpu_times(
    workload: Workload, replays: int = REPLAYS, least_cycles: int = 3, is_eager: bool = False
) -> dict[str, Time]:
    """Of each run, in a CUDA graph unless `is_eager`.

    Runs take turns, each on a flushed L2 cache. The time of a run "overhead" is taken
    off the others'.
    """
    runs = workload.runs if is_eager else _captured(workload)
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    spans: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {n: [] for n in runs}
    cycles = 1 + max(replays // workload.cycle, least_cycles)  # the first warms up
    for _ in range(cycles * workload.cycle):
        workload.before_round()
        for name, run in runs.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            flush.zero_()
            start.record()
            run()
            end.record()
            spans[name].append((start, end))
    torch.cuda.synchronize()
    times = {}
    for name, pairs in spans.items():
        milliseconds = torch.tensor([start.elapsed_time(end) for start, end in pairs])
        rounds = 1e3 * milliseconds.view(cycles, workload.cycle)[1:] / workload.layers
        times[name] = rounds.mean(dim=1).median().item(), rounds.amin(dim=0).mean().item()
    overhead = times.pop("overhead", (0, 0))[0]
    return {
        name: Time(max(usual - overhead, 1e-3), max(least - overhead, 1e-3), 1 - least / usual)
        for name, (usual, least) in times.items()
    }


def graph_microseconds(workload: Workload) -> dict[str, float]:
    return {name: found.usual for name, found in gpu_times(workload).items()}


def python_microseconds(runs: Runs) -> dict[str, float]:
    """Each one's median time on the CPU per eager call, while the GPU keeps up."""
    count = 100
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(REPLAYS):
        for name, run in runs.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(count):
                run()
            samples[name].append((time.perf_counter() - start) / count * 1e6)
    return {name: statistics.median(times) for name, times in samples.items()}
