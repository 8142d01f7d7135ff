"""The recurrence as transformers calls it."""

import importlib.util
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import torch

from gdn_decode import recurrent
from gdn_decode.delta_rule.schedule import Schedule
from gdn_decode.recurrent.schedules import RECURRENT
from gdn_decode.schedule import Gpu, Variant

from ..delta_rule.inputs import Inputs
from ..delta_rule.layer import Layer, with_states
from ..delta_rule.record import MOST_VALUES, DeltaRuleOperation
from ..model import Choice
from ..peers import Stock
from ..record import Benchmark, Rows
from ..timing import ROOM, Arguments, Runs, Workload, calls, layer_count, over

_ours = recurrent.fused_recurrent_gated_delta_rule


def arguments(inputs: Inputs, batch: int, length: int = 1) -> Arguments:
    """As transformers passes them: q, k and v are views of the conv's output, [B, D, T]."""
    H, HV, K, V, _ = inputs.layer.shape
    rows = inputs.normal(batch, inputs.layer.qkv_width, length).mT
    q, k, v = rows.split([H * K, H * K, HV * V], dim=-1)
    return {
        "query": q.unflatten(2, (H, K)),
        "key": k.unflatten(2, (H, K)),
        "value": v.unflatten(2, (HV, V)),
        "g": -0.1 * inputs.normal(batch, length, HV, dtype=torch.float32).abs(),
        "beta": inputs.normal(batch, length, HV).sigmoid(),
        "initial_state": inputs.normal(batch, HV, K, V, dtype=torch.float32),
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": True,
    }


def fla_kernel() -> Any:
    """flash-linear-attention's, which transformers uses where it is installed."""
    if not importlib.util.find_spec("fla"):
        return None
    return importlib.import_module("fla.ops.gated_delta_rule").fused_recurrent_gated_delta_rule


def _for_fla(ours: Arguments) -> Arguments:
    """It gets dense q, k and v; the copies that it would make first are not timed."""
    x = dict(ours)
    return {name[0]: x.pop(name).contiguous() for name in ("query", "key", "value")} | x


def _workload(layer: Layer, batch: int, stock: Stock | None, *, room: int = ROOM) -> Workload:
    inputs = Inputs(replace(layer, state_dtype=torch.float32), "cuda")
    count = layer_count(batch * inputs.layer.state_bytes, room)
    layers = [arguments(inputs, batch) for _ in range(count)]
    theirs = over(list(map(_for_fla, layers)), {"fla": fla_kernel()})
    return Workload(over(layers, {"ours": _ours}) | theirs, count)


class Recurrent(DeltaRuleOperation):
    name = "recurrent"
    function = staticmethod(_ours)
    reference = staticmethod(recurrent.reference.fused_recurrent_gated_delta_rule)
    launchers = (recurrent.launcher,)
    variants = (RECURRENT,)
    rows = Rows(("query", "key", "value", "g", "beta", "initial_state"))

    def arguments(self, variant: Variant, layer: Layer, batch: int, device: str) -> Arguments:
        return arguments(Inputs(layer, device), batch)

    def benchmark_layers(self, choice: Choice) -> list[Layer]:
        return with_states(super().benchmark_layers(choice), ["fp32"])

    def benchmarks(self, stock: Stock | None) -> list[Benchmark]:
        return [Benchmark("recurrent", RECURRENT, _workload)]

    def eager_calls(self, stock: Stock | None) -> Runs:
        x = self.arguments(RECURRENT, Layer(), 1, "cuda")
        return calls(x, {"ours": _ours}) | calls(_for_fla(x), {"fla": fla_kernel()})

    def candidates(self, variant: Variant, layer: Layer, gpu: Gpu) -> Iterator[Schedule]:
        # No strip under 128 bytes: it wins at some small batches, but costs 4% at all large ones.
        for columns, warps, overlaps in product((32, 64), (4, 2, 8), (True, False)):
            if 8 <= columns * layer.K // (warps * gpu.warp_size) <= MOST_VALUES:
                yield Schedule(columns, 1, warps, overlaps, lanes=columns // 4)


RECORD = Recurrent()
