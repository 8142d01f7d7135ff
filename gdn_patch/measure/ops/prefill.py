"""A layer's whole prefill, from and to the pools."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from gdn_decode import prefill
from gdn_decode.launch import INTERPRETED, gpu_of
from gdn_decode.prefill.schedules import PREFILL, Schedule
from gdn_decode.schedule import Gpu, Variant

from ...hosts.vllm import names
from ..accuracy import FEW_ROWS, Error, Outcome, in_float64, worst_head_error
from ..delta_rule.inputs import Inputs
from ..delta_rule.layer import Layer
from ..delta_rule.record import DeltaRuleOperation
from ..peers import Stock, stock_kernel
from ..record import Benchmark, Results, Sequences, Target
from ..timing import ROOM, Arguments, Runs, Workload, calls, layer_count, over

_PER_SEQUENCE = ("indices", "has_initial_state", "checkpoint_offsets", "checkpoint_indices")
_CHECKED_LENGTHS = (70, 3, 1) if INTERPRETED else (300, 3, 1, 64, 129)
_TUNED_LENGTH, _USUAL_STEP = 1024, 2048  # tokens


def arguments(inputs: Inputs, lengths: Sequence[int], width: int = 4) -> Arguments:
    """Every other sequence resumes."""
    x = inputs.with_conv(sum(lengths), len(lengths), width)
    return x | {
        "out": x["out"][:, 0],
        "cu_seqlens": inputs.cu_seqlens(lengths),
        "has_initial_state": torch.arange(len(lengths), device=inputs.device) % 2 == 0,
    }


def _runs_flashinfer(stock: Stock | None) -> bool:
    """As vLLM does by default on Hopper. Only its call that works on the pool is timed here."""
    if not (stock and getattr(stock.row, "prefills_in_place", False)):
        return False
    return gpu_of(torch.device("cuda")).arch == 90 and bool(importlib.util.find_spec("flashinfer"))


def _flashinfer(layer: Any, prepared: Sequence[Tensor], x: Arguments) -> None:
    step = SimpleNamespace(
        prefill_has_initial_state=x["has_initial_state"],
        prefill_state_indices=x["indices"],
        prefill_query_start_loc=x["cu_seqlens"],
        num_prefills=len(x["indices"]),
        num_prefill_tokens=len(x["out"]),
        flashinfer_checkpoint_plan=None,
    )
    pools = {"ssm_state": x["state"], "conv_state": None, "conv_input": None, "output": x["out"]}
    layer.QwenGatedDeltaNetAttention._forward_flashinfer_prefill(None, *prepared, step, **pools)


def _on_copies(layer: Any, prepared: Sequence[Tensor], x: Arguments, chunks: Any) -> None:
    state, indices, has_state = x["state"], x["indices"], x["has_initial_state"]
    if hasattr(layer, "gather_initial_states"):
        initial = layer.gather_initial_states(state, indices, has_state)
    else:
        initial = state[indices].where(has_state[:, None, None, None], 0)
    out, final = chunks(
        *prepared,
        initial_state=initial,
        output_final_state=True,
        cu_seqlens=x["cu_seqlens"],
        use_qk_l2norm_in_kernel=False,
    )
    if hasattr(layer, "scatter_states"):
        layer.scatter_states(state, final, indices)
    else:
        state[indices] = final.to(state.dtype)
    x["out"].copy_(out[0])


def stock_prefill(
    stock: Stock | None, like: Arguments, flashinfer: bool = False
) -> Callable[..., None] | None:
    """vLLM's conv and chunks, as its layer runs them for a step of prompts like these."""
    if not stock or "metadata" not in stock.modules:
        return None
    layer = importlib.import_module(stock.modules["layer"])
    starts, (_, HV, V, K) = like["cu_seqlens"], like["state"].shape
    H = (like["mixed_qkv"].shape[1] - HV * V) // (2 * K)
    tables = stock_kernel(stock, "metadata", names.CONV_TABLES)(starts.cpu(), device=starts.device)
    metadata = SimpleNamespace(**dict(zip(names.CONV_TABLE_FIELDS, tables, strict=True)))

    in_place = flashinfer and stock.row.prefills_in_place
    chunks = layer.fla_chunk_gated_delta_rule
    if flashinfer:
        chunks = partial(layer.ChunkGatedDeltaRule.forward_cuda, None)
    finish = _flashinfer if in_place else partial(_on_copies, chunks=chunks)

    def run(**x: Any) -> None:
        x["cu_seqlens"] = starts  # FLA keeps its chunks' tables for only a few such tensors
        qkv, weight, history = x["mixed_qkv"], x["conv_weight"], x["conv_state"]
        gates = {name: x[name] for name in ("a", "b", "A_log", "dt_bias")} | {"num_k_heads": H}
        rows = {"query_start_loc": starts, "cache_indices": x["indices"]}
        rows["has_initial_state"] = x["has_initial_state"]
        gates["output_g_exp"] = in_place
        fits = getattr(layer, "gdn_prefill_conv_supported", None)
        if fits and fits(qkv, weight, history, K, V):
            prepared = layer.gdn_prefill_conv(qkv, weight, history, **rows, **gates, head_dim=K)
        else:
            mixed = layer.causal_conv1d_fn(qkv.T, weight, None, history, **rows, metadata=metadata)
            prepared = layer.fused_post_conv_prep(mixed.T, **gates, head_k_dim=K, head_v_dim=V)
        finish(layer, [tensor[None] for tensor in prepared], x)

    return run


