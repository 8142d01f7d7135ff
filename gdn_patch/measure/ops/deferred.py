"""A layer's whole decode step with deferred writes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gdn_decode import RingFolder, deferred, reference
from gdn_decode.launch import INTERPRETED
from gdn_decode.rings.deferred.schedules import FULL_READS, HALF_READS
from gdn_decode.rings.schedule import Schedule
from gdn_decode.schedule import Gpu, Variant

from ..accuracy import FEW_ROWS, Outcome, error_limit, in_float64, worst_head_error
from ..delta_rule.inputs import Inputs
from ..delta_rule.layer import Layer
from ..delta_rule.record import DeltaRuleOperation, coarse_batches, most_rows
from ..peers import Stock
from ..record import Benchmark, Results, Rows, Target
from ..timing import ROOM, Arguments, Workload
from . import replay, step, verify
from .replay import RING_LENGTH
from .verify import POOLS

_OWN = (*POOLS[1:], "ages", "half_reads")  # the arguments that `decode_step` lacks


def arguments(inputs: Inputs, batch: int, length: int = RING_LENGTH) -> Arguments:
    """With the norm. Every slot holds its true state."""
    ages = torch.zeros(batch, dtype=torch.int32, device=inputs.device)
    x = step.arguments(inputs, batch)
    del x["workspace"]
    return x | replay.ring_pools(inputs, batch, length) | {"ages": ages}


def plain(x: Arguments) -> Arguments:
    return {name: value for name, value in x.items() if name not in _OWN}


def settle(x: Arguments, rows: slice = slice(None)) -> None:
    """Makes these rows' slots hold their true state."""
    slots, ages = x["indices"][None, rows], x["ages"][: len(x["indices"])][rows]
    entries = deferred.entries_of(ages, x["d_cache"].shape[2])
    folder = RingFolder([[x[name] for name in POOLS]])
    folder.fold(slots, slots, *entries, half_reads=x.get("half_reads", False))
    ages.zero_()


def workload(layer: Layer, batch: int, stock: Stock | None, *, room: int = ROOM) -> Workload:
    """Whole cycles, with the rows spread over them, beside the plain cores."""
    inputs, variant = Inputs(layer, "cuda"), step.default_variant(stock)
    ages = 1 + 7 * torch.arange(batch, dtype=torch.int32, device="cuda")
    halved = replay.allows_half_reads(layer)

    def of_a_layer() -> Arguments:
        x = step.arguments(inputs, batch) | replay.ring_pools(inputs, batch, RING_LENGTH)
        x["ages"] = ages
        return x | {"split": reference.split_halves(x["state"]) if halved else None}

    def ours(split: Tensor, workspace: Tensor, *, half_reads: bool = False, **x: Any) -> None:
        x["state"] = split if half_reads else x["state"]
        deferred.deferred_step(**x, half_reads=half_reads)

    def without_rings(core: Callable[..., Any], split: Tensor, **x: Any) -> None:
        core(**plain(x))

    cores = {"ours": ours} | ({"half": partial(ours, half_reads=True)} if halved else {})
    plain_cores = step.cores(variant, stock)
    plain_cores.pop("fused+norm", None)
    cores |= {name: partial(without_rings, core) for name, core in plain_cores.items()}
    found = step.between_projections(inputs, batch, variant, cores, room, of_a_layer)

    def grow_older() -> None:
        ages.add_(1)

    return found._replace(before_round=grow_older, cycle=RING_LENGTH - 1)


