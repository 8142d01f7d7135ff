"""The `bench` command: ours beside the installed vLLM's kernels and a copy of the same bytes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import gdn_decode

from ..errors import PatchError
from . import timing
from .inputs import Inputs, Layer, short_name
from .peers import Stock

FORMAT = 1

# (key heads, value heads) of Qwen3.5 and Qwen3-Next, whole and as one tensor-parallel rank
HEADS = ((16, 16), (16, 32), (16, 48), (16, 64), (2, 6), (2, 8), (4, 16))
BATCHES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
STATE_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Cell:
    kernel: str
    H: int
    HV: int
    state: str
    batch: int
    us: dict[str, float]  # per layer; empty if the cell did not fit in the GPU's free memory


def _packed_contestants(stock: Stock | None) -> dict[str, Callable[..., object]]:
    ours = gdn_decode.fused_recurrent_gated_delta_rule_packed_decode
    peer = {"stock": stock.packed} if stock else {}
    return {"ours": ours, "prefetch": partial(ours, prefetch_state=True), **peer}


def _packed(layer: Layer, batch: int, stock: Stock | None) -> dict[str, float]:
    size = batch * layer.state_bytes
    count = min(max((384 << 20) // size, 2), 128)
    inputs = Inputs(layer, "cuda")
    token = inputs.token(batch)
    layers = [token | inputs.weights_and_state(batch) for _ in range(count)]
    buffers = inputs.normal(count, 2, size // 4, dtype=torch.float32)

    def over_layers(function: Callable[..., object]) -> Callable[[], object]:
        return lambda: [function(**arguments) for arguments in layers]

    contestants = {name: over_layers(f) for name, f in _packed_contestants(stock).items()}
    # A large memcpy can be slower than an elementwise kernel: the faster is the yardstick.
    contestants["memcpy"] = lambda: [target.copy_(source) for source, target in buffers]
    contestants["copy"] = lambda: [torch.neg(source, out=target) for source, target in buffers]
    times = timing.graph_microseconds(contestants)
    times["copy"] = min(times["copy"], times.pop("memcpy"))
    return {name: time / count for name, time in times.items()}


def _cell(kernel: str, layer: Layer, batch: int, stock: Stock | None) -> Cell:
    try:
        times = _packed(layer, batch, stock)
    except torch.OutOfMemoryError:
        times = {}
    rounded = {name: round(time, 3) for name, time in times.items()}
    return Cell(kernel, layer.H, layer.HV, short_name(layer.state_dtype), batch, rounded)


def parse_heads(text: str) -> tuple[int, int]:
    parts = [int(part) if part.strip().isdecimal() else 0 for part in text.split(",")]
    if len(parts) != 2 or 0 in parts or parts[1] % parts[0]:
        raise PatchError(
            f"--heads {text}: expected KEY,VALUE head counts, the second a multiple of the "
            "first, such as 16,32."
        )
    return parts[0], parts[1]


def cells(
    stock: Stock | None, heads: Sequence[str], states: Sequence[str], batches: Sequence[int]
) -> list[Callable[[], Cell]]:
    """Empty sequences stand for Qwen's real shapes."""
    return [
        partial(_cell, "packed", Layer(H, HV, state_dtype=STATE_DTYPES[state]), batch, stock)
        for state in states or ("fp32", "bf16")
        for H, HV in [parse_heads(text) for text in heads] or HEADS
        for batch in batches or BATCHES
    ]


def python_time(stock: Stock | None) -> dict[str, dict[str, float]]:
    arguments: dict[str, Any] = Inputs(Layer(), "cuda").packed(1)
    contestants = _packed_contestants(stock)
    del contestants["prefetch"]
    times = timing.python_microseconds({n: partial(f, **arguments) for n, f in contestants.items()})
    return {"packed": {name: round(time, 1) for name, time in times.items()}}
