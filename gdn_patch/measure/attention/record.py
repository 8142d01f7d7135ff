"""What the records of paged attention have in common."""

from collections.abc import Sequence
from itertools import cycle, islice

import torch
from torch import Tensor

from gdn_decode import attention
from gdn_decode.attention.schedules import Schedule
from gdn_decode.launch import gpu_of
from gdn_decode.schedule import Variant

from ..accuracy import FEW_ROWS, Outcome, worst_head_error
from ..model import Choice
from ..peers import Stock
from ..record import Operation, Results, Sequences
from ..timing import Arguments
from . import peers
from .layer import Layer, chosen_layers

MOST_TUNED_KEYS = 1 << 18  # in a batch


def in_turn(sizes: Sequence[int], batch: int) -> list[int]:
    return list(islice(cycle(sizes), batch))


class AttentionOperation(Operation[Layer]):
    function = staticmethod(attention.paged_attention)
    reference = staticmethod(attention.reference.paged_attention)
    rows = Sequences(("q", "out"), ("block_table", "seq_lens"), "cu_seqlens_q")
    allocations = 1
    wins_only_where_timed = True

    def applies(self, variant: Variant, layer: Layer) -> bool:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        return not layer.fp8 or gpu_of(device).reads_fp8

    def results(self, x: Arguments, returned: Tensor) -> Results:
        return Results(returned)

    def product_error(self, layer: Layer) -> float:
        """The weights' rounding, which averages out over a head to a fifth of an ulp."""
        return 0.25 * torch.finfo(torch.float16 if layer.fp8 else layer.dtype).eps

    def check(self, variant: Variant, layer: Layer, batch: int, rows: int, device: str) -> Outcome:
        x = self.rows.first(rows, self.arguments(variant, layer, batch, device))
        exact = self.reference(**x | {"out": x["out"].double()})
        error = worst_head_error(self.function(**x), exact, 1, self.product_error(layer))
        return Outcome([error], [self.rows.select(slice(FEW_ROWS), x, x["out"])])

    def bytes_moved(self, variant: Variant, layer: Layer, batch: int) -> int:
        return layer.bytes_for([1024] * batch)

    def chosen_layers(self, choice: Choice) -> list[Layer]:
        return chosen_layers(choice)

    def benchmark_layers(self, choice: Choice) -> list[Layer]:
        named = choice.model or choice.heads
        return chosen_layers(choice) if named else [Layer(fp8=choice.fp8_cache)]

    def rivals(self, layer: Layer, stock: Stock | None) -> dict[str, str]:
        return peers.rivals(stock, layer)

    def compiled_as(self, schedule: Schedule) -> Schedule:
        return schedule._replace(programs=min(schedule.programs, 1))  # their number is an argument