class Deferred(DeltaRuleOperation):
    name = "deferred"
    function = staticmethod(deferred.deferred_step)
    reference = staticmethod(deferred.reference.deferred_step)
    launchers = (deferred.launcher,)
    variants = (FULL_READS, HALF_READS)
    rows = Rows(("mixed_qkv", "a", "b", "z", "out", "indices", "ages"))
    allocations = 1  # for the conv's output
    slots, pools = "indices", (*POOLS, "conv_state")
    calibrated_batches = (2, 4, 8, 16, 32, 128)
    own_peers = step.RECORD.own_peers

    def applies(self, variant: Variant, layer: Layer) -> bool:
        return variant is FULL_READS or replay.allows_half_reads(layer)

    def arguments(self, variant: Variant, layer: Layer, batch: int, device: str) -> Arguments:
        """Rows take turns to fold, to start afresh and to be in the middle of a cycle."""
        x = arguments(Inputs(layer, device), batch)
        x["ages"][::3], x["ages"][2::3] = 2 * (RING_LENGTH - 1), RING_LENGTH + 4
        if variant is FULL_READS:
            return x
        begun = x["indices"][x["ages"] > 0]
        x["state"][begun] = reference.split_halves(x["state"][begun])
        return x | {"half_reads": True}

    def results(self, x: Arguments, returned: Tensor) -> Results:
        return Results(returned, self.as_numbers(x)["state"])

    def as_numbers(self, x: Arguments) -> Arguments:
        return x | {"state": reference.join_halves(x["state"])} if x.get("half_reads") else x

    def check(self, variant: Variant, layer: Layer, batch: int, rows: int, device: str) -> Outcome:
        """Against plain steps, until every row has folded. Every other one is folded early on."""
        inputs, half_reads = Inputs(layer, device), variant is HALF_READS
        length = 3 if INTERPRETED else RING_LENGTH
        x: Arguments = arguments(inputs, batch, length) | {"half_reads": half_reads}
        exact, outputs, exact_outputs = in_float64(plain(x)), [], []
        for turn in range(length + 1):
            token = inputs.token(batch)
            x, exact = (self.rows.first(rows, y) for y in (x | token, exact | in_float64(token)))
            exact_outputs.append(reference.decode_step(**exact))
            outputs.append(self.function(**x))
            x["ages"] += 1
            if not turn:
                settle(x, slice(1, None, 2))
        settle(x)
        out = torch.cat(outputs, dim=1)
        extra = replay.HALF_READS_ERROR if half_reads else replay.RING_ERROR
        extra += error_limit(layer.state_dtype)  # once more, by the folds in between
        errors = (
            worst_head_error(out, torch.cat(exact_outputs, dim=1), 1, extra),
            worst_head_error(x["state"], exact["state"], 2, extra),
        )
        return Outcome(errors, (out[:FEW_ROWS], x["state"][x["indices"][:FEW_ROWS]]))

    def bytes_moved(self, variant: Variant, layer: Layer, batch: int) -> int:
        cycle, (H, HV, K, V, _) = RING_LENGTH - 1, layer.shape
        states = cycle + 1 if variant is FULL_READS else 2 + (cycle - 1) // 2
        entries = cycle * (cycle + 1) // 2 + cycle  # read, and written
        rest = entries * 2 * (HV * V + H * K) + cycle * 12 * layer.qkv_width  # and the history
        return batch * (states * layer.state_bytes + rest) // cycle

    def benchmarks(self, stock: Stock | None) -> list[Benchmark]:
        return [Benchmark("deferred", FULL_READS, workload)]

    def targets(self, variant: Variant, stock: Stock | None) -> list[Target]:
        ours = "ours" if variant is FULL_READS else "half"
        return [Target(workload, ours, ("fused", "separate", "stock"))]

    def tuned_batches(self, variant: Variant, layer: Layer, room: int) -> list[int]:
        return coarse_batches(most_rows(layer.state_bytes, room))

    def candidates(self, variant: Variant, layer: Layer, gpu: Gpu) -> Iterator[Schedule]:
        return verify.RECORD.candidates(variant, layer, gpu)

    def shortlist(self, variant: Variant, layer: Layer, gpu: Gpu) -> list[Schedule]:
        return verify.RECORD.shortlist(variant, layer, gpu)


RECORD = Deferred()
