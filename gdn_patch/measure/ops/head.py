"""The head's best tokens."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor

from gdn_decode import ScreenedHead, head
from gdn_decode.head import reference
from gdn_decode.head.copies import TAME
from gdn_decode.head.schedules import DRAFT, MOST_TOKENS, TOKENS, TOPK, Schedule
from gdn_decode.schedule import Gpu, Variant

from ..accuracy import FEW_ROWS, Outcome, worst_head_error, worst_of
from ..head.layer import HIGH_SHARE, USUAL_SHARE, Layer, chosen_layers, head_and_tokens
from ..model import Choice
from ..peers import Stock
from ..record import Benchmark, Layers, Operation, Results, Rows, Target
from ..timing import ROOM, Arguments, Workload, over

_K = 20  # as Qwen recommends
_CALLS = 4  # in a run, so that the graph's own launch hardly counts

Found = Tensor | tuple[Tensor, Tensor]


def _ours(x: Tensor, head: ScreenedHead, k: int | None, bias: Tensor | None) -> Found:
    """Without `k`, a draft."""
    return head.draft(x) if k is None else head.topk(x, k, bias)


def _reference(x: Tensor, head: ScreenedHead, k: int | None, bias: Tensor | None) -> Found:
    if k is None:
        return reference.head_draft(x, head.weight)
    return reference.head_topk(x, head.weight, k, bias)


def _full_product(x: Tensor, head: ScreenedHead, **_: object) -> Tensor:
    return x @ head.weight.T


def _workload(
    k: int | None, share: float, layer: Layer, batch: int, stock: Stock | None, *, room: int = ROOM
) -> Workload:
    """This share of the rows survives. The peer is the full product, which picks no token yet."""
    built, x = head_and_tokens(layer, "cuda", share % 1)
    x = x[:batch].clone()
    if share == 1:
        x[:, 0] = torch.inf if x.dtype == torch.float16 else 2 * TAME
    call = {"x": x, "head": built, "k": k, "bias": None}
    return Workload(over([call] * _CALLS, {"ours": _ours, "stock": _full_product}), _CALLS)


class Head(Operation[Layer]):
    name = "head"
    function = staticmethod(_ours)
    reference = staticmethod(_reference)
    launchers = (head.launcher,)
    variants = (TOPK, DRAFT)
    layers = Layers(
        checked=(Layer(50000, 1024), Layer(4099, 328, torch.float16)),
        small=(Layer(200, 128),),
        real=(Layer(C=1024), Layer(62080, 5120, torch.float16)),
        odd=Layer(300, 272, torch.float16),
    )
    rows = Rows(("x", "bias"))
    benchmark_batches = calibrated_batches = (1, 4, *TOKENS)
    most_rows = MOST_TOKENS
    allocations = 1
    wins_only_where_timed = True

    def arguments(self, variant: Variant, layer: Layer, batch: int, device: str) -> Arguments:
        built, x = head_and_tokens(layer, device)
        given: Arguments = {"x": x[:batch].clone(), "head": built, "k": None, "bias": None}
        if variant is TOPK:
            generator = torch.Generator(device).manual_seed(1)
            bias = torch.randn(batch, layer.vocabulary, generator=generator, device=device)
            given |= {"k": _K, "bias": bias.where(bias > -1, -torch.inf)}
        return given

    def call_count(self, layer: Layer) -> int:
        return 2

    def call_to_compile(self, variant: Variant, layer: Layer, number: int) -> Arguments:
        return self.arguments(variant, layer, 2, "cpu") | ({"bias": None} if number else {})

    def results(self, x: Arguments, returned: Found) -> Results:
        return Results(*returned) if isinstance(returned, tuple) else Results(returned)

    def check(self, variant: Variant, layer: Layer, batch: int, rows: int, device: str) -> Outcome:
        """Near-ties may swap, so the ids are judged by their exact scores."""
        x = self.rows.first(rows, self.arguments(variant, layer, batch, device))
        found, exact = _ours(**x), reference.logits(x["x"].double(), x["head"].weight, x["bias"])
        *values, ids = found if isinstance(found, tuple) else [found[:, None]]
        best = exact.topk(ids.shape[1]).values
        scores = exact.gather(1, ids).float(), *values
        errors = [worst_head_error(each, best, 1, self.product_error(layer)) for each in scores]
        return Outcome([worst_of(errors)], [each[:FEW_ROWS] for each in (*values, ids)])

    def product_error(self, layer: Layer) -> float:
        """Tensor cores truncate their sums, once for every 16 products."""
        return layer.C / 16 * torch.finfo(torch.float32).eps

    def bytes_moved(self, variant: Variant, layer: Layer, batch: int) -> int:
        return layer.vocabulary * layer.C // (1 if variant is TOPK else 2)

    def chosen_layers(self, choice: Choice) -> list[Layer]:
        return chosen_layers(choice)

    def benchmark_layers(self, choice: Choice) -> list[Layer]:
        return chosen_layers(choice) if choice.model or choice.heads else [Layer()]

    def benchmarks(self, stock: Stock | None) -> list[Benchmark]:
        shares = {"": USUAL_SHARE, ", one token in 100": HIGH_SHARE, ", worst case": 1}
        found = [
            Benchmark(f"head, best {_K}{case}", TOPK, partial(_workload, _K, share))
            for case, share in shares.items()
        ]
        return [*found, Benchmark("head, draft", DRAFT, partial(_workload, None, 0))]

    def targets(self, variant: Variant, stock: Stock | None) -> list[Target]:
        return super().targets(variant, stock)[:1]

    def candidates(self, variant: Variant, layer: Layer, gpu: Gpu) -> Iterator[Schedule]:
        for (rows, warps), stages in product(((64, 4), (128, 8), (128, 4)), (3, 4, 2)):
            yield Schedule(rows, warps, stages, dependent_launch=True)


RECORD = Head()
