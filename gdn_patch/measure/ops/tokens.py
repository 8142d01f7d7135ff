"""Several tokens of each request, with a state kept after each."""

import importlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gdn_decode import packed, tokens
from gdn_decode.delta_rule.schedule import Schedule
from gdn_decode.schedule import Gpu, Variant
from gdn_decode.tokens.schedules import SEVERAL, SINGLE

from ...hosts.vllm import names
from ..delta_rule.inputs import Inputs
from ..delta_rule.layer import Layer
from ..delta_rule.record import DeltaRuleOperation, banded, few_bands, fine_batches, most_rows
from ..peers import Stock, stock_kernel
from ..record import Benchmark, Rows
from ..timing import ROOM, Arguments, Runs, Workload, calls, layer_count, over
from . import step

_ours = tokens.fused_sigmoid_gating_delta_rule_update

_TIMED_LENGTH: dict[Variant, int] = {SEVERAL: 4, SINGLE: 1}


def arguments(inputs: Inputs, lengths: Sequence[int], width: int) -> Arguments:
    """Requests with `width` slots each. q, k and v are views of the packed rows."""
    H, HV, K, V, _ = inputs.layer.shape
    x = inputs.token(sum(lengths)) | inputs.weights_and_state(len(lengths) * width)
    del x["out"]
    q, k, v = x.pop("mixed_qkv")[None].split([H * K, H * K, HV * V], dim=-1)
    return x | {
        "q": q.unflatten(2, (H, K)),
        "k": k.unflatten(2, (H, K)),
        "v": v.unflatten(2, (HV, V)),
        "ssm_state_indices": x["ssm_state_indices"].view(len(lengths), width),
        "cu_seqlens": inputs.cu_seqlens(lengths),
        "num_accepted_tokens": inputs.uniform(len(lengths), 0, width - 0.01).int() + 1,
    }


class _Requests(Rows):
    """A row is a request, whose tokens lie along the second axis."""

    def first(self, count: int, x: Arguments) -> Arguments:
        starts = x["cu_seqlens"][: count + 1]
        end = int(starts[-1])
        return x | {name: x[name][:, :end] for name in self.names} | {"cu_seqlens": starts}

    def select(self, rows: slice, x: Arguments, tensor: Tensor) -> Tensor:
        starts = x["cu_seqlens"].tolist()
        first, end, _ = rows.indices(len(starts) - 1)
        return tensor[0, starts[first] : starts[end]]


def layers_for(inputs: Inputs, batch: int, length: int, count: int) -> list[Arguments]:
    shared = arguments(inputs, [length] * batch, length)
    return [
        shared | {"initial_state": inputs.weights_and_state(batch * length)["initial_state"]}
        for _ in range(count)
    ]


def cuda_speculation(stock: Stock | None, layer: Layer, row: Arguments) -> Any:
    """vLLM's kernel, which includes the norm, or None. `row` has `decode_step`'s arguments."""
    name = "fused_gdn_decode_post_conv_mtp"
    if not stock_kernel(stock, "norm", names.NORM) or layer.HV // layer.H not in (1, 2, 3, 4, 8):
        return None
    kernel = getattr(importlib.import_module("vllm._custom_ops"), name)

    def run(**x: Any) -> None:
        gates = x["a"], x["b"], x["A_log"], x["dt_bias"]
        requests = x["ssm_state_indices"], x["cu_seqlens"], x["num_accepted_tokens"]
        normed = row["z"], row["norm_weight"], row["out"][:, 0], x["scale"], 1e-6
        kernel(row["mixed_qkv"], *gates, *requests, x["initial_state"], *normed)

    return run if hasattr(torch.ops._C, name) else None


def _workload(
    length: int, layer: Layer, batch: int, stock: Stock | None, *, room: int = ROOM
) -> Workload:
    """Stock gets the dense q, k and v that its caller makes; those copies are not timed."""
    inputs = Inputs(layer, "cuda")
    layers = layers_for(
        inputs, batch, length, layer_count(batch * length * layer.state_bytes, room)
    )
    dense = {name: layers[0][name].contiguous() for name in ("q", "k", "v", "a", "b")}
    runs = over(layers, {"ours": _ours})
    runs |= over(
        [x | dense for x in layers], {"stock": stock_kernel(stock, "tokens", names.TOKENS)}
    )
    row, norm = step.arguments(inputs, batch * length), stock_kernel(stock, "norm", names.NORM)
    z, weight, out = row["z"], row["norm_weight"], row["out"]

    def as_packed(**x: Any) -> None:
        gates = x["a"], x["b"], x["A_log"], x["dt_bias"]
        pool = x["initial_state"], out, x["ssm_state_indices"][:, 0]
        ours = packed.fused_recurrent_gated_delta_rule_packed_decode
        ours(row["mixed_qkv"], *gates, x["scale"], *pool, True)

    def ours_and_norm(**x: Any) -> None:
        step.run_norm(norm, _ours(**x)[0], z, weight)

    if length == 1:
        runs |= over(layers, {"packed": as_packed})
    elif cuda := cuda_speculation(stock, layer, row):
        runs |= over(layers, {"ours+norm": ours_and_norm, "cuda": cuda})
    return Workload(runs, len(layers))


class Tokens(DeltaRuleOperation):
    name = "tokens"
    function = staticmethod(_ours)
    reference = staticmethod(tokens.reference.fused_sigmoid_gating_delta_rule_update)
    launchers = (tokens.launcher,)
    variants = (SEVERAL, SINGLE)
    rows = _Requests(("q", "k", "v"))
    slots, pools = "ssm_state_indices", ("initial_state",)

    def arguments(self, variant: Variant, layer: Layer, batch: int, device: str) -> Arguments:
        ragged = [3 - row % 3 for row in range(batch)]
        # More requests than tokens, yet fewer among the first three: both variants run on those.
        mostly_empty = [1, 1, 3, *[0] * batch][:batch]
        return arguments(Inputs(layer, device), ragged if variant is SEVERAL else mostly_empty, 3)

    def bytes_moved(self, variant: Variant, layer: Layer, batch: int) -> int:
        return (1 + _TIMED_LENGTH[variant]) * batch * layer.state_bytes

    def benchmarks(self, stock: Stock | None) -> list[Benchmark]:
        return [
            Benchmark(name, variant, partial(_workload, _TIMED_LENGTH[variant]))
            for name, variant in (("4 tokens", SEVERAL), ("1 token", SINGLE))
        ]

    def eager_calls(self, stock: Stock | None) -> Runs:
        x = self.arguments(SEVERAL, Layer(), 1, "cuda")
        return calls(x, {"ours": _ours, "stock": stock_kernel(stock, "tokens", names.TOKENS)})

    def tuned_batches(self, variant: Variant, layer: Layer, room: int) -> list[int]:
        return fine_batches(layer, most_rows(_TIMED_LENGTH[variant] * layer.state_bytes, room))

    def candidates(self, variant: Variant, layer: Layer, gpu: Gpu) -> Iterator[Schedule]:
        for schedule in banded(layer, gpu, (2, 4, 1), ((16, 1), (32, 1), (8, 1), (64, 1))):
            yield schedule
            if schedule.rows == 8 * schedule.warps:  # the limit costs only the loop over tokens
                yield schedule._replace(registers=80)

    def shortlist(self, variant: Variant, layer: Layer, gpu: Gpu) -> list[Schedule]:
        return few_bands(layer, gpu, 32, 16)


RECORD = Tokens()
