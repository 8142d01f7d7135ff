"""A layer's whole decode step in one launch."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import product
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from gdn_decode import packed, step
from gdn_decode.delta_rule.schedule import Schedule
from gdn_decode.launch import gpu_of
from gdn_decode.schedule import Gpu, Variant
from gdn_decode.step.schedules import MOST_FUSED_ROWS, WITH_NORM, WITHOUT_NORM, most_fused_rows

from ...hosts.vllm import names
from ..accuracy import Outcome
from ..delta_rule.inputs import Inputs
from ..delta_rule.layer import Layer
from ..delta_rule.record import DeltaRuleOperation, coarse_batches
from ..peers import Stock, stock_kernel
from ..record import Benchmark, Results, Rows, Served, Target, ours_runs
from ..timing import ROOM, Arguments, Runs, Workload, calls, over

_NO_NORM = {"z": None, "norm_weight": None}


def arguments(inputs: Inputs, batch: int, width: int = 4) -> Arguments:
    """With the norm."""
    layer, x = inputs.layer, inputs.with_conv(batch, batch, width)
    return x | {
        "z": inputs.normal(batch, 2, layer.HV, layer.V)[:, 1],
        "norm_weight": inputs.normal(layer.V) * 0.1 + 1,
        "workspace": torch.zeros(batch, layer.H, dtype=torch.int32, device=inputs.device),
    }


def run_norm(kernel: Any, out: Tensor, z: Tensor, weight: Tensor) -> None:
    """vLLM's, in place."""
    _, HV, V = z.shape
    rows = out.view(len(z), HV * V)
    kernel(rows, z.flatten(1), weight, rows, 1e-6, HV, V, True, "silu")


def _separate_kernels(stock: Stock | None, recurrence: Any) -> Callable[..., None] | None:
    """What `decode_step` does, with vLLM's conv and norm around a packed function."""
    conv, norm = stock_kernel(stock, "conv", names.CONV), stock_kernel(stock, "norm", names.NORM)

    def run(**x: Any) -> None:
        conv_arguments = x["mixed_qkv"], x["conv_state"], x["conv_weight"], None, "silu"
        qkv = conv(*conv_arguments, conv_state_indices=x["indices"], validate_data=False)
        order = ("a", "b", "A_log", "dt_bias", "scale", "state", "out", "indices")
        recurrence(qkv, *(x[name] for name in order), True)
        if x["z"] is not None:
            run_norm(norm, x["out"], x["z"], x["norm_weight"])

    return run if conv and recurrence else None


def default_variant(stock: Stock | None) -> Variant:
    """Without the norm where the host leaves it to torch.compile."""
    leaves_norm = stock and "conv" in stock.modules and "norm" not in stock.modules
    return WITHOUT_NORM if leaves_norm else WITH_NORM


def cores(variant: Variant, stock: Stock | None) -> dict[str, Any]:
    norm = stock_kernel(stock, "norm", names.NORM)

    def fused_then_norm(**x: Any) -> None:
        z, weight = x.pop("z"), x.pop("norm_weight")
        step.decode_step(**x)
        run_norm(norm, x["out"], z, weight)

    found: dict[str, Any] = {"fused": step.decode_step}
    if stock and (norm or variant is WITHOUT_NORM):
        ours = packed.fused_recurrent_gated_delta_rule_packed_decode
        found |= {
            "fused+norm": fused_then_norm if variant is WITH_NORM else None,
            "separate": _separate_kernels(stock, ours),
            "stock": _separate_kernels(stock, stock_kernel(stock, "fla", names.PACKED)),
            "other": _separate_kernels(stock, stock.other_packed),
        }
    return {name: core for name, core in found.items() if core}


