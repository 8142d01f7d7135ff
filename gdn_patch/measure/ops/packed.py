"""One decode step from packed q, k and v."""

from collections.abc import Iterator
from functools import partial

import torch

from gdn_decode import packed
from gdn_decode.delta_rule.schedule import Schedule
from gdn_decode.packed.schedules import PLAIN, PREFETCH
from gdn_decode.schedule import Gpu, Variant

from ...hosts.vllm import names
from ..delta_rule.inputs import Inputs
from ..delta_rule.layer import Layer
from ..delta_rule.record import DeltaRuleOperation, banded, few_bands
from ..peers import Stock, stock_kernel
from ..record import Benchmark, Rows, Target
from ..timing import ROOM, Arguments, Runs, Workload, calls, layer_count, over

_ours = packed.fused_recurrent_gated_delta_rule_packed_decode

# (key heads, value heads) of Qwen3.5 and Qwen3-Next, whole and as one tensor-parallel rank
_HEADS = ((16, 16), (16, 32), (16, 48), (16, 64), (2, 6), (2, 8), (4, 16))


def _workload(layer: Layer, batch: int, stock: Stock | None, *, room: int = ROOM) -> Workload:
    inputs = Inputs(layer, "cuda")
    token = inputs.token(batch)
    count = layer_count(batch * layer.state_bytes, room)
    layers = [token | inputs.weights_and_state(batch) for _ in range(count)]
    functions = {
        "ours": _ours,
        "prefetch": partial(_ours, prefetch_state=True),
        "stock": stock_kernel(stock, "fla", names.PACKED),
        "other": stock and stock.other_packed,
    }
    return Workload(over(layers, functions), count)


class Packed(DeltaRuleOperation):
    name = "packed"
    function = staticmethod(_ours)
    reference = staticmethod(packed.reference.fused_recurrent_gated_delta_rule_packed_decode)
    launchers = (packed.launcher,)
    variants = (PLAIN, PREFETCH)
    rows = Rows(("mixed_qkv", "a", "b", "out", "ssm_state_indices"))
    slots, pools = "ssm_state_indices", ("initial_state",)
    benchmark_batches = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
    default_benchmark_layers = tuple(
        Layer(H, HV, state_dtype=dtype)
        for dtype in (torch.float32, torch.bfloat16)
        for H, HV in _HEADS
    )

    def arguments(self, variant: Variant, layer: Layer, batch: int, device: str) -> Arguments:
        promise = {"prefetch_state": True} if variant is PREFETCH else {}
        return Inputs(layer, device).packed(batch) | promise

    def benchmarks(self, stock: Stock | None) -> list[Benchmark]:
        return [Benchmark("packed", PLAIN, _workload, beside_a_copy=True)]

    def eager_calls(self, stock: Stock | None) -> Runs:
        x = self.arguments(PLAIN, Layer(), 1, "cuda")
        return calls(x, {"ours": _ours, "stock": stock_kernel(stock, "fla", names.PACKED)})

    def targets(self, variant: Variant, stock: Stock | None) -> list[Target]:
        return [Target(_workload, "ours" if variant is PLAIN else "prefetch")]

    def candidates(self, variant: Variant, layer: Layer, gpu: Gpu) -> Iterator[Schedule]:
        for schedule in banded(layer, gpu, (4, 2, 8), ((32, 1), (16, 1), (8, 1), (64, 1), (32, 4))):
            yield schedule
            if schedule.tiles == 1:
                yield schedule._replace(prefetch=True)

    def shortlist(self, variant: Variant, layer: Layer, gpu: Gpu) -> list[Schedule]:
        return few_bands(layer, gpu, 32, 16, 8)


RECORD = Packed()
