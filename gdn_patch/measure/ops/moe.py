"""The mixture of experts."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from gdn_decode import moe
from gdn_decode.launch import gpu_of
from gdn_decode.moe.schedules import EXPERTS, Schedule, down_rows_in
from gdn_decode.schedule import Gpu, Variant

from ..accuracy import FEW_ROWS, Outcome, worst_head_error
from ..model import Choice
from ..moe.layer import Inputs, Layer, chosen_layers
from ..moe.stack import stack_of
from ..peers import Stock
from ..record import Benchmark, Layers, Operation, Results, Rows, Target
from ..timing import ROOM, Arguments, Runs, Workload, calls

# Two such tokens share about half of their experts, which the host's kernels then read once.
_CORRELATED = 0.8


def _workload(
    correlation: float, layer: Layer, batch: int, stock: Stock | None, *, room: int = ROOM
) -> Workload:
    return stack_of(layer, stock, room).workload(batch, correlation)


def _arguments(layer: Layer, batch: int, device: str) -> Arguments:
    inputs = Inputs(layer, device)
    return inputs.weights() | inputs.tokens(batch)


def _outputs(x: Arguments) -> Tensor:
    return torch.stack([x[name] for name in ("out", "shared_out") if x[name] is not None], 1)


@functools.lru_cache(1)  # `tune` asks for each schedule
def _exact(layer: Layer, batch: int, device: str) -> Tensor:
    x = _arguments(layer, batch, device)
    x |= {name: x[name].double() for name in ("out", "shared_out") if x[name] is not None}
    moe.reference.moe_decode(**x)
    return _outputs(x)


def _down_rows(layer: Layer, gpu: Gpu, warps: int, loads: int) -> int:
    return min(max(down_rows_in(warps * gpu.warp_size * loads, layer.shape), 1), 128)


class Moe(Operation[Layer]):
    name = "moe"
    function = staticmethod(moe.moe_decode)
    reference = staticmethod(moe.reference.moe_decode)
    launchers = (moe.launcher,)
    variants = (EXPERTS,)
    layers = Layers(
        checked=(
            Layer(32, fp8=True),
            Layer(32, gate_up="blocks_of_32"),
            Layer(24, 10, 3072, 128, 128, torch.float16, gate_up="swapped"),
            Layer(8, 4, 2880, 2880, 0, gate_up="alternating", like_gpt_oss=True),
        ),
        small=(Layer(8, 2, 128, 32, 32),),
        real=(Layer(fp8=True), Layer()),
        odd=Layer(7, 3, 528, 80, 144, torch.float16, gate_up="alternating", like_gpt_oss=True),
    )
    rows = Rows(("x", "out", "shared_out"))
    benchmark_batches = (1, 2, 4, 8, 16, 32)
    allocations = 1
    wins_only_where_timed = True
    calibrated_batches = (1, 2, 4, 8, 16)

    def arguments(self, variant: Variant, layer: Layer, batch: int, device: str) -> Arguments:
        return _arguments(layer, batch, device)

    def applies(self, variant: Variant, layer: Layer) -> bool:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        return not layer.fp8 or gpu_of(device).reads_fp8

    def results(self, x: Arguments, returned: Tensor) -> Results:
        return Results(returned)

    def check(self, variant: Variant, layer: Layer, batch: int, rows: int, device: str) -> Outcome:
        exact = _exact(layer, batch, device)[:rows]
        self.function(**(x := self.rows.first(rows, _arguments(layer, batch, device))))
        return Outcome([worst_head_error(_outputs(x), exact, 1, 4e-6)], [_outputs(x)[:FEW_ROWS]])

    def bytes_moved(self, variant: Variant, layer: Layer, batch: int) -> int:
        return layer.bytes_for(batch)

    def chosen_layers(self, choice: Choice) -> list[Layer]:
        return chosen_layers(choice)

    def benchmark_layers(self, choice: Choice) -> Sequence[Layer]:
        """Each also without its shared expert."""
        whole = chosen_layers(choice) if choice.model or choice.heads else self.layers.real
        both = (each for layer in whole for each in (layer, replace(layer, shared=0)))
        return [layer for layer in dict.fromkeys(both) if self.applies(EXPERTS, layer)]

    def as_served(self, layer: Layer, stock: Stock, room: int) -> Layer:
        layer = replace(layer, backend=stock.chosen or "auto")
        return replace(layer, gate_up=stack_of(layer, stock, room).weights[0]["experts"].gate_up)

    def benchmarks(self, stock: Stock | None) -> list[Benchmark]:
        return [Benchmark("experts", EXPERTS, partial(_workload, 0))]

    def rivals(self, layer: Layer, stock: Stock | None) -> dict[str, str]:
        rival = stock and stack_of(layer, stock, ROOM).rival
        return {"stock": rival} if rival else {}

    def eager_calls(self, stock: Stock | None) -> Runs:
        return calls(_arguments(Layer(32), 1, "cuda"), {"ours": self.function})

    def targets(self, variant: Variant, stock: Stock | None) -> list[Target]:
        return [Target(partial(_workload, correlation)) for correlation in (0, _CORRELATED)]

    def tuned_batches(self, variant: Variant, layer: Layer, room: int) -> list[int]:
        return [1, 2, 4, 8, 12, 16, 24, 32]

    def candidates(self, variant: Variant, layer: Layer, gpu: Gpu) -> Iterator[Schedule]:
        """Small programs won on an H100, with one or two loads for each thread and expert."""
        for units, chunk, registers in ((2, 512, 128), (1, 512, 80), (2, 1024, 96)):
            for warps, loads in ((2, 2), (4, 1), (1, 2), (2, 1)):
                rows = _down_rows(layer, gpu, warps, loads)
                # One token wants all its loads early. More want more programs on the GPU at once.
                for early, budget in ((layer.top, None), (4, 64 * loads), (0, 64 * loads)):
                    yield Schedule(units, chunk, 1, rows, warps, early, True, registers, budget)

    def shortlist(self, variant: Variant, layer: Layer, gpu: Gpu) -> list[Schedule]:
        return [
            Schedule(2, 512, 1, _down_rows(layer, gpu, warps, 2), warps, early, True, 128, budget)
            for warps in (2, 1)
            for early, budget in ((layer.top, None), (0, 128))
        ]


RECORD = Moe()
