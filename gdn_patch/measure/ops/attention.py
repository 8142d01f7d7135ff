"""Paged attention."""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from gdn_decode import attention
from gdn_decode.attention.schedules import (
    DRAFTS,
    FEW_QUERIES,
    LONG_PROMPT,
    LONG_PROMPTS,
    MORE_DRAFTS,
    ONE,
    PROMPTS,
    SPLIT_ROWS,
    VARIANTS,
    Schedule,
    wave,
)
from gdn_decode.launch import INTERPRETED
from gdn_decode.schedule import Gpu, Variant

from ..attention import peers
from ..attention.layer import Inputs, Layer
from ..attention.record import MOST_TUNED_KEYS, AttentionOperation, in_turn
from ..peers import Stock
from ..record import Benchmark, Layers, Target
from ..timing import ROOM, Arguments, Runs, Workload, layer_count, over

Sizes = tuple[list[int], list[int]]  # each request's queries and keys
Profile = Callable[[int], Sizes]  # of the number of requests

_CHECKED_QUERIES: dict[Variant, Sequence[int]] = {
    ONE: (1,),
    DRAFTS: (4, 1, 3),
    MORE_DRAFTS: (FEW_QUERIES, 5, 1),
    PROMPTS: (70, 2, 17),
    LONG_PROMPTS: (20 if INTERPRETED else 600, 2, 17),
}
# On a GPU, the first is divided among programs in a small batch and not in a large one.
_CHECKED_LENGTHS = (150, 17, 70) if INTERPRETED else (700, 17, 2500, 1153, 128, 1700)
_TUNED_QUERIES: dict[Variant, tuple[int, int]] = {ONE: (1, 1), DRAFTS: (2, 4), MORE_DRAFTS: (8, 16)}
_TUNED_PROMPTS: dict[Variant, list[tuple[int, int]]] = {  # queries and keys
    PROMPTS: [(FEW_QUERIES + 1, 8192), (128, 128)],
    LONG_PROMPTS: [(LONG_PROMPT, LONG_PROMPT), (1024, 8192)],
}


def _alike(queries: int, length: int, batch: int) -> Sizes:
    return [queries] * batch, [length] * batch


