"""Paged attention with shared prefixes."""

from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from gdn_decode import attention
from gdn_decode.attention.prefixes.schedules import MOST_ROWS, VARIANTS, one_wave, variant_for
from gdn_decode.attention.schedules import FEW_QUERIES, Schedule
from gdn_decode.launch import INTERPRETED
from gdn_decode.schedule import Gpu, Variant

from ..attention import peers
from ..attention.layer import Inputs, Layer
from ..attention.record import MOST_TUNED_KEYS, AttentionOperation, in_turn
from ..peers import Stock
from ..record import Benchmark, Layers, Target
from ..timing import ROOM, Arguments, Workload, layer_count, over

_CHECKED_OWN_KEYS = (70, 17, 150) if INTERPRETED else (700, 17, 1153, 128)
_CHECKED_PREFIX = 128 if INTERPRETED else 2000
_LAYERS = 8  # of Qwen3.5-4B, which find their groups once


def _step(layers: list[Arguments], workspace: Tensor) -> None:
    for number, x in enumerate(layers):
        attention.paged_attention(
            **x, share_prefixes=True, same_batch=number > 0, workspace=workspace
        )


def _workload(
    queries: int,
    shared: int,
    own: int,
    layer: Layer,
    batch: int,
    stock: Stock | None,
    *,
    room: int = ROOM,
) -> Workload:
    """The run "apart" is our kernel that shares nothing."""
    own = min(own, MOST_TUNED_KEYS // batch)
    first = Inputs(layer, "cuda").batch([queries] * batch, [shared + own] * batch, shared)
    count = min(layer_count(layer.bytes_for([shared + batch * own]), 4 * room), _LAYERS)
    pool = torch.cat([first["k_cache"], first["v_cache"]], 3)
    pools = [pool, *(pool.clone() for _ in range(count - 1))]
    caches = ({"k_cache": x[..., : layer.D], "v_cache": x[..., layer.D :]} for x in cycle(pools))
    layers = [first | each for each in islice(caches, _LAYERS)]
    workspace = attention.new_workspace(
        first["q"], first["k_cache"], max_query_len=queries, share_prefixes=True
    )
    runs = {"ours": partial(_step, layers, workspace)}
    apart = over(layers, {"apart": attention.paged_attention})
    return Workload({**runs, **apart, **peers.runs(stock, layer, layers)}, _LAYERS)


def _with_the_price_of_looking(microseconds: float) -> float:
    """Attention at these lengths is a fifth of a step, so this is about 2% of one."""
    return 1.08 * microseconds + 3


def _benchmark(queries: int, shared: int, own: int, *batches: int) -> Benchmark:
    return Benchmark(
        f"attention, {queries} on {shared} shared keys and {own} of its own",
        variant_for(queries),
        partial(_workload, queries, shared, own),
        batches=batches,
        bytes_moved=lambda layer, batch: layer.bytes_for([shared + batch * own]),
    )


class Prefixes(AttentionOperation):
    name = "prefixes"
    launchers = (attention.prefixes.launcher,)
    variants = VARIANTS
    layers = Layers(
        checked=(Layer(), Layer(24, 4, dtype=torch.float16, block=784), Layer(16, 2, fp8=True)),
        small=(Layer(2, 1, 64, block=64),),
        real=(Layer(),),
        odd=Layer(7, 1, 80, torch.float16, block=48, sinks=True),
    )
    most_rows = attention.prefixes.MOST_REQUESTS
    invariant_from = None
    calibrated_batches = (2, 8, 32, 128)
    shortlisted = 2
    own_peers = MappingProxyType({"apart": "attention"})

    def arguments(self, variant: Any, layer: Layer, batch: int, device: str) -> Arguments:
        shared = _CHECKED_PREFIX + layer.block - 1
        queries = in_turn((min(variant.most_queries, 4), 1, variant.most_queries), batch)
        own = in_turn(_CHECKED_OWN_KEYS, batch)
        x = Inputs(layer, device).batch(queries, [shared + keys for keys in own], shared)
        return x | {"max_query_len": variant.most_queries, "share_prefixes": True}

    def applies(self, variant: Variant, layer: Layer) -> bool:
        return super().applies(variant, layer) and not layer.window

    def benchmarks(self, stock: Stock | None) -> list[Benchmark]:
        cells = (16384, 2048, 2, 8, 32), (8192, 8192, 8), (0, 8192, 8), (0, 1024, 256)
        return [_benchmark(queries, *cell) for queries in (1, 4, FEW_QUERIES) for cell in cells]

    def targets(self, variant: Any, stock: Stock | None) -> list[Target]:
        """A graph hides whether anything is shared, so ours must gain if so, and cost little."""
        queries, peers = variant.most_queries, ("flash", "triton", "apart")
        shared = partial(_workload, queries, 16384, 2048)
        unshared = (partial(_workload, queries, 0, own) for own in (512, 4096))
        return [
            Target(shared, peers=peers),
            *(Target(each, peers=peers, allowed=_with_the_price_of_looking) for each in unshared),
        ]

    def tuned_batches(self, variant: Variant, layer: Layer, room: int) -> list[int]:
        most = 4 * room // layer.bytes_for([1024])
        return [batch for batch in (2, 4, 8, 16, 32, 64, 128, 256) if batch <= max(most, 2)]

    def candidates(self, variant: Variant, layer: Layer, gpu: Gpu) -> Iterator[Schedule]:
        large = (64, 32, 4, 5), (MOST_ROWS, 32, 8, 5), (64, 32, 4, 7), (MOST_ROWS, 64, 8, 4)
        small = (32, 32, 4, 3), (32, 16, 4, 5), (16, 32, 4, 5)
        for sizes in large if gpu.shared_bytes > 200 << 10 else small:
            yield Schedule(*sizes, one_wave(gpu, sizes[0]), dependent_launch=True)


RECORD = Prefixes()
