"""The projections of a layer."""

import functools
from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor

from gdn_decode import linear
from gdn_decode.launch import gpu_of
from gdn_decode.linear.schedules import MOST_TOKENS, PROJECTIONS, TOKENS, Schedule
from gdn_decode.schedule import Gpu, Variant

from ..accuracy import FEW_ROWS, Outcome, worst_head_error, worst_of
from ..linear.layer import Inputs, Layer, chosen_layers
from ..linear.stack import stack_of
from ..model import Choice
from ..peers import Stock
from ..record import Benchmark, Layers, Operation, Results, Rows
from ..timing import ROOM, Arguments, Workload

_OUTPUTS = ("out", "side_out")
_BY_TOKEN = ("x", "x_addend", "residual", "residual_addend", *_OUTPUTS)


def _workload(layer: Layer, batch: int, stock: Stock | None, *, room: int = ROOM) -> Workload:
    return stack_of(layer, stock, room).workload(batch)


def _calls(layer: Layer, batch: int, device: str) -> Iterator[Arguments]:
    inputs = Inputs(layer, device)
    for number, sides in enumerate(layer.matrices):
        yield inputs.matrix(*sides) | inputs.beside_the_weights(number, batch)


def _outputs(x: Arguments) -> list[Tensor]:
    return [x[name] for name in _OUTPUTS if x[name] is not None]


@functools.lru_cache(1)  # `tune` asks for each schedule
def _exact(layer: Layer, batch: int, device: str) -> list[Tensor]:
    found = []
    for x in _calls(layer, batch, device):
        x |= {name: x[name].double() for name in _OUTPUTS if x[name] is not None}
        linear.reference.fused_linear(**x)
        found += _outputs(x)
    return found


class Linear(Operation[Layer]):
    name = "linear"
    function = staticmethod(linear.fused_linear)
    reference = staticmethod(linear.reference.fused_linear)
    launchers = (linear.launcher,)
    variants = (PROJECTIONS,)
    layers = Layers(
        checked=(
            Layer(1024, 2048, 512, 1280),
            Layer(1024, 2048, 512, 1280, dtype=torch.float16, fp8=True),
        ),
        small=(Layer(128, 40, 16, 24, gates=4),),
        real=(Layer(1024, inner=0, fp8=True), Layer(1024, 8192, 2048, 3584, gates=32)),
        odd=Layer(528, 150, 72, 37, dtype=torch.float16, gates=6),
    )
    rows = Rows(_BY_TOKEN)
    benchmark_batches = calibrated_batches = TOKENS
    most_rows = MOST_TOKENS
    invariant_from = 9  # fewer tokens have other kernels
    wins_only_where_timed = True

    def arguments(self, variant: Variant, layer: Layer, batch: int, device: str) -> Arguments:
        return next(_calls(layer, batch, device))

    def call_count(self, layer: Layer) -> int:
        return len(layer.matrices)

    def call_to_compile(self, variant: Variant, layer: Layer, number: int) -> Arguments:
        return next(islice(_calls(layer, 2, "cpu"), number, None))

    def applies(self, variant: Variant, layer: Layer) -> bool:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        return not layer.fp8 or gpu_of(device).reads_fp8

    def product_error(self, layer: Layer) -> float:
        return torch.finfo(layer.dtype).eps

    def results(self, x: Arguments, returned: Tensor) -> Results:
        return Results(returned)

    def check(self, variant: Variant, layer: Layer, batch: int, rows: int, device: str) -> Outcome:
        """Also with fewer tokens, as each count of TOKENS has a kernel of its own."""
        found: list[list[Tensor]] = []
        for x in _calls(layer, batch, device):
            by_count = []
            for count in sorted({rows, *(tokens for tokens in TOKENS if tokens < rows)}):
                self.function(**(first := self.rows.first(count, x)))
                by_count.append([out.clone() for out in _outputs(first)])
                for out in _outputs(first):
                    out.fill_(torch.nan)
            found += map(list, zip(*by_count, strict=True))
        errors = [
            worst_head_error(out, exact[: len(out)], 1, self.product_error(layer))
            for outs, exact in zip(found, _exact(layer, batch, device), strict=True)
            for out in outs
        ]
        return Outcome([worst_of(errors)], [found[0][-1][:FEW_ROWS]])

    def bytes_moved(self, variant: Variant, layer: Layer, batch: int) -> int:
        return layer.bytes

    def chosen_layers(self, choice: Choice) -> list[Layer]:
        return chosen_layers(choice)

    def benchmark_layers(self, choice: Choice) -> list[Layer]:
        named = chosen_layers(choice) if choice.model or choice.heads else [Layer()]
        return [layer for layer in named if self.applies(PROJECTIONS, layer)]

    def benchmarks(self, stock: Stock | None) -> list[Benchmark]:
        return [Benchmark("projections", PROJECTIONS, _workload, beside_a_copy=True)]

    def rivals(self, layer: Layer, stock: Stock | None) -> dict[str, str]:
        rival = stock and stack_of(layer, stock, ROOM).rival
        return {"stock": rival} if rival else {}

    def candidates(self, variant: Variant, layer: Layer, gpu: Gpu) -> Iterator[Schedule]:
        """On an H200, small programs won that have all their first weights in registers."""
        yield from self.shortlist(variant, layer, gpu)
        yield Schedule(16, 2, 64, 5, True, 168)
        yield Schedule(16, 4, 32, 5, True, 128)
        yield Schedule(16, 8, 32, 5, True, 128)
        yield Schedule(16, 4, 64, 5, True, 255)
        yield Schedule(64, 4, 32, 3, True, 255, least_fold=2)

    def shortlist(self, variant: Variant, layer: Layer, gpu: Gpu) -> list[Schedule]:
        if layer.fp8:
            return [Schedule(32, 4, 32, 3, True, 168), Schedule(32, 2, 32, 3, True, 168)]
        return [Schedule(32, 4, 32, 5, True, 168, 2), Schedule(32, 4, 64, 3, True, 255, 2)]


RECORD = Linear()