def _even(queries: int, length: int, batch: int) -> Sizes:
    return _alike(queries, min(length, MOST_TUNED_KEYS // batch), batch)


def _ragged(queries: int, longest: int, batch: int) -> Sizes:
    longest = min(longest, 2 * MOST_TUNED_KEYS // batch)
    return [queries] * batch, random.Random(0).choices(range(longest // 8, longest), k=batch)


def _among_decodes(queries: int, length: int, others: int, batch: int) -> Sizes:
    """One request that stands out, and comes last."""
    counts, lengths = _ragged(others, 2048, batch)
    return [*counts[1:], queries], [*lengths[1:], length]


def _workload(
    profile: Profile, most: int, layer: Layer, batch: int, stock: Stock | None, *, room: int = ROOM
) -> Workload:
    inputs, (queries, lengths) = Inputs(layer, "cuda"), profile(batch)
    count = layer_count(layer.bytes_for([max(n, layer.block // 2) for n in lengths]), room)
    layers = [inputs.batch(queries, lengths) for _ in range(min(count, most))]
    ours = over(layers, {"ours": attention.paged_attention})
    return Workload(ours | peers.runs(stock, layer, layers), len(layers))


def _benchmark(queries: int, length: int, *batches: int) -> Benchmark:
    return Benchmark(
        f"attention, {queries} on {length} keys",
        attention.schedules.variant_for(queries),
        partial(_workload, partial(_alike, queries, length), 128),
        batches=batches,
        bytes_moved=lambda layer, batch: layer.bytes_for([length] * batch),
    )


class Attention(AttentionOperation):
    name = "attention"
    launchers = (attention.launcher,)
    variants = VARIANTS
    layers = Layers(
        checked=(
            Layer(),
            Layer(24, 4, dtype=torch.float16, block=784),
            Layer(64, 8, 64, block=16, window=128, sinks=True),
            Layer(16, 2, fp8=True),
        ),
        small=(Layer(2, 1, 64, block=64),),
        real=(Layer(),),
        odd=Layer(7, 1, 80, torch.float16, block=48, window=100, sinks=True),
    )
    lone_wins_from = 64  # in a server, ours measured no faster at such wins
    calibrated_batches = (1, 2, 8, 64, 128, 256)

    def arguments(self, variant: Variant, layer: Layer, batch: int, device: str) -> Arguments:
        queries = in_turn(_CHECKED_QUERIES[variant], batch)
        x = Inputs(layer, device).batch(queries, in_turn(_CHECKED_LENGTHS, batch))
        least = LONG_PROMPT if variant is LONG_PROMPTS else 1
        return x | {"max_query_len": max(x["max_query_len"], least)}

    def benchmarks(self, stock: Stock | None) -> list[Benchmark]:
        cells = (1024, 1, 8, 256), (2048, 64), (8192, 1, 8), (32768, 1)
        few = [_benchmark(queries, *cell) for queries in (1, 4) for cell in cells]
        return [*few, _benchmark(FEW_QUERIES, 8192, 1, 8), _benchmark(1024, 8192, 1)]

    def eager_calls(self, stock: Stock | None) -> Runs:
        return _workload(partial(_alike, 1, 64), 1, Layer(), 1, stock).runs

    def targets(self, variant: Variant, stock: Stock | None) -> list[Target]:
        """A graph hides the lengths, so a win must hold for short, long, even and uneven ones."""
        if variant in _TUNED_PROMPTS:
            profiles = [partial(_among_decodes, *sizes, 1) for sizes in _TUNED_PROMPTS[variant]]
        else:
            fewest, most = _TUNED_QUERIES[variant]
            profiles = [
                partial(_ragged, most, 256),
                partial(_ragged, fewest, 2048),
                partial(_ragged, most, 16384),
                partial(_among_decodes, most, 32768, most),
                partial(_even, most, 1024),
                partial(_even, fewest, 8192),
            ]
        return [Target(partial(_workload, p, 16), peers=("flash", "triton")) for p in profiles]

    def tuned_batches(self, variant: Variant, layer: Layer, room: int) -> list[int]:
        every = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512)
        most = 4 * room // layer.bytes_for([max(layer.block, 1024)])
        batches = (1, 4, 16, 64, 256) if variant in _TUNED_PROMPTS else every
        return [batch for batch in batches if batch <= max(most, 2)]

    def candidates(self, variant: Variant, layer: Layer, gpu: Gpu) -> Iterator[Schedule]:
        if variant in _TUNED_PROMPTS:
            for sizes in ((128, 64, 8, 2), (64, 64, 4, 2), (128, 32, 8, 2), (64, 32, 4, 2)):
                yield Schedule(*sizes, dependent_launch=True)
            return
        is_wide = layer.D * layer.shape.cache_dtype.itemsize > 256  # two such tiles crowd an SM
        for keys, stages in ((32, 5), (32, 3), (32, 1) if is_wide else (64, 5)):
            for waves in (1, 2, 4):
                yield Schedule(SPLIT_ROWS, keys, 4, stages, waves * wave(gpu), True)

    def shortlist(self, variant: Variant, layer: Layer, gpu: Gpu) -> list[Schedule]:
        if variant not in _TUNED_PROMPTS:
            sizes = [(5, 2), (5, 4), (3, 2)]
            return [Schedule(SPLIT_ROWS, 32, 4, n, waves * wave(gpu), True) for n, waves in sizes]
        first = (128, 64, 8, 2) if gpu.shared_bytes > 200 << 10 else (64, 16, 8, 2)
        return [Schedule(*sizes, dependent_launch=True) for sizes in (first, (64, 32, 4, 2))]


RECORD = Attention()
