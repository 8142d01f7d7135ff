"""One decode step with deferred writes."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch

from gdn_decode import packed, replay
from gdn_decode.delta_rule.layout import HALF_READS_NEEDS
from gdn_decode.delta_rule.reference import split_halves
from gdn_decode.delta_rule.schedule import Schedule
from gdn_decode.launch import INTERPRETED
from gdn_decode.replay.schedules import FULL_READS, HALF_READS
from gdn_decode.schedule import Gpu, Variant

from ...hosts.vllm import names
from ..accuracy import FEW_ROWS, Outcome, error_limit, in_float64, worst_head_error
from ..delta_rule.inputs import Inputs
from ..delta_rule.layer import Layer
from ..delta_rule.record import DeltaRuleOperation, coarse_batches, most_rows
from ..peers import Stock, stock_kernel
from ..record import Benchmark, Rows, Target
from ..timing import ROOM, Arguments, Runs, Workload, calls, layer_count, over

RING_LENGTH = 16

# What deferred writes add to a state's error: fp16 rings, and reading only the high halves.
RING_ERROR, HALF_READS_ERROR = 1e-3, 2e-3

_ours = replay.fused_recurrent_gated_delta_rule_replayssm


def allows_half_reads(layer: Layer) -> bool:
    return (layer.dtype, layer.state_dtype, layer.K) == HALF_READS_NEEDS


def _ring_dtype(layer: Layer) -> torch.dtype:
    return torch.float32 if layer.dtype == torch.float32 else torch.float16


def ring_pools(inputs: Inputs, batch: int, length: int) -> Arguments:
    (H, HV, K, V, _), dtype = inputs.layer.shape, _ring_dtype(inputs.layer)
    return {
        "d_cache": inputs.normal(batch + 1, HV, length, V, dtype=dtype),
        "k_cache": inputs.normal(batch + 1, H, length, K, dtype=dtype) * K**-0.5,
        "g_cache": -0.1 * inputs.normal(batch + 1, HV, length, dtype=torch.float32).abs(),
    }


def arguments(inputs: Inputs, batch: int, length: int = RING_LENGTH) -> Arguments:
    """Every row at the start of a cycle."""
    zeros = torch.zeros(batch, dtype=torch.int32, device=inputs.device)
    positions = {"write_pos": zeros, "is_flush": zeros.to(torch.int8)}
    return inputs.packed(batch) | ring_pools(inputs, batch, length) | positions


def _workload(
    layer: Layer, batch: int, stock: Stock | None, *, spread: bool = False, room: int = ROOM
) -> Workload:
    """Whole cycles, with all rows at one position or spread over all of them."""
    inputs = Inputs(layer, "cuda")
    token = inputs.token(batch)
    count = layer_count(batch * layer.state_bytes, room)
    position = torch.zeros(batch, dtype=torch.int32, device="cuda")
    flush = torch.zeros(batch, dtype=torch.int8, device="cuda")
    offsets = torch.arange(batch, device="cuda") * (7 if spread else 0)
    steps = itertools.count()

    def advance() -> None:
        due = (offsets + (step := next(steps))) % RING_LENGTH
        position.copy_(due.clamp(max=step))
        flush.copy_(due == RING_LENGTH - 1)

    def with_rings(layers: list[Arguments]) -> list[Arguments]:
        plan = {"write_pos": position, "is_flush": flush}
        return [x | ring_pools(inputs, batch, RING_LENGTH) | plan for x in layers]

    def new_layers() -> list[Arguments]:
        return [token | inputs.weights_and_state(batch) for _ in range(count)]

    layers, theirs = new_layers(), stock_kernel(stock, "replay", names.REPLAY)
    runs = over(with_rings(layers), {"ours": _ours, "stock": theirs})
    if allows_half_reads(layer):  # on a pool of its own, as nobody else can read a split one
        runs |= over(with_rings(new_layers()), {"half": partial(_ours, half_reads=True)})
    plain = stock_kernel(stock, "fla", names.PACKED)
    runs |= over(layers, {"packed": plain or packed.fused_recurrent_gated_delta_rule_packed_decode})
    flush.fill_(1)  # so that the runs before the first `advance` leave no slot split
    return Workload(runs, count, advance, RING_LENGTH)


class Replay(DeltaRuleOperation):
    name = "replay"
    function = staticmethod(_ours)
    reference = staticmethod(replay.reference.fused_recurrent_gated_delta_rule_replayssm)
    launchers = (replay.launcher,)
    variants = (FULL_READS, HALF_READS)
    rows = Rows(("mixed_qkv", "a", "b", "out", "ssm_state_indices"))
    slots, pools = "ssm_state_indices", ("initial_state", "d_cache", "k_cache", "g_cache")

    def applies(self, variant: Variant, layer: Layer) -> bool:
        return variant is FULL_READS or allows_half_reads(layer)

    def arguments(self, variant: Variant, layer: Layer, batch: int, device: str) -> Arguments:
        """Rows take turns to start a cycle, to end one and to be in the middle."""
        x = arguments(Inputs(layer, device), batch)
        x["write_pos"][1::3], x["write_pos"][2::3] = RING_LENGTH - 1, 5
        x["is_flush"][1::3] = 1
        if variant is FULL_READS:
            return x
        begun = x["ssm_state_indices"][x["write_pos"] > 0]
        x["initial_state"][begun] = split_halves(x["initial_state"][begun])
        return x | {"half_reads": True}

    def check(self, variant: Variant, layer: Layer, batch: int, rows: int, device: str) -> Outcome:
        """Against plain steps. Each row flushes at a step of its own, and all do at the last."""
        inputs, half_reads = Inputs(layer, device), variant is HALF_READS
        length = 3 if INTERPRETED else RING_LENGTH
        fixed = self.rows.first(rows, inputs.weights_and_state(batch))
        rings, exact = ring_pools(inputs, batch, length), in_float64(fixed)
        pool, indices = fixed["initial_state"], fixed["ssm_state_indices"]
        due = length - 1 - torch.arange(rows, device=device).int() % (length - 1)
        outputs, exact_outputs = [], []
        for step in range(length + 2):
            token = self.rows.first(rows, inputs.token(batch))
            plain_step = packed.reference.fused_recurrent_gated_delta_rule_packed_decode
            exact_outputs.append(plain_step(**exact, **in_float64(token))[0])
            plan: Arguments = {
                "write_pos": torch.where(step > due, step - due - 1, step),
                "is_flush": ((due == step) | (step > length)).char(),
            }
            outputs.append(self.function(**fixed | token | rings | plan, half_reads=half_reads)[0])
        out = torch.cat(outputs, dim=1)
        extra = HALF_READS_ERROR if half_reads else RING_ERROR
        extra += error_limit(pool.dtype)  # once more, by the flush in between
        errors = (
            worst_head_error(out, torch.cat(exact_outputs, dim=1), 1, extra),
            worst_head_error(pool, exact["initial_state"], 2, extra),
        )
        return Outcome(errors, (out[:FEW_ROWS], pool[indices[:FEW_ROWS]]))

    def bytes_moved(self, variant: Variant, layer: Layer, batch: int) -> int:
        """With half reads, a cycle's first and last steps each read and write the whole state."""
        L, (H, HV, K, V, _) = RING_LENGTH, layer.shape
        states = L + 1 if variant is FULL_READS else 4 + (L - 2) // 2
        entries = L * (L - 1) // 2 + L - 1  # read, and written
        entry_bytes = (HV * V + H * K) * _ring_dtype(layer).itemsize
        return batch * (states * layer.state_bytes + entries * entry_bytes) // L

    def benchmarks(self, stock: Stock | None) -> list[Benchmark]:
        return [
            Benchmark("replay", FULL_READS, _workload),
            Benchmark("replay, spread", FULL_READS, partial(_workload, spread=True)),
        ]

    def eager_calls(self, stock: Stock | None) -> Runs:
        x = self.arguments(FULL_READS, Layer(), 1, "cuda")
        return calls(x, {"ours": _ours, "stock": stock_kernel(stock, "replay", names.REPLAY)})

    def targets(self, variant: Variant, stock: Stock | None) -> list[Target]:
        full = super().targets(FULL_READS, stock)
        return full if variant is FULL_READS else [Target(t.workload, "half", ()) for t in full]

    def tuned_batches(self, variant: Variant, layer: Layer, room: int) -> list[int]:
        return coarse_batches(most_rows(layer.state_bytes, room))

    def candidates(self, variant: Variant, layer: Layer, gpu: Gpu) -> Iterator[Schedule]:
        for rows, warps, tiles, registers in (
            *((32, 4, 4, 128), (32, 4, 1, None), (16, 1, 2, None), (16, 1, 1, None)),
            *((32, 4, 2, 128), (16, 2, 4, 128), (16, 2, 1, None)),
        ):
            for spare in (0,) if tiles == 1 else (0, 2) if tiles == 2 else (0, 4, 8, 18):
                yield Schedule(rows, tiles, warps, True, lanes=8, registers=registers, spare=spare)

    def compiled_as(self, schedule: Schedule) -> Schedule:
        return schedule._replace(spare=min(schedule.spare, 1))  # their number is an argument


RECORD = Replay()
