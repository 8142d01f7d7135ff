"""The `bench` command: ours beside the installed host's kernels."""

from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass
from functools import partial

import torch

import gdn_decode
from gdn_decode.launch import gpu_of
from gdn_decode.schedule import most_fused_rows, ours_runs
from gdn_decode.tuning import climb

from . import races, timing
from .compile_ahead import compilers
from .inputs import Inputs, Layer, short_name
from .model import with_states
from .operations import OPERATIONS, applies
from .peers import Stock, fla_recurrent

FORMAT = 1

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
    "packed": {"packed": races.packed_and_copies},
    "step": {"step": races.core},
    "replay": {"replay": races.replay, "replay, spread": partial(races.replay, spread=True)},
    "tokens": {"4 tokens": races.tokens, "1 token": partial(races.tokens, length=1)},
    "recurrent": {"recurrent": races.recurrent},
}
# Where a table's kernel has another name in a tuning table
_TUNED_AS = {"replay, spread": "replay", "4 tokens": "tokens", "1 token": "tokens, single"}


@dataclass(frozen=True)
class Cell:
    kernel: str
    H: int
    HV: int
    state: str
    batch: int
    us: dict[str, float]  # per layer; empty if the cell did not fit in the GPU's free memory
    host_keeps: bool  # a patched server runs stock here


def _cell(
    name: str, race: Callable[..., timing.Race], layer: Layer, batch: int, stock: Stock | None
) -> Cell:
    try:
        times = timing.graph_microseconds(race(layer, batch, stock))
    except torch.OutOfMemoryError:
        times = {}
    if "memcpy" in times:
        times["copy"] = min(times["copy"], times.pop("memcpy"))
    host_keeps = False
    if stock and "stock" in times:
        gpu = gpu_of(torch.device("cuda"))
        runs = partial(ours_runs, shape=layer.shape, gpu=gpu, host=stock.host.package)
        if name != "step":
            host_keeps = not climb(runs(_TUNED_AS.get(name, name)), batch * layer.HV)
        elif batch > most_fused_rows(runs("step, norm" if stock.norm else "step"), layer.HV):
            host_keeps = not climb(runs("packed, prefetch"), batch * layer.HV)
            times = {"ours": times["separate"], **times}
    if "fused" in times:
        times = {"ours": times["fused"], **times}
    rounded = {contestant: round(time, 3) for contestant, time in times.items()}
    return Cell(name, layer.H, layer.HV, short_name(layer.state_dtype), batch, rounded, host_keeps)


def _layers(kernel: str, chosen: Sequence[Layer], states: Sequence[str]) -> list[Layer]:
    layers = chosen or (_EVERY_SHAPE if kernel == "packed" else _MODELS)
    return with_states(layers, ["fp32"] if kernel == "recurrent" else states)


def compile_ahead(kernels: Sequence[str], layers: Sequence[Layer], states: Sequence[str]) -> None:
    with compilers(gpu_of(torch.device("cuda"))) as submit:
        futures.wait(
            [
                submit(variant, layer, None)
                for kernel in kernels or _RACES
                for layer in _layers(kernel, layers, states)
                for variant in OPERATIONS
                if variant.startswith(kernel) and applies(variant, layer)
            ]
        )


def cells(
    stock: Stock | None,
    kernels: Sequence[str],
    layers: Sequence[Layer],
    states: Sequence[str],
    batches: Sequence[int],
) -> list[Callable[[], Cell]]:
    """Empty sequences stand for all kernels, and for Qwen's real shapes."""
    return [
        partial(_cell, name, race, layer, batch, stock)
        for kernel in kernels or _RACES
        for name, race in _RACES[kernel].items()
        for layer in _layers(kernel, layers, states)
        for batch in batches or (_EVERY_BATCH if kernel == "packed" else _FEWER_BATCHES)
    ]


def python_time(stock: Stock | None, kernels: Sequence[str]) -> dict[str, dict[str, float]]:
    found = {}
    for kernel in kernels or _RACES:
        with_norm = kernel == "step" and (not stock or stock.norm)
        ours = OPERATIONS["step, norm" if with_norm else kernel]
        x = ours.arguments(Inputs(Layer(), "cuda"), 1)
        runs: dict[str, Callable[[], object]] = {
            "ours": partial(getattr(gdn_decode, ours.name), **x)
        }
        if kernel == "recurrent" and (fla := fla_recurrent()):
            runs["fla"] = partial(fla, **races.for_fla(x))
        elif kernel == "step" and stock and stock.conv:
            runs["stock"] = partial(races.separate_kernels, stock, stock.packed, **x)
        elif theirs := getattr(stock, kernel, None):
            runs["stock"] = partial(theirs, **x)
        found[kernel] = {n: round(us, 1) for n, us in timing.python_microseconds(runs).items()}
    return found
