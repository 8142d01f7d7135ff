"""The `bench` command: ours beside the installed vLLM's kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

import gdn_decode
from gdn_decode.launch import gpu_of
from gdn_decode.schedule import has_figures, most_fused_rows

from ..errors import PatchError
from . import races, timing
from .inputs import Inputs, Layer, short_name
from .peers import Stock

FORMAT = 1

STATE_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# (key heads, value heads) of Qwen3.5 and Qwen3-Next, whole and as one tensor-parallel rank
_HEADS = ((16, 16), (16, 32), (16, 48), (16, 64), (2, 6), (2, 8), (4, 16))
_EVERY_SHAPE = [
    Layer(H, HV, state_dtype=dtype) for dtype in (torch.float32, torch.bfloat16) for H, HV in _HEADS
]
_MODELS = [
    Layer(16, 16, hidden=1024),  # Qwen3.5-0.8B
    Layer(16, 32, hidden=2560),  # Qwen3.5-4B
    Layer(16, 32, state_dtype=torch.bfloat16),  # Qwen3-Next
    Layer(2, 6, hidden=5120),  # ranks of the larger Qwen3.5 models
    Layer(2, 8, hidden=4096),
    Layer(4, 16, hidden=3072),
]
_EVERY_BATCH = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
_FEWER_BATCHES = (1, 2, 4, 8, 16, 32, 128, 256)

# `--kernel` -> the name of each of its tables -> its race
_RACES: dict[str, dict[str, Callable[..., timing.Race]]] = {
    "packed": {"packed": races.packed},
    "step": {"step": races.core},
    "replay": {"replay": races.replay, "replay, spread": partial(races.replay, spread=True)},
    "tokens": {"4 tokens": races.tokens, "1 token": partial(races.tokens, length=1)},
}


@dataclass(frozen=True)
class Cell:
    kernel: str
    H: int
    HV: int
    state: str
    batch: int
    us: dict[str, float]  # per layer; empty if the cell did not fit in the GPU's free memory


def _cell(
    name: str, race: Callable[..., timing.Race], layer: Layer, batch: int, stock: Stock | None
) -> Cell:
    try:
        times = timing.graph_microseconds(race(layer, batch, stock))
    except torch.OutOfMemoryError:
        times = {}
    if "memcpy" in times:
        times["copy"] = min(times["copy"], times.pop("memcpy"))
    if "overhead" in times:
        overhead = times.pop("overhead")
        times = {contestant: time - overhead for contestant, time in times.items()}
        known = has_figures(layer.K, layer.V, gpu_of(torch.device("cuda")))
        fuses = known and batch <= most_fused_rows(layer.HV, bool(stock and stock.norm))
        times = {"ours": times["fused" if fuses or not stock else "separate"], **times}
    rounded = {contestant: round(time, 3) for contestant, time in times.items()}
    return Cell(name, layer.H, layer.HV, short_name(layer.state_dtype), batch, rounded)


def parse_heads(text: str) -> tuple[int, int]:
    parts = [int(part) if part.strip().isdecimal() else 0 for part in text.split(",")]
    if len(parts) != 2 or 0 in parts or parts[1] % parts[0]:
        raise PatchError(
            f"--heads {text}: expected KEY,VALUE head counts, the second a multiple of the "
            "first, such as 16,32."
        )
    return parts[0], parts[1]


def _layers(kernel: str, heads: Sequence[str], states: Sequence[str]) -> list[Layer]:
    layers = _EVERY_SHAPE if kernel == "packed" else _MODELS
    if heads:
        dtypes = (torch.float32, torch.bfloat16)
        layers = [Layer(*parse_heads(text), state_dtype=d) for d in dtypes for text in heads]
    if states:
        layers = [replace(x, state_dtype=STATE_DTYPES[state]) for state in states for x in layers]
    return list({layer.shape: layer for layer in layers}.values())


def cells(
    stock: Stock | None,
    kernels: Sequence[str],
    heads: Sequence[str],
    states: Sequence[str],
    batches: Sequence[int],
) -> list[Callable[[], Cell]]:
    """Empty sequences stand for all kernels, and for Qwen's real shapes."""
    return [
        partial(_cell, name, race, layer, batch, stock)
        for kernel in kernels or _RACES
        for name, race in _RACES[kernel].items()
        for layer in _layers(kernel, heads, states)
        for batch in batches or (_EVERY_BATCH if kernel == "packed" else _FEWER_BATCHES)
    ]


def python_time(stock: Stock | None, kernels: Sequence[str]) -> dict[str, dict[str, float]]:
    inputs = Inputs(Layer(), "cuda")
    step = inputs.step(1) | ({} if not stock or stock.norm else {"z": None, "norm_weight": None})
    calls: dict[str, Any] = {
        "packed": (gdn_decode.fused_recurrent_gated_delta_rule_packed_decode, inputs.packed(1)),
        "step": (gdn_decode.decode_step, step),
        "replay": (gdn_decode.fused_recurrent_gated_delta_rule_replayssm, inputs.replay(1)),
        "tokens": (gdn_decode.fused_sigmoid_gating_delta_rule_update, inputs.tokens([4], 4)),
    }
    found = {}
    for kernel in kernels or calls:
        ours, arguments = calls[kernel]
        theirs = getattr(stock, kernel, None)
        if stock and kernel == "step":
            theirs = partial(races.separate_kernels, stock, stock.packed)
        runs = {n: partial(f, **arguments) for n, f in (("ours", ours), ("stock", theirs)) if f}
        found[kernel] = {n: round(us, 1) for n, us in timing.python_microseconds(runs).items()}
    return found
