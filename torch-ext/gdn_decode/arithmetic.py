"""Rounding and matrix products that come out the same in Triton's interpreter as on a GPU."""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOG2_E = tl.constexpr(1.4426950408889634)  # e^x is exp2(x * LOG2_E)


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if _INTERPRETED and dtype == tl.bfloat16:  # it would truncate, and a state adds that up
        bits = x.to(tl.uint32, bitcast=True)
        nearest = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.uint16)
        return tl.where(x == x, nearest, 0x7FC0).to(tl.uint16).to(dtype, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def product(x: tl.tensor, y: tl.tensor, total: tl.tensor | None = None) -> tl.tensor:
    """total + x @ y on the tensor cores, accumulated in fp32."""
    if _INTERPRETED:  # its bf16 products are wrong
        return tl.dot(x.to(tl.float32), y.to(tl.float32), total, input_precision="ieee")
    elif x.dtype == tl.float32:
        return tl.dot(x, y, total, input_precision="bf16x6")
    else:
        return tl.dot(x, y, total)
