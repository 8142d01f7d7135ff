"""Speculation on one checkpoint."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gdn_decode import RingFolder, packed
from gdn_decode.delta_rule.reference import join_halves, split_halves
from gdn_decode.launch import INTERPRETED, Launcher
from gdn_decode.rings import fold, verify
from gdn_decode.rings.schedule import Schedule
from gdn_decode.rings.verify.schedules import FULL_READS, HALF_READS
from gdn_decode.schedule import Gpu, Variant

from ...hosts.vllm import names
from ..accuracy import FEW_ROWS, Error, Outcome, error_limit, in_float64, worst_head_error
from ..delta_rule.inputs import Inputs
from ..delta_rule.layer import Layer
from ..delta_rule.record import DeltaRuleOperation, coarse_batches, most_rows
from ..peers import Stock, stock_kernel
from ..record import Benchmark, Results, Sequences, Served, Target
from ..timing import ROOM, Arguments, Workload, layer_count, over
from . import replay, step, tokens

WINDOW, TOKENS, ACCEPTED = 16, 4, 3
CYCLE = 5  # steps from fold to fold, with those

POOLS = ("state", "d_cache", "k_cache", "g_cache")


def pools(inputs: Inputs, slots: int, length: int) -> Arguments:
    return inputs.weights_and_pool(slots) | replay.ring_pools(inputs, slots, length)


def step_inputs(inputs: Inputs, lengths: Sequence[int]) -> Arguments:
    x = inputs.token(sum(lengths))
    return x | {"out": x["out"][:, 0], "cu_seqlens": inputs.cu_seqlens(lengths)}


def arguments(
    inputs: Inputs, lengths: Sequence[int], window: int = WINDOW, most_tokens: int = TOKENS
) -> Arguments:
    """With empty rings."""
    zeros = torch.zeros(len(lengths) + 1, dtype=torch.int32, device=inputs.device)
    trackers = {"ring_start": zeros, "ring_count": zeros.clone(), "window": window}
    x = pools(inputs, len(lengths), window + most_tokens)
    return x | step_inputs(inputs, lengths) | trackers


def conv_arguments(inputs: Inputs, rows: int, width: int = 4, most: int = TOKENS) -> Arguments:
    """A history is as long as the conv of a decode step would need with `most` - 1 more taps."""
    x = inputs.with_conv(rows, rows, width + most - 1)
    return {
        "conv_state": x["conv_state"],
        "conv_weight": x["conv_weight"][:, :width].contiguous(),
        "num_accepted_tokens": 1 + torch.arange(rows, device=inputs.device).int() % most,
    }


def conv_error(x: Arguments, extra: float = replay.RING_ERROR) -> Error:
    """Of one call with the conv. The reference rounds as it does, so a few numbers may flip."""
    exact = x | {name: x[name].clone() for name in (*POOLS, "conv_state")}
    exact["out"] = x["out"].double()
    verify.reference.verify_tokens(**exact)
    extra += torch.finfo(x["mixed_qkv"].dtype).eps * (2 if INTERPRETED else 1)
    found = worst_head_error(verify.verify_tokens(**x), exact["out"], 1, extra)
    return found if x["conv_state"].equal(exact["conv_state"]) else found._replace(value=torch.inf)


def accept(x: Arguments, accepted: Tensor | int) -> None:
    """What a host does after sampling."""
    lengths = x["cu_seqlens"].diff()
    slots = x["indices"][: len(lengths)]
    start, count = x["ring_start"][slots], x["ring_count"][slots]
    folded = count * (count + lengths > x["window"])
    x["ring_start"][slots] = (start + folded) % x["d_cache"].shape[2]
    x["ring_count"][slots] = count - folded + accepted


def settle(x: Arguments) -> None:
    """Makes every slot hold its true state."""
    slots = torch.arange(len(x["state"]), device=x["state"].device)[None]
    rings = x["ring_start"], x["ring_count"]
    folder = RingFolder([[x[name] for name in POOLS]])
    folder.fold(slots, slots, *rings, half_reads=x.get("half_reads", False))
    x["ring_count"].zero_()


def exact_step(exact: Arguments, x: Arguments, accepted: Tensor) -> Tensor:
    """Plain steps in float64. Returns the output, and advances `exact` by the accepted tokens."""
    starts, state = x["cu_seqlens"].long(), exact["state"].clone()
    slots, out = x["indices"][: len(accepted)], x["out"].double()
    weights = exact["A_log"], exact["dt_bias"], x["scale"]
    for t in range(int(starts.diff().max())):
        rows = starts.diff() > t
        token = (x[name][starts[:-1][rows] + t].double() for name in ("mixed_qkv", "a", "b"))
        plain_step: Any = packed.reference.fused_recurrent_gated_delta_rule_packed_decode
        found = out[starts[:-1][rows] + t, None]
        plain_step(*token, *weights, state, found, slots[rows], True)
        out[starts[:-1][rows] + t] = found[:, 0]
        exact["state"][slots[accepted == t + 1]] = state[slots[accepted == t + 1]]
    return out


def _hosts_replay(
    stock: Stock | None, layers: Callable[[], list[Arguments]]
) -> dict[str, Callable[[], object]]:
    """vLLM's kernel for drafts on rings, which take the state's dtype, and then its norm."""
    if not (kernel := stock_kernel(stock, "verify", names.VERIFY)):
        return {}
    norm = stock_kernel(stock, "norm", names.NORM)
    order = ("mixed_qkv", "a", "b", "A_log", "dt_bias", *POOLS, "ring_start", "ring_count")

    def run(indices: Tensor, cu_seqlens: Tensor, out: Tensor, scale: float, **x: Any) -> None:
        sizes = {"max_query_len": TOKENS, "logical_window": WINDOW, "scale": scale}
        kernel(*(x[name] for name in order), indices, cu_seqlens, out, **sizes)
        step.run_norm(norm, out, x["z"], x["norm_weight"])

    theirs = [x | {name: x[name].to(x["state"].dtype) for name in POOLS[1:3]} for x in layers()]
    return over(theirs, {"replay": run})


def workload(layer: Layer, batch: int, stock: Stock | None, *, room: int = ROOM) -> Workload:
    """Whole cycles, with the rows spread over them. The norm is included, as in vLLM's kernel."""
    inputs = Inputs(layer, "cuda")
    shared = arguments(inputs, [TOKENS] * batch)
    normed = step.arguments(inputs, batch * TOKENS)
    shared |= {name: normed[name] for name in ("z", "norm_weight")}
    phase = torch.arange(batch, dtype=torch.int32, device="cuda")
    shared["ring_count"][shared["indices"]] = ACCEPTED * (1 + phase % CYCLE)
    shared["ring_start"][shared["indices"]] = 7 * phase % (WINDOW + TOKENS)

    def layers() -> list[Arguments]:
        return [
            shared | pools(inputs, batch, WINDOW + TOKENS) | {"indices": shared["indices"]}
            for _ in range(layer_count(batch * layer.state_bytes, room))
        ]

    runs = over(full := layers(), {"ours": verify.verify_tokens})
    if replay.allows_half_reads(layer):
        for x in (halved := layers()):
            x["state"].copy_(split_halves(x["state"]))
        runs |= over(halved, {"half": partial(verify.verify_tokens, half_reads=True)})
    runs |= _hosts_replay(stock, layers)
    kernel = tokens.cuda_speculation(stock, layer, normed)
    if stock and stock.chosen and (stock.chosen == "triton" or not kernel):
        kernel = stock_kernel(stock, "tokens", names.TOKENS)
    if kernel:
        runs |= over(tokens.layers_for(inputs, batch, TOKENS, len(full)), {"stock": kernel})
    return Workload(runs, len(full), partial(accept, shared, ACCEPTED), CYCLE)


