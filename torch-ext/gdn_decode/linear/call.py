"""A call's arguments, and their checks."""

from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import layout
from ..layout import UnsupportedError, row_stride
from ..schedule import Gpu

FP8 = torch.float8_e4m3fn
BLOCK = 128  # FP8 weights have one scale for each square of this side

MOST_TOKENS, MOST_BATCHED = 16, 64
_MOST_ROWS = _MOST_COLUMNS = 2**30


class Call(NamedTuple):
    x: Tensor
    x_addend: Tensor | None
    weight: Tensor
    weight_scale: Tensor | None
    norm_weight: Tensor | None
    residual: Tensor | None
    residual_addend: Tensor | None
    out: Tensor
    side_weight: Tensor | None
    side_out: Tensor | None
    workspace: Tensor | None
    norm_eps: float
    activation: str | None
    prefetch_weights: bool


def _check_scale(scale: Tensor | None, weight: Tensor, gpu: Gpu) -> None:
    if (scale is None) == (weight.dtype == FP8):
        raise UnsupportedError(
            "`weight_scale`: expected scales for FP8 weights and for no others, got "
            f"{'none' if scale is None else 'some'} for {weight.dtype}"
        )
    if scale is None:
        return
    if not gpu.reads_fp8:
        raise UnsupportedError(f"`weight`: FP8 needs sm_89 or newer, and this is sm_{gpu.arch}")
    N, K = weight.shape
    if K % BLOCK:
        raise UnsupportedError(f"`weight`: with FP8, expected K to divide by {BLOCK}, got {K}")
    sizes: dict[str, int | None] = {"ceil(N / 128)": -(-N // BLOCK), "K / 128": K // BLOCK}
    layout.expect(
        "weight_scale", scale, sizes, weight.device, dense_from=2, dtypes=(torch.float32,)
    )


def check(call: Call, gpu: Gpu, most_tokens: int) -> None:
    x, weight, device = call.x, call.weight, call.x.device
    layout.expect("x", x, {"T": None, "K": None}, device, dense_from=1, dtypes=layout.HALVES)
    (T, K), own = x.shape, (x.dtype,)
    if most_tokens < T:
        remedy = f". `batched=True` takes {MOST_BATCHED}" * (T <= MOST_BATCHED)
        raise UnsupportedError(f"`x`: expected at most {most_tokens} tokens, got {T}{remedy}")
    layout.expect("weight", weight, {"N": None, "K": K}, device, dense_from=1, dtypes=(*own, FP8))
    if not (0 < len(weight) <= _MOST_ROWS and 0 < K <= _MOST_COLUMNS):
        raise UnsupportedError(f"`weight`: expected sides of 1 to 2^30, got {list(weight.shape)}")
    _check_scale(call.weight_scale, weight, gpu)
    if call.activation not in (None, "silu_mul"):
        raise UnsupportedError(
            f"`activation`: expected None or 'silu_mul', got {call.activation!r}"
        )
    if call.activation and len(weight) % 2:
        raise ValueError(f"`weight`: with 'silu_mul', expected an even N, got {len(weight)}")
    if call.x_addend is not None:
        layout.expect("x_addend", call.x_addend, {"T": T, "K": K}, device, dense_from=1, dtypes=own)
    if call.norm_weight is not None:
        layout.expect("norm_weight", call.norm_weight, {"K": K}, device, dense_from=0)
    outputs: dict[str, int | None] = {"T": T}
    outputs |= {"N / 2": len(weight) // 2} if call.activation else {"N": len(weight)}
    layout.check_out(call.out, outputs, device)
    if call.residual_addend is not None and call.residual is None:
        raise ValueError("`residual_addend`: expected a `residual` beside it, got none")
    for name in ("residual", "residual_addend"):
        if (given := getattr(call, name)) is not None:
            layout.expect(name, given, outputs, device, dense_from=1)
    if side := layout.both_or_neither("`side_weight`, `side_out`", call.side_weight, call.side_out):
        layout.expect("side_weight", side[0], {"M": None, "K": K}, device, dense_from=1, dtypes=own)
        layout.expect("side_out", side[1], {"T": T, "M": len(side[0])}, device, dense_from=1)
        layout.expect_no_overlap("side_out", side[1])


def _share_memory(one: Tensor, other: Tensor) -> bool:
    """For two with dense rows. Any others pass here, so that `check` can name their fault."""
    if one.untyped_storage().data_ptr() != other.untyped_storage().data_ptr():
        return False
    if not all(t.ndim == 2 and len(t) <= MOST_BATCHED and t.numel() for t in (one, other)):
        return False
    spans = ([(row.data_ptr(), row.data_ptr() + row.nbytes) for row in t] for t in (one, other))
    return any(a[0] < b[1] and b[0] < a[1] for a, b in product(*spans))


def check_addresses(call: Call) -> None:
    """Some programs write while others read. Unlike `check`, this runs at every call."""
    for written in ("out", "side_out"):
        if (out := getattr(call, written)) is None:
            continue
        for name in ("x", "x_addend", "residual", "residual_addend", "side_out"):
            if name == written or (other := getattr(call, name)) is None:
                continue
            may_be_it = written == "out" and name.startswith("residual")
            is_it = may_be_it and (other is out or other.is_set_to(out))
            if not is_it and _share_memory(out, other):
                unless = ", unless it is that very tensor" * may_be_it
                raise ValueError(f"`{written}`: expected no memory in common with `{name}`{unless}")


def kernel_arguments(call: Call) -> dict[str, Any]:
    """Those that no schedule changes."""
    scale_strides = (0, 0) if call.weight_scale is None else call.weight_scale.stride()
    return dict(
        T=len(call.x),
        N=call.out.shape[1],
        side_rows=0 if call.side_weight is None else len(call.side_weight),
        x_stride=row_stride(call.x),
        x_addend_stride=row_stride(call.x_addend),
        residual_stride=row_stride(call.residual),
        residual_addend_stride=row_stride(call.residual_addend),
        out_stride=row_stride(call.out),
        side_stride=row_stride(call.side_out),
        K=call.x.shape[1],
        STRIDES=(row_stride(call.weight), *scale_strides),
        SIDE_STRIDES=(row_stride(call.side_weight),),
        IS_GATED=bool(call.activation),
    )
