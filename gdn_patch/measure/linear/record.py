"""What the records of the projections have in common."""

import functools
from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor

from gdn_decode import linear
from gdn_decode.launch import gpu_of
from gdn_decode.schedule import Variant

from ..accuracy import FEW_ROWS, Outcome, worst_head_error, worst_of
from ..model import Choice
from ..peers import Stock
from ..record import Benchmark, Layers, Operation, Results, Rows
from ..timing import ROOM, Arguments, Workload
from .layer import Inputs, Layer, chosen_layers
from .stack import stack_of

_OUTPUTS = ("out", "side_out")
_BY_TOKEN = ("x", "x_addend", "residual", "residual_addend", *_OUTPUTS)


def _calls(layer: Layer, batch: int, device: str, batched: bool = False) -> Iterator[Arguments]:
    inputs = Inputs(layer, device)
    for number, sides in enumerate(layer.matrices):
        yield (
            inputs.matrix(*sides) | inputs.beside_the_weights(number, batch) | {"batched": batched}
        )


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


class Projections(Operation[Layer]):
    """`benchmark_batches` are the numbers of tokens that have a kernel of their own."""

    is_batched: bool
    function = staticmethod(linear.fused_linear)
    reference = staticmethod(linear.reference.fused_linear)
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
    wins_only_where_timed = True

    def arguments(self, variant: Variant, layer: Layer, batch: int, device: str) -> Arguments:
        return next(_calls(layer, batch, device, self.is_batched))

    def call_count(self, layer: Layer) -> int:
        return len(layer.matrices)

    def call_to_compile(self, variant: Variant, layer: Layer, number: int) -> Arguments:
        return next(islice(_calls(layer, 2, "cpu", self.is_batched), number, None))

    def applies(self, variant: Variant, layer: Layer) -> bool:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        return not layer.fp8 or gpu_of(device).reads_fp8

    def product_error(self, layer: Layer) -> float:
        return torch.finfo(layer.dtype).eps

    def results(self, x: Arguments, returned: Tensor) -> Results:
        return Results(returned)

    def check(self, variant: Variant, layer: Layer, batch: int, rows: int, device: str) -> Outcome:
        """Also with fewer tokens, so that every kernel runs."""
        found: list[list[Tensor]] = []
        counts = [*(tokens for tokens in self.benchmark_batches if tokens < rows), rows]
        for x in _calls(layer, batch, device, self.is_batched):
            by_count = []
            for count in counts:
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
        return [layer for layer in named if self.variants_for(layer)]

    def benchmarks(self, stock: Stock | None) -> list[Benchmark]:
        def workload(layer: Layer, batch: int, stock: Stock | None, room: int = ROOM) -> Workload:
            return stack_of(layer, stock, room).workload(batch, self.is_batched)

        (variant,) = self.variants
        return [Benchmark(variant.name, variant, workload, beside_a_copy=True)]

    def rivals(self, layer: Layer, stock: Stock | None) -> dict[str, str]:
        rival = stock and stack_of(layer, stock, ROOM).rival
        return {"stock": rival} if rival else {}