def _is_beside_replay(stock: Stock | None) -> bool:
    return not stock or stock.chosen in (None, names.VERIFY_RIVAL)


class Verify(DeltaRuleOperation):
    name = "verify"
    function = staticmethod(verify.verify_tokens)
    reference = staticmethod(verify.reference.verify_tokens)
    launchers = (verify.launcher,)
    variants = (FULL_READS, HALF_READS)
    rows = Sequences(("mixed_qkv", "a", "b", "out"), ("indices",))
    slots, pools = "indices", POOLS
    calibrated_batches = (1, 8, 32, 128)

    def applies(self, variant: Variant, layer: Layer) -> bool:
        return variant is FULL_READS or replay.allows_half_reads(layer)

    def arguments(self, variant: Variant, layer: Layer, batch: int, device: str) -> Arguments:
        """Rows take turns to fold, to start a cycle and to be in the middle of one."""
        x = arguments(Inputs(layer, device), [TOKENS - row % 3 for row in range(batch)])
        slots = x["indices"]
        x["ring_count"][slots[::3]], x["ring_count"][slots[2::3]] = WINDOW - 1, 5
        x["ring_start"][slots] = WINDOW
        if variant is FULL_READS:
            return x
        x["state"][x["ring_count"] > 0] = split_halves(x["state"][x["ring_count"] > 0])
        return x | {"half_reads": True}

    def results(self, x: Arguments, returned: Tensor) -> Results:
        return Results(returned, self.as_numbers(x)["state"])

    def as_numbers(self, x: Arguments) -> Arguments:
        return x | {"state": join_halves(x["state"])} if x.get("half_reads") else x

    def product_error(self, layer: Layer) -> float:
        return 3e-5

    def check(self, variant: Variant, layer: Layer, batch: int, rows: int, device: str) -> Outcome:
        """Against plain steps, with rejections, until every row has folded."""
        inputs, half_reads = Inputs(layer, device), variant is HALF_READS
        window = TOKENS if INTERPRETED else WINDOW
        lengths = [TOKENS - row % 3 for row in range(batch)]
        x: Arguments = arguments(inputs, lengths, window) | {"half_reads": half_reads}
        exact, outputs, exact_outputs = in_float64(x), [], []
        for turn in range(2 if INTERPRETED else WINDOW):
            x = self.rows.first(rows, x | step_inputs(inputs, lengths))
            accepted = (x["cu_seqlens"].diff() - turn % 3).clamp_min(1)
            exact_outputs.append(exact_step(exact, x, accepted))
            outputs.append(self.function(**x))
            accept(x, accepted)
        settle(x)
        out = torch.cat(outputs, dim=1)
        extra = replay.HALF_READS_ERROR if half_reads else replay.RING_ERROR
        extra += error_limit(layer.state_dtype)  # once more, by the folds in between
        errors = (
            worst_head_error(out, torch.cat(exact_outputs, dim=1), 1, extra),
            worst_head_error(x["state"], exact["state"], 2, extra),
        )
        few = slice(FEW_ROWS)
        first_rows = self.rows.select(few, x, out), x["state"][x["indices"][few]]
        with_conv = conv_error(self._with_conv(variant, layer, min(rows, FEW_ROWS), device), extra)
        return Outcome(errors if with_conv.passed else (with_conv, errors[1]), first_rows)

    def _with_conv(self, variant: Variant, layer: Layer, batch: int, device: str) -> Arguments:
        conv = conv_arguments(Inputs(layer, device), batch)
        return self.arguments(variant, layer, batch, device) | conv

    def call_count(self, layer: Layer) -> int:
        return 2

    def call_to_compile(self, variant: Variant, layer: Layer, number: int) -> Arguments:
        return (self._with_conv if number else self.arguments)(variant, layer, 2, "cpu")

    def companions(self, variant: Variant, layer: Layer) -> dict[Launcher[Any], Callable[[], Any]]:
        """The fold, once for a layer. A folder would give CPU tensors no table of layers."""
        if variant is not self.variants_for(layer)[-1]:
            return {}
        x, table = self.arguments(variant, layer, 2, "cpu"), torch.zeros(2, 4, dtype=torch.int64)
        slots, options = x["indices"].expand(2, 2), (True, 1, variant is HALF_READS, False)
        call: tuple = (*(x[name] for name in POOLS), table, *[slots] * 3, *slots, *options)
        return {fold.launcher: partial(fold.launcher, fold.Call(*call))}

    def bytes_moved(self, variant: Variant, layer: Layer, batch: int) -> int:
        H, HV, K, V, _ = layer.shape
        states = CYCLE + 1 if variant is FULL_READS else 2 + (CYCLE - 1) // 2
        entries = ACCEPTED * CYCLE * (CYCLE + 1) // 2 + CYCLE * TOKENS  # read, and written
        return batch * (states * layer.state_bytes + entries * 2 * (HV * V + H * K)) // CYCLE

    def benchmarks(self, stock: Stock | None) -> list[Benchmark]:
        return [Benchmark("3 drafts", FULL_READS, workload)]

    def targets(self, variant: Variant, stock: Stock | None) -> list[Target]:
        peer = "replay" if _is_beside_replay(stock) else "stock"
        return [Target(workload, "ours" if variant is FULL_READS else "half", (peer,))]

    def rivals(self, layer: Layer, stock: Stock | None) -> dict[str, str]:
        has_it = stock and "verify" in stock.modules and _is_beside_replay(stock)
        return {"replay": names.VERIFY_RIVAL} if has_it else {}

    def served(self, variant: Variant, layer: Layer, batch: int, stock: Stock | None) -> Served:
        return Served("ours", False)  # a server chooses once, for all its batches

    def tuned_batches(self, variant: Variant, layer: Layer, room: int) -> list[int]:
        return coarse_batches(most_rows(layer.state_bytes, room))

    def candidates(self, variant: Variant, layer: Layer, gpu: Gpu) -> Iterator[Schedule]:
        for columns, stages, registers in itertools.product((32, 64), (3, 4, 2), (168, 128, 96)):
            if columns * layer.state_dtype.itemsize <= 128:
                yield Schedule(4, columns, stages, True, registers)

    def shortlist(self, variant: Variant, layer: Layer, gpu: Gpu) -> list[Schedule]:
        return [
            Schedule(4, 32, stages, True, most) for stages, most in ((3, 168), (3, 128), (4, 168))
        ]


RECORD = Verify()
