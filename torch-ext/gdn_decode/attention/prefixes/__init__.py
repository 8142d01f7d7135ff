"""Attention that reads a prefix once for all the requests whose block tables begin with it."""

import zlib
from typing import Any

from torch import Tensor

from ...launch import Launch, Launcher, Plan
from ...layout import check_workspace
from ...schedule import Gpu, padded
from ..call import Call, check, kernel_arguments, on_cpu
from ..schedules import FEW_QUERIES, Schedule
from ..work import NOTES
from . import scratch
from .arrange import gdn_decode_prefixes_arrange_kernel
from .attend import gdn_decode_prefixes_attend_kernel
from .find import gdn_decode_prefixes_find_kernel
from .join import gdn_decode_prefixes_join_kernel
from .schedules import MOST_CELLS, MOST_ROWS, track_of, variant_for

MOST_REQUESTS, MOST_TOKENS = scratch.MOST_REQUESTS.value, scratch.MOST_TOKENS.value
_MOST_KEYS, _MOST_PAIRS = 2**21, 2**15  # with more, the track's length could pass 32 bits
_SMALL_BATCH, _FEW_REQUESTS = 16, 32
_COMPARED = 4096  # entries of the block table at a time
_JOINERS = 2048  # programs
_CELLS, _NOTES = scratch.CELLS.value, NOTES.value


def covers(q: Tensor, k_cache: Tensor, block_table: Tensor, most_queries: int) -> bool:
    """Shapes that make no sense do not pass, so that the ordinary call names the fault."""
    if (q.ndim, k_cache.ndim, block_table.ndim) != (3, 4, 2) or not k_cache.shape[2]:
        return False
    (T, HQ, _), (_, N, H, _), (B, width) = q.shape, k_cache.shape, block_table.shape
    is_small = T <= MOST_TOKENS and T * HQ <= _MOST_PAIRS * H and width * N <= _MOST_KEYS
    return is_small and 0 < B <= MOST_REQUESTS and most_queries <= FEW_QUERIES


def workspace_size(q: Tensor, k_cache: Tensor) -> int:
    """For any schedule. A pair is in two segments at most."""
    if q.ndim != 3 or k_cache.ndim != 4:
        return 0
    T, HQ, D = q.shape
    cells = max(MOST_CELLS, k_cache.shape[2] * MOST_ROWS) + 2 * min(T, MOST_TOKENS) * HQ
    return _CELLS + cells * (_NOTES + padded(D))


def _plan(gpu: Gpu, call: Call) -> Plan:
    shape = check(call, gpu)
    size = workspace_size(call.q, call.k_cache)
    check_workspace(call.workspace, size, call.q.device, "attention.new_workspace")
    known = kernel_arguments(gpu, call, shape)
    T, B = known["T"], known["B"]

    def launches(schedule: Schedule, lanes: int, is_small: bool) -> list[Launch]:
        programs = max(schedule.programs // shape.H, 1)
        sizes = T, B, known["most_keys"], shape[:2], programs, schedule.family
        stamp = zlib.crc32(repr(sizes).encode()) >> 2 | 1 << 30  # no count of lines is so high
        every = known | schedule.constants | dict(programs=programs, stamp=stamp)
        every |= track_of(schedule) | dict(LANES=lanes, COLUMNS=_COMPARED // lanes)
        # In a small batch, each pair's keys are shared out among many programs.
        every["AT_ONCE"], joining_warps = (32, 4) if is_small else (8, 2)
        light = Schedule(1, 1, 4, 1, dependent_launch=schedule.dependent_launch)
        joiners = min(T * shape.HQ, 8 if gpu.interpreted else _JOINERS)
        steps: list[tuple[Any, Schedule, int]] = [
            (gdn_decode_prefixes_find_kernel, light._replace(warps=8), B),
            (gdn_decode_prefixes_arrange_kernel, light, 1),
            (gdn_decode_prefixes_attend_kernel, schedule, programs * shape.H),
            (gdn_decode_prefixes_join_kernel, light._replace(warps=joining_warps), joiners),
        ]
        return [Launch.of(*step, every) for step in steps]

    ladder = variant_for(call.most_queries).schedules(shape, gpu)
    lanes = _FEW_REQUESTS if B <= _FEW_REQUESTS else MOST_REQUESTS
    is_small = B <= _SMALL_BATCH and T <= 2 * _SMALL_BATCH
    find, arrange, attend, join = launches(ladder.at(B), lanes, is_small)
    before = [attend] if call.same_batch else [find, arrange, attend]
    kinds = (_FEW_REQUESTS, True), (_FEW_REQUESTS, False), (MOST_REQUESTS, False)
    every = [x for schedule in ladder.values for kind in kinds for x in launches(schedule, *kind)]
    return Plan(join, every, before)


launcher = Launcher(
    "paged_attention_with_shared_prefixes",
    gdn_decode_prefixes_join_kernel,
    Call,
    _plan,
    on_cpu,
    written=("out", "workspace"),
    before=(
        gdn_decode_prefixes_find_kernel,
        gdn_decode_prefixes_arrange_kernel,
        gdn_decode_prefixes_attend_kernel,
    ),
)
