"""The layers, batch sizes and candidates that these records have in common."""

import importlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import torch

from gdn_decode.delta_rule.schedule import Schedule, tiling
from gdn_decode.schedule import Gpu, Variant, power_of_2

from ..model import Choice
from ..peers import Stock
from ..record import Layers, Operation
from .layer import Layer, chosen_layers, with_states

MOST_VALUES = 64  # of a tile, in one thread: more would not stay in registers


class DeltaRuleOperation(Operation[Layer]):
    layers = Layers(
        checked=(
            Layer(16, 32),
            Layer(16, 32, state_dtype=torch.bfloat16),
            Layer(2, 6),
            Layer(2, 4, K=96, V=192, state_dtype=torch.float16, dtype=torch.float16),
        ),
        small=(Layer(1, 2), Layer(1, 1, state_dtype=torch.bfloat16)),
        real=(Layer(16, 32), Layer(2, 6, state_dtype=torch.bfloat16)),
        odd=Layer(1, 2, K=96, V=192, state_dtype=torch.float16),
    )
    default_benchmark_layers: Sequence[Layer] = (
        Layer(16, 16, hidden=1024),  # Qwen3.5-0.8B
        Layer(16, 32, hidden=2560),  # Qwen3.5-4B
        Layer(16, 32, state_dtype=torch.bfloat16),  # Qwen3-Next
        Layer(2, 6, hidden=5120),  # ranks of the larger Qwen3.5 models
        Layer(2, 8, hidden=4096),
        Layer(4, 16, hidden=3072),
    )

    def bytes_moved(self, variant: Variant, layer: Layer, batch: int) -> int:
        return 2 * batch * layer.state_bytes

    def chosen_layers(self, choice: Choice) -> list[Layer]:
        return chosen_layers(choice)

    def as_served(self, layer: Layer, stock: Stock, room: int) -> Layer:
        home = importlib.import_module(stock.modules["layer"])
        return replace(layer, channels_first=getattr(home, "is_conv_state_dim_first", bool)())

    def benchmark_layers(self, choice: Choice) -> list[Layer]:
        states = choice.states or (("fp32", "bf16") if choice.heads else ())
        return with_states(chosen_layers(choice) or self.default_benchmark_layers, states)

    def tuned_batches(self, variant: Variant, layer: Layer, room: int) -> list[int]:
        return fine_batches(layer, most_rows(layer.state_bytes, room))


def most_rows(row_bytes: int, room: int) -> int:
    """Past that, memory has long been the only limit."""
    return max(2 * room // row_bytes, 1)


def coarse_batches(most: int) -> list[int]:
    return [2**n for n in range(10) if 2**n <= most]


def fine_batches(layer: Layer, most: int) -> list[int]:
    """While a launch only just fills the GPU, the best schedule changes quickly."""
    between = [3 * batch for batch in coarse_batches(most // 3) if 64 < 3 * batch * layer.HV <= 512]
    return sorted(coarse_batches(most) + between)


def banded(
    layer: Layer, gpu: Gpu, warps: Sequence[int], tiles: Sequence[tuple[int, int]]
) -> Iterator[Schedule]:
    """Those of these warps and (rows, tiles) that fit. For the kernels that use `tiling`."""
    for count, lanes, (rows, times) in product(warps, (16, 8), tiles):
        schedule = Schedule(rows, times, count, dependent_launch=True, lanes=lanes)
        band = tiling(layer.shape, gpu, schedule).band
        if band <= rows and rows * layer.K <= MOST_VALUES * count * gpu.warp_size:
            yield schedule


def few_bands(layer: Layer, gpu: Gpu, *rows: int) -> list[Schedule]:
    """Tiles of these rows. The GB10 also gets its published best: one program for each head."""
    tiles = [(count, 1) for count in rows]
    tiles += [(32, max(power_of_2(layer.V) // 32, 1))] * (gpu.arch == 121)
    return [schedule for schedule in banded(layer, gpu, (4,), tiles) if schedule.lanes == 16]