def between_projections(
    inputs: Inputs,
    batch: int,
    variant: Variant,
    cores: Mapping[str, Any],
    room: int,
    of_a_layer: Callable[[], Arguments],
) -> Workload:
    """Each core between a layer's two projections, which run alone as well."""
    layer = inputs.layer
    values = layer.HV * layer.V
    hidden, projected = inputs.normal(2, batch, layer.hidden)
    qkvz = inputs.normal(batch, layer.qkv_width + values)
    out = inputs.normal(batch, 1, layer.HV, layer.V)
    qkv, z = qkvz.split([layer.qkv_width, values], dim=1)
    shared: Arguments = {"mixed_qkv": qkv, "z": z.unflatten(1, (layer.HV, layer.V)), "out": out}
    if variant is WITHOUT_NORM:
        shared |= _NO_NORM
    size = batch * layer.state_bytes + 2 * layer.hidden * (layer.qkv_width + 2 * values)
    layers = [
        of_a_layer()
        | shared
        | {
            "into": inputs.normal(qkvz.shape[1], layer.hidden) * layer.hidden**-0.5,
            "back": inputs.normal(layer.hidden, values),
        }
        for _ in range(min(max(4 * room // size, 2), 32))
    ]

    def run(core: Any, into: Tensor, back: Tensor, **x: Any) -> None:
        torch.mm(hidden, into.T, out=qkvz)
        core(**x)
        torch.mm(out.view(batch, values), back.T, out=projected)

    cores = {**cores, "overhead": lambda **_: None}
    return Workload(over(layers, {name: partial(run, cores[name]) for name in cores}), len(layers))


def workload(
    layer: Layer,
    batch: int,
    stock: Stock | None,
    *,
    variant: Variant | None = None,
    room: int = ROOM,
) -> Workload:
    variant, inputs = variant or default_variant(stock), Inputs(layer, "cuda")
    of_a_layer = partial(arguments, inputs, batch)
    return between_projections(inputs, batch, variant, cores(variant, stock), room, of_a_layer)


class Step(DeltaRuleOperation):
    name = "step"
    function = staticmethod(step.decode_step)
    reference = staticmethod(step.reference.decode_step)
    launchers = (step.launcher,)
    variants = (WITH_NORM, WITHOUT_NORM)
    rows = Rows(("mixed_qkv", "a", "b", "z", "out", "indices"))
    slots, pools = "indices", ("state", "conv_state")
    wins_only_where_timed = True
    calibrated_batches = (1, 4, 8, 16)
    own_peers = MappingProxyType({"separate": "packed", "fused": "step"})

    def arguments(self, variant: Variant, layer: Layer, batch: int, device: str) -> Arguments:
        return arguments(Inputs(layer, device), batch) | ({} if variant is WITH_NORM else _NO_NORM)

    def results(self, x: Arguments, returned: Tensor) -> Results:
        return Results(returned, x["state"])

    def call_count(self, layer: Layer) -> int:
        return 2

    def call_to_compile(self, variant: Variant, layer: Layer, number: int) -> Arguments:
        return self.arguments(variant, layer, 2, "cpu") | {"prefetch_state": bool(number)}

    def check(self, variant: Variant, layer: Layer, batch: int, rows: int, device: str) -> Outcome:
        """Loading the state early makes another kernel, where the GPU can."""
        plain = super().check(variant, layer, batch, rows, device)
        if not (plain.passed and gpu_of(torch.device(device)).overlaps_launches):
            return plain
        x = self.rows.first(rows, self.arguments(variant, layer, batch, device))
        early = self.judge(x | {"prefetch_state": True})
        return early._replace(first_rows=[*plain.first_rows, *early.first_rows])

    def benchmarks(self, stock: Stock | None) -> list[Benchmark]:
        return [Benchmark("step", default_variant(stock), workload)]

    def served(self, variant: Variant, layer: Layer, batch: int, stock: Stock | None) -> Served:
        if not stock or batch <= most_fused_rows(ours_runs(variant, layer, stock), layer.HV):
            return Served("fused", host_keeps=False)
        recurrence = super().served(packed.schedules.PREFETCH, layer, batch, stock)
        return Served("separate", recurrence.host_keeps)

    def eager_calls(self, stock: Stock | None) -> Runs:
        x = self.arguments(default_variant(stock), Layer(), 1, "cuda")
        separate = _separate_kernels(stock, stock_kernel(stock, "fla", names.PACKED))
        return calls(x, {"ours": step.decode_step, "stock": separate})

    def targets(self, variant: Variant, stock: Stock | None) -> list[Target]:
        return [Target(partial(workload, variant=variant), "fused", ("separate", "stock"))]

    def tuned_batches(self, variant: Variant, layer: Layer, room: int) -> list[int]:
        return coarse_batches(MOST_FUSED_ROWS)

    def candidates(self, variant: Variant, layer: Layer, gpu: Gpu) -> Iterator[Schedule]:
        if variant is WITH_NORM:
            tiles, widths = [(128, 4), (128, 8)], [4, 8]
        else:
            tiles, widths = [(32, 4), (16, 4), (64, 4), (16, 2), (32, 2)], [8]
        for (rows, warps), lanes, overlaps in product(tiles, widths, (False, True)):
            yield Schedule(rows, 1, warps, overlaps, lanes=lanes)

    def shortlist(self, variant: Variant, layer: Layer, gpu: Gpu) -> list[Schedule]:
        others = [(128, 8)] if variant is WITH_NORM else [(32, 4), (32, 2)]
        return [Schedule(rows, 1, warps, lanes=8) for rows, warps in (*others, (128, 4))]


RECORD = Step()
