"""The split layout of half reads: a row of K fp32 values as K high halves, then K low ones.

A high half is the value rounded to bf16, ties away from zero. The low half is what that rounding
left, as a signed number. (Ties to even would give two values the same pair.)
"""

import triton
import triton.language as tl


@triton.jit
def store_split(
    row_ptr: tl.tensor, mask: tl.tensor, columns: tl.tensor, K: tl.constexpr, values: tl.tensor
) -> None:
    """`row_ptr` points to 16-bit integers. The rounding would carry some NaNs over into zero."""
    bits = tl.where(values == values, values.to(tl.int32, bitcast=True), 0x7FC00000)
    tl.store(row_ptr + columns, ((bits + 0x8000) >> 16).to(tl.int16), mask)
    tl.store(row_ptr + K + columns, bits.to(tl.int16), mask)


@triton.jit
def joined(high: tl.tensor, low: tl.tensor) -> tl.tensor:
    return ((high.to(tl.int32) << 16) + low.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def load_joined(
    row_ptr: tl.tensor, mask: tl.tensor, columns: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    high = tl.load(row_ptr + columns, mask, other=0)
    return joined(high, tl.load(row_ptr + K + columns, mask, other=0))
