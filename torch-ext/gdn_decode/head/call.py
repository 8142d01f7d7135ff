"""A call of the head: its arguments, their checks, and its launches."""

from itertools import chain, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import layout
from ..launch import Launch, Launcher, Plan
from ..layout import UnsupportedError
from ..schedule import Gpu, power_of_2
from . import reference
from .copies import probe_step
from .schedules import DRAFT, TOKENS, TOPK, Schedule, Shape
from .scores import gdn_decode_head_pick_kernel, gdn_decode_head_score_kernel
from .scratch import ID_BITS, Scratch, scratch_for
from .screen import (
    gdn_decode_head_gather_kernel,
    gdn_decode_head_round_kernel,
    gdn_decode_head_screen_kernel,
    gdn_decode_head_threshold_kernel,
)

MOST_K, MOST_ROWS, MOST_COLUMNS = 64, 1 << ID_BITS.value, 1 << 14
SHORTLIST = 64  # rows that a draft scores again, at least

_SCORERS, _TURN, _DEPTH, _GATHERED = 512, 32, 128, 1024
_SCORING_ROWS = 384  # of x and the weights, in all stages: what a small GPU has shared memory for


class Call(NamedTuple):
    x: Tensor
    weight: Tensor
    columns: Tensor
    tiles: Tensor
    rows: Tensor
    bias: Tensor | None
    values: Tensor | None  # None for drafts
    ids: Tensor
    scratch: Tensor
    most_tokens: int


def check_head(weight: Tensor, most_tokens: int) -> None:
    if most_tokens not in TOKENS:
        raise UnsupportedError(f"`most_tokens`: expected one of {TOKENS}, got {most_tokens!r}")
    sides: dict[str, int | None] = {"vocabulary": None, "C": None}
    layout.expect("weight", weight, sides, weight.device, dense_from=1, dtypes=layout.HALVES)
    if not (0 < len(weight) <= MOST_ROWS and 0 < weight.shape[1] <= MOST_COLUMNS):
        raise UnsupportedError(
            f"`weight`: expected 1 to {MOST_ROWS} rows of 1 to {MOST_COLUMNS} columns, "
            f"got {list(weight.shape)}"
        )


def check_sizes(x: Tensor, k: int, vocabulary: int, most_tokens: int) -> None:
    """Those that decide what a call allocates."""
    if x.ndim != 2:
        raise ValueError(f"`x`: expected shape [B, C], got {list(x.shape)}")
    if len(x) > most_tokens:
        raise UnsupportedError(f"`x`: expected at most {most_tokens} tokens, got {len(x)}")
    if not 1 <= k <= vocabulary:
        raise ValueError(f"`k`: expected 1 to the vocabulary's {vocabulary}, got {k}")
    if k > MOST_K:
        raise UnsupportedError(f"`k`: expected at most {MOST_K}, got {k}")


def _check(call: Call) -> None:
    (V, C), device, own = call.weight.shape, call.weight.device, (call.weight.dtype,)
    layout.expect("x", call.x, {"B": None, "C": C}, device, dense_from=1, dtypes=own)
    if call.bias is not None:
        sizes: dict[str, int | None] = {"B": len(call.x), "vocabulary": V}
        layout.expect("bias", call.bias, sizes, device, dense_from=1, dtypes=(torch.float32,))


def _launches(gpu: Gpu, call: Call, scratch: Scratch, screening: Schedule) -> list[Launch]:
    (V, C), (B, k) = call.weight.shape, call.ids.shape
    is_draft, scorers = call.values is None, 2 if gpu.interpreted else _SCORERS
    known = dict(
        B=B,
        k=k,
        kept=SHORTLIST if is_draft else k,
        x_stride=call.x.stride(0),
        bias_stride=layout.row_stride(call.bias),
        V=V,
        C=C,
        BITS=4 if is_draft else 8,
        IN_PTX=gpu.backend == "cuda",
        WEIGHT_STRIDE=call.weight.stride(0),
        PROBE_STEP=probe_step(V, C),
        SCORERS=scorers,
        TURN=_TURN,
        MOST_TURNS=power_of_2(-(-V // (scorers * _TURN))),
        DEPTH=_DEPTH,
        ROWS=screening.rows,
        SCRATCH=scratch,
    )

    def launch(kernel: Any, schedule: Schedule, programs: int, **more: Any) -> Launch:
        more["DEPENDENT_LAUNCH"] = schedule.dependent_launch
        return Launch.of(kernel, schedule, programs if B else 0, known | more)

    def fixed(kernel: Any, programs: int, warps: int, stages: int = 1, **more: Any) -> Launch:
        return launch(kernel, Schedule(0, warps, stages, gpu.overlaps_launches), programs, **more)

    span = power_of_2(scratch.width)
    on_nvidia = scratch.lanes // 4, _SCORING_ROWS // (scratch.lanes + _TURN)
    scoring = on_nvidia if gpu.backend == "cuda" else (4, 2)  # warps and stages
    return [
        fixed(gdn_decode_head_round_kernel, B, min(span // 256, 8), SPAN=span),
        launch(gdn_decode_head_screen_kernel, screening, -(-V // screening.rows)),
        fixed(gdn_decode_head_threshold_kernel, B, 1),
        fixed(gdn_decode_head_gather_kernel, -(-V // _GATHERED), 4, SPAN=_GATHERED),
        fixed(gdn_decode_head_score_kernel, scorers, *scoring),
        fixed(gdn_decode_head_pick_kernel, B, 1),
    ]


def _plan(gpu: Gpu, call: Call) -> Plan:
    _check(call)
    shape, B = Shape(*call.weight.shape), len(call.x)
    ladder = (DRAFT if call.values is None else TOPK).schedules(shape, gpu)
    *before, pick = _launches(gpu, call, scratch_for(*shape, B), ladder.at(B))
    layouts = [scratch_for(*shape, most) for most in TOKENS if most <= call.most_tokens]
    every = (_launches(gpu, call, *each) for each in product(layouts, ladder.values))
    return Plan(pick, [*chain(*every)], before)


def _on_cpu(call: Call) -> None:
    values, ids = reference.head_topk(call.x, call.weight, call.ids.shape[1], call.bias)
    call.ids.copy_(ids)
    if call.values is not None:
        call.values.copy_(values)


launcher = Launcher(
    "screened_head",
    gdn_decode_head_pick_kernel,
    Call,
    _plan,
    _on_cpu,
    written=("values", "ids", "scratch"),
    before=(
        *(gdn_decode_head_round_kernel, gdn_decode_head_screen_kernel),
        *(gdn_decode_head_threshold_kernel, gdn_decode_head_gather_kernel),
        gdn_decode_head_score_kernel,
    ),
)
