"""A call's arguments, and their checks."""

from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from .. import layout
from ..layout import UnsupportedError
from ..schedule import Gpu
from .schedules import MOST_TOKENS

FP8, BLOCK = torch.float8_e4m3fn, 128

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


def check(call: Call, gpu: Gpu) -> None:
    x, weight, device = call.x, call.weight, call.x.device
    layout.expect("x", x, {"T": None, "K": None}, device, dense_from=1, dtypes=layout.HALVES)
    (T, K), own = x.shape, (x.dtype,)
    if T > MOST_TOKENS:
        raise UnsupportedError(f"`x`: expected at most {MOST_TOKENS} tokens, got {T}")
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
    if not all(t.ndim == 2 and len(t) <= MOST_TOKENS and t.numel() for t in (one, other)):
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