def _workload(
    length: int,
    layer: Layer,
    batch: int,
    stock: Stock | None,
    *,
    room: int = ROOM,
    flashinfer: bool = False,
) -> Workload:
    inputs = Inputs(layer, "cuda")
    count = min(layer_count(batch * length * layer.qkv_width * 4, room), 16)
    layers = [arguments(inputs, [length] * batch) for _ in range(count)]
    functions = {"ours": prefill.prefill_step, "stock": stock_prefill(stock, layers[0], flashinfer)}
    return Workload(over(layers, functions), count)


def _usual_step(flashinfer: bool, layer: Layer, batch: int, stock: Stock, *, room: int) -> Workload:
    """Its prompts share its tokens. A server has a rule of its own for far larger steps."""
    return _workload(_USUAL_STEP // batch, layer, batch, stock, room=room, flashinfer=flashinfer)


def output_error(got: Tensor, exact: Tensor, limit: float) -> Error:
    """Of the worst head, over all tokens: a single one may be a small sum of large terms."""
    return worst_head_error(got.transpose(0, 1), exact.transpose(0, 1), 2)._replace(limit=limit)


class Prefill(DeltaRuleOperation):
    name = "prefill"
    function = staticmethod(prefill.prefill_step)
    reference = staticmethod(prefill.reference.prefill_step)
    launchers = (prefill.launcher,)
    variants = (PREFILL,)
    rows = Sequences(("mixed_qkv", "a", "b", "out"), _PER_SEQUENCE)
    slots, pools = "indices", ("state", "conv_state")
    allocations = 1
    benchmark_batches = (1, 8)
    calibrated_batches = (1, 2, 4, 8)
    slowly_compiled_peers = ("flashinfer",)
    # Few, as FLA tunes itself for minutes on each.
    default_benchmark_layers = (Layer(16, 32, hidden=2560),)

    def arguments(self, variant: Variant, layer: Layer, batch: int, device: str) -> Arguments:
        lengths = [_CHECKED_LENGTHS[row % len(_CHECKED_LENGTHS)] for row in range(batch)]
        return arguments(Inputs(layer, device), lengths)

    def results(self, x: Arguments, returned: Tensor) -> Results:
        return Results(returned, x["state"])

    def product_error(self, layer: Layer) -> float:
        """Nine roundings that add up like noise."""
        return 0.8 * torch.finfo(layer.dtype).eps + 1e-5

    def check(self, variant: Variant, layer: Layer, batch: int, rows: int, device: str) -> Outcome:
        x = self.rows.first(rows, self.arguments(variant, layer, batch, device))
        x["indices"][2:3] = 0
        exact, extra = in_float64(x), self.product_error(layer)
        self.reference(**exact)
        self.function(**x)
        errors = [
            output_error(x["out"], exact["out"], extra),
            worst_head_error(x["state"], exact["state"], 2, extra),
        ]
        if not torch.equal(x["conv_state"].double(), exact["conv_state"]):
            errors[1] = errors[1]._replace(value=float("inf"))
        few = slice(FEW_ROWS)
        return Outcome(errors, [self.rows.select(few, x, x["out"]), x["state"][x["indices"][few]]])

    def benchmarks(self, stock: Stock | None) -> list[Benchmark]:
        workload = partial(_workload, flashinfer=_runs_flashinfer(stock))
        return [
            Benchmark(f"prefill, {length} tokens", PREFILL, partial(workload, length))
            for length in (256, _TUNED_LENGTH, 4096, 8192)
        ]

    def eager_calls(self, stock: Stock | None) -> Runs:
        x = arguments(Inputs(Layer(), "cuda"), [64])
        theirs = stock_prefill(stock, x, _runs_flashinfer(stock))
        return calls(x, {"ours": prefill.prefill_step, "stock": theirs})

    def targets(self, variant: Variant, stock: Stock | None) -> list[Target]:
        """`tune`'s table serves all flags, so it is timed beside FLA, which every GPU can run."""
        if not (stock and stock.chosen):
            return [Target(partial(_workload, _TUNED_LENGTH))]
        return [Target(partial(_usual_step, stock.chosen == "flashinfer"), is_eager=True)]

    def tuned_batches(self, variant: Variant, layer: Layer, room: int) -> list[int]:
        most = max(room // (_TUNED_LENGTH * layer.qkv_width * 4), 2)
        return [batch for batch in (1, 2, 3, 4, 8, 16, 32) if batch <= most]

    def candidates(self, variant: Variant, layer: Layer, gpu: Gpu) -> Iterator[Schedule]:
        for (rows, warps), stages in product(((64, 4), (128, 8), (32, 4), (16, 4)), (3, 2, 1)):
            yield Schedule(rows, warps, stages)

    def shortlist(self, variant: Variant, layer: Layer, gpu: Gpu) -> list[Schedule]:
        if gpu.shared_bytes > 200 << 10:
            return [Schedule(64, 4, 3), Schedule(128, 8, 3)]
        return [Schedule(64, 4, 2), Schedule(32, 4, 2), Schedule(32, 4, 1)]


RECORD = Prefill()
