"""How GPU time and Python time are measured."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

REPLAYS = 15
FLUSH_BYTES = 256 << 20  # several times any L2 cache


class Race(NamedTuple):
    contestants: Mapping[str, Callable[[], object]]  # each runs all the layers once
    layers: int
    before_round: Callable[[], None] = lambda: None
    cycle: int = 1  # rounds after which the work repeats itself


def graph_microseconds(
    race: Race, replays: int = REPLAYS, least_cycles: int = 3
) -> dict[str, float]:
    """Each one's time per layer in a CUDA graph: the median, over cycles, of a cycle's mean.

    Replays take turns, each on a flushed L2 cache. The time of a contestant "overhead" is taken
    off the others'.
    """
    graphs, pool = {}, torch.cuda.graph_pool_handle()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for name, run in race.contestants.items():
            run()  # compiles
            graphs[name] = graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool)  # torch.cuda.graph() would empty the allocator's cache
            try:
                run()
            finally:
                graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)

    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    spans: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {n: [] for n in graphs}
    cycles = 1 + max(replays // race.cycle, least_cycles)  # the first warms up
    for _ in range(cycles * race.cycle):
        race.before_round()
        for name, graph in graphs.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            flush.zero_()
            start.record()
            graph.replay()
            end.record()
            spans[name].append((start, end))
    torch.cuda.synchronize()
    times = {}
    for name, pairs in spans.items():
        milliseconds = torch.tensor([start.elapsed_time(end) for start, end in pairs])
        means = milliseconds.view(cycles, race.cycle)[1:].mean(dim=1)
        times[name] = 1e3 * means.median().item() / race.layers
    overhead = times.pop("overhead", 0)
    return {name: max(time - overhead, 1e-3) for name, time in times.items()}


def python_microseconds(contestants: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Each one's median time on the CPU per eager call, while the GPU keeps up."""
    calls = 100
    samples: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(REPLAYS):
        for name, run in contestants.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                run()
            samples[name].append((time.perf_counter() - start) / calls * 1e6)
    return {name: statistics.median(times) for name, times in samples.items()}
