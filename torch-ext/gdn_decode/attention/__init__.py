"""Causal attention over a paged cache: decode, draft verification and prefill in one batch."""

from typing import Any

import torch
from torch import Tensor

from ..launch import Launch, Launcher, Plan
from ..schedule import Gpu
from . import prefixes, reference, schedules
from .call import MOST_PAIRS, Call, check, check_options, kernel_arguments, on_cpu, workspace_size
from .decode import gdn_decode_attention_decode_kernel
from .merge import gdn_decode_attention_merge_kernel
from .prompts import gdn_decode_attention_prompts_kernel
from .reference import FP8
from .schedules import FEW_QUERIES, SPLIT_ROWS, Schedule
from .work import SLOTS

_MERGERS, _FEW_MERGERS = 1024, 128  # programs
_SCAN, _SMALL_BATCH = 256, 32  # requests whose sizes a program reads at a time


def _plan(gpu: Gpu, call: Call) -> Plan:
    shape = check(call, gpu)
    known = kernel_arguments(gpu, call, shape)
    T, B, H, group = (known[name] for name in ("T", "B", "H", "GROUP"))
    has_prompts = call.most_queries > FEW_QUERIES
    slot_lines = min(known["promised_queries"] * group, SPLIT_ROWS)
    mergers = min(T * H * slot_lines, SLOTS.value * slot_lines, T * shape.HQ)

    def launch(kernel: Any, schedule: Schedule, grid: int, **more: int) -> Launch:
        return Launch.of(kernel, schedule, grid, known | more | schedule.constants)

    def prompts(schedule: Schedule) -> Launch:
        tiles = T * group // schedule.rows + min(B, T // (FEW_QUERIES + 1))
        grid = H * max(tiles, 1)
        return launch(gdn_decode_attention_prompts_kernel, schedule, grid, SCAN=_SCAN)

    def decode(schedule: Schedule, is_small: bool) -> Launch:
        tiles = min(T * -(-group // SPLIT_ROWS), (T * group + B * (SPLIT_ROWS - 1)) // SPLIT_ROWS)
        if has_prompts:
            tiles = min(tiles, B * -(-FEW_QUERIES * group // SPLIT_ROWS))
        spare = min(schedule.programs // H, tiles * (known["MOST_PIECES"] - 1))
        more = dict(slot_lines=slot_lines, programs=schedule.programs)
        more |= dict(ONE_SCAN=is_small, SCAN=_SMALL_BATCH if is_small else _SCAN)
        grid = H * max(tiles + spare, 1)
        return launch(gdn_decode_attention_decode_kernel, schedule, grid, **more)

    def merge(are_few: bool) -> Launch:
        """Few lines wait for memory, so they take more registers to wait only once."""
        schedule = Schedule(1, 1, 4, 1, dependent_launch=gpu.overlaps_launches)
        grid = min(mergers, 8 if gpu.interpreted else _MERGERS)
        at_once = 32 if are_few and not gpu.interpreted else 16
        return launch(gdn_decode_attention_merge_kernel, schedule, grid, AT_ONCE=at_once)

    def used(variant: schedules.AttentionVariant) -> list[Schedule]:
        ladders = (member.schedules(shape, gpu) for member in variant.group)
        return list(dict.fromkeys(schedule for ladder in ladders for schedule in ladder.values))

    def chosen(most_queries: int) -> Schedule:
        return schedules.variant_for(most_queries).schedules(shape, gpu).at(B)

    before = [prompts(chosen(call.most_queries))] if has_prompts else []
    before.append(decode(chosen(known["promised_queries"]), B <= _SMALL_BATCH))
    every = [*map(prompts, used(schedules.PROMPTS)), merge(True), merge(False)]
    every += [decode(s, is_small) for s in used(schedules.ONE) for is_small in (True, False)]
    return Plan(merge(mergers <= _FEW_MERGERS), every, before)


launcher = Launcher(
    "paged_attention",
    gdn_decode_attention_merge_kernel,
    Call,
    _plan,
    on_cpu,
    written=("out", "workspace"),
    before=(gdn_decode_attention_prompts_kernel, gdn_decode_attention_decode_kernel),
)


def _tensor_or_factor(scale: Tensor | float | None, of: Tensor) -> tuple[Tensor | None, float]:
    if scale is None or of.dtype != FP8:
        return None, 1.0
    return (scale, 1.0) if isinstance(scale, Tensor) else (None, float(scale))


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor,
    *,
    max_query_len: int,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    q_scale: Tensor | float | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    splits: int | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    share_prefixes: bool = False,
    same_batch: bool = False,
) -> Tensor:
    """Causal attention for B requests, whose keys and values are all in the cache already.

    Every tensor but `workspace` may have any strides. The softmax's weights are rounded to the
    dtype of `q` (fp16 if that is FP8) for their product with the values.

    Args:
        q: [T, HQ, D], in the cache's dtype; with an FP8 cache also bf16 or fp16. D is at most 256.
        k_cache, v_cache: [blocks, N, H, D]: bf16, fp16, fp32 or float8_e4m3fn. N is a multiple
            of 16, and HQ of H. They are only read.
        block_table: [B, width]. The keys and values of a block that the cache lacks are zero.
        seq_lens: [B], with the new tokens, and cut to width * N. Query i of n sits at position
            length - n + i.
        cu_seqlens_q: [B + 1], ascending, and cut to T. Tokens outside it, and queries that see no
            key, give zero.
        max_query_len: a bound on n. It chooses the kernels: one that is too low costs only time.
        scale: of the scores; D^-0.5 by default.
        window: the number of keys that a query sees, its own included.
        sinks: [HQ]. One more score for each head, not scaled, whose value is zero.
        q_scale, k_scale, v_scale: what an FP8 tensor is multiplied by: a number, or a tensor that
            broadcasts to [B, H]. As in the hosts, the scale of any other tensor is ignored.
        splits: the most pieces into which a request's keys are cut. None chooses.
        out: [T, HQ, D]. None allocates one like `q`, or in bf16 if that is FP8.
        workspace: from `new_workspace`; only `same_batch` reads what it held. None allocates one.
        share_prefixes: requests whose tables begin with the same blocks read those once. A row's
            last bits then depend on its batch. It has no effect with a window or `splits`, with
            more than 16 queries a request, or with more than 256 requests.
        same_batch: the last call with this `workspace` shared prefixes too, and had the same
            shapes, table and lengths, as a step's layers do. Its groups are then used again.

    Returns:
        `out`.

    Raises:
        ValueError: for a shape, dtype or device that is not supported, for `splits` above 1 with
            more than 16 queries, and for `same_batch` without `share_prefixes` and a `workspace`.
    """
    check_options(max_query_len, window, splits)
    if same_batch and not (share_prefixes and workspace is not None):
        raise ValueError("`same_batch`: it needs `share_prefixes`, and the last call's `workspace`")
    q_scale, q_factor = _tensor_or_factor(q_scale, q)
    k_scale, k_factor = _tensor_or_factor(k_scale, k_cache)
    v_scale, v_factor = _tensor_or_factor(v_scale, v_cache)
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else float(scale)
    out = reference.new_out(q) if out is None else out
    may_share = share_prefixes and not (window or splits)
    shares = may_share and prefixes.covers(q, k_cache, block_table, max_query_len)
    if workspace is None:
        workspace = new_workspace(
            q, k_cache, max_query_len=max_query_len, splits=splits, share_prefixes=shares
        )
    tensors = q, k_cache, v_cache, block_table, seq_lens, cu_seqlens_q, sinks
    options = schedules.least_alike(max_query_len), min(window or 0, MOST_PAIRS), splits or 0
    factors = scale * q_factor * k_factor, v_factor
    call = Call(*tensors, q_scale, k_scale, v_scale, out, workspace, *factors, *options, same_batch)
    (prefixes.launcher if shares else launcher)(call)
    return out


def new_workspace(
    q: Tensor,
    k_cache: Tensor,
    *,
    max_query_len: int,
    splits: int | None = None,
    share_prefixes: bool = False,
) -> Tensor:
    """For calls with up to as many tokens, queries and splits."""
    size = workspace_size(q, k_cache, max(max_query_len, 1), splits or 0)
    if share_prefixes:
        size = max(size, prefixes.workspace_size(q, k_cache))
    return q.new_empty(size, dtype=torch.float32)
