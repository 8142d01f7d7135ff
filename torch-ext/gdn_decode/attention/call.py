"""A call: its checks, the size of its scratch memory, and what the kernels get of it."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from .. import layout
from ..layout import FLOATS, INTEGERS, UnsupportedError, row_stride
from ..schedule import Gpu, padded
from . import reference
from .reference import FP8
from .schedules import FEW_QUERIES, SPLIT_ROWS, Shape
from .work import NOTES, SLOTS

MAX_HEAD_SIZE = 256
MOST_SPLITS = 128
MOST_PAIRS = 2**30  # of (token, head); likewise keys in a request

_OPERANDS = {torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}  # otherwise fp16
_NOTES, _SLOTS = NOTES.value, SLOTS.value


class Call(NamedTuple):
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    block_table: Tensor
    seq_lens: Tensor
    cu_seqlens_q: Tensor
    sinks: Tensor | None
    q_scale: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    out: Tensor
    workspace: Tensor
    scale: float
    v_factor: float
    most_queries: int  # from `least_alike`
    window: int  # 0: none
    splits: int  # 0: ours
    same_batch: bool


def most_pieces(H: int, splits: int) -> int:
    return splits or (32 if H >= 4 else 64)


def workspace_size(q: Tensor, k_cache: Tensor, most_queries: int, splits: int) -> int:
    """For any schedule. Shapes that make no sense pass here, so that `check` can name the fault."""
    if q.ndim != 3 or k_cache.ndim != 4 or not (H := k_cache.shape[2]):
        return 0
    T, HQ, D = q.shape
    slot_lines = min(min(most_queries, FEW_QUERIES) * (HQ // H), SPLIT_ROWS)
    lines = min(T * H * -(-HQ // H // SPLIT_ROWS), _SLOTS) * slot_lines
    return _NOTES + lines * most_pieces(H, splits) * (_NOTES + padded(D))


def _check_scale(name: str, scale: Tensor | None, B: int, H: int, device: torch.device) -> None:
    if scale is not None:
        layout.expect(name, scale, dict.fromkeys("BH"[: scale.ndim]), device, dense_from=2)
        if any(n not in (1, full) for n, full in zip(scale.shape[::-1], (H, B), strict=False)):
            raise ValueError(
                f"`{name}`: expected a shape that broadcasts to [B={B}, H={H}], "
                f"got {list(scale.shape)}"
            )


def check(call: Call, gpu: Gpu) -> Shape:
    q, k, device = call.q, call.k_cache, call.k_cache.device
    sizes: dict[str, int | None] = dict.fromkeys(("blocks", "N", "H", "D"))
    layout.expect("k_cache", k, sizes, device, dense_from=4, dtypes=(*FLOATS, FP8))
    sizes = dict(zip(sizes, k.shape, strict=True))
    layout.expect("v_cache", call.v_cache, sizes, device, dense_from=4, dtypes=(k.dtype,))
    _, N, H, D = k.shape
    if not 0 < D <= MAX_HEAD_SIZE:
        raise UnsupportedError(f"`k_cache`: expected a head size of 1 to {MAX_HEAD_SIZE}, got {D}")
    if not N or N % 16:
        raise UnsupportedError(f"`k_cache`: expected blocks of a multiple of 16 keys, got {N}")
    if k.dtype == FP8 and not gpu.reads_fp8:
        raise UnsupportedError(f"`k_cache`: FP8 needs sm_89 or newer, and this is sm_{gpu.arch}")

    dtypes = (torch.bfloat16, torch.float16, FP8) if k.dtype == FP8 else (k.dtype,)
    layout.expect("q", q, {"T": None, "HQ": None, "D": D}, device, dense_from=3, dtypes=dtypes)
    T, HQ, _ = q.shape
    if not (H and HQ) or HQ % H:
        raise ValueError(f"`q`: expected a whole multiple of the cache's {H} heads, got {HQ}")
    layout.expect("out", call.out, {"T": T, "HQ": HQ, "D": D}, device, dense_from=3)
    layout.expect_no_overlap("out", call.out)

    B = layout.check_starts(call.cu_seqlens_q, device, "cu_seqlens_q")
    layout.check_per_row("seq_lens", call.seq_lens, B, device)
    sizes = {"B": B, "width": None}
    layout.expect("block_table", call.block_table, sizes, device, dense_from=2, dtypes=INTEGERS)
    if max(T * HQ, call.block_table.shape[1] * N) > MOST_PAIRS:
        raise UnsupportedError(
            f"`q` and `block_table`: expected at most {MOST_PAIRS} heads of tokens, and as many "
            f"keys a request, got {T * HQ} and {call.block_table.shape[1] * N}"
        )
    if call.sinks is not None:
        layout.expect("sinks", call.sinks, {"HQ": HQ}, device, dense_from=1)
    for name in ("q_scale", "k_scale", "v_scale"):
        _check_scale(name, getattr(call, name), B, H, device)

    size = workspace_size(q, k, call.most_queries, call.splits)
    layout.check_workspace(call.workspace, size, device, "attention.new_workspace")
    return Shape(HQ, H, D, k.dtype, call.window)


def check_options(max_query_len: int, window: int | None, splits: int | None) -> None:
    if max_query_len < 0:
        raise ValueError(f"`max_query_len`: expected 0 or more, got {max_query_len}")
    if window is not None and window < 1:
        raise ValueError(f"`window`: expected 1 key or more, or None for all, got {window}")
    if splits is not None and not 1 <= splits <= MOST_SPLITS:
        raise UnsupportedError(f"`splits`: expected 1 to {MOST_SPLITS}, or None, got {splits}")
    if splits is not None and splits > 1 and max_query_len > FEW_QUERIES:
        raise UnsupportedError(
            f"`splits`: keys are split for up to {FEW_QUERIES} queries a request, and "
            f"`max_query_len` is {max_query_len}. Leave `splits` out"
        )


def _broadcast_strides(scale: Tensor | None) -> tuple[int, ...]:
    pairs = () if scale is None else zip(scale.shape, scale.stride(), strict=True)
    return (0, 0, *(stride if size > 1 else 0 for size, stride in pairs))[-2:]


def kernel_arguments(gpu: Gpu, call: Call, shape: Shape) -> dict[str, Any]:
    """Those that no schedule changes. Each kernel takes the ones that it names."""
    q, k, table = call.q, call.k_cache, call.block_table
    return dict(
        T=len(q),
        B=len(table),
        most_keys=table.shape[1] * k.shape[1],
        pool_size=len(k),
        q_stride=q.stride(0),
        out_stride=call.out.stride(0),
        table_stride=table.stride(0),
        starts_stride=call.cu_seqlens_q.stride(0),
        lengths_stride=call.seq_lens.stride(0),
        window=call.window or MOST_PAIRS,
        # Without the prompts' kernel, the other takes all: a bound that is too low loses nothing.
        most_queries=FEW_QUERIES if call.most_queries > FEW_QUERIES else MOST_PAIRS,
        promised_queries=min(call.most_queries, FEW_QUERIES),
        MOST_PIECES=most_pieces(shape.H, call.splits),
        H=shape.H,
        GROUP=shape.HQ // shape.H,
        D=shape.D,
        WIDTH=padded(shape.D),
        Q_STRIDES=q.stride()[1:],
        OUT_STRIDES=call.out.stride()[1:],
        CACHE=(k.shape[1], table.stride(1), *k.stride(), *call.v_cache.stride()),
        SCALE_STRIDES=sum(map(_broadcast_strides, (call.q_scale, call.k_scale, call.v_scale)), ()),
        SINKS_STRIDE=row_stride(call.sinks),
        OPERAND=tl.float32 if gpu.interpreted else _OPERANDS.get(q.dtype, tl.float16),
        PRECISION=gpu.fp32_products if q.dtype == torch.float32 else "ieee",
    )


def on_cpu(call: Call) -> None:
    v_scale = call.v_factor if call.v_scale is None else call.v_scale
    named = {name: getattr(call, name) for name in ("scale", "sinks", "q_scale", "k_scale", "out")}
    reference.paged_attention(
        *call[:6], max_query_len=call.most_queries, window=call.window, v_scale=v_scale, **named
    )
