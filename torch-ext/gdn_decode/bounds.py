"""Indices and lengths live on the GPU, where no Python check sees them, so kernels cut them."""

import triton
import triton.language as tl


@triton.jit
def within(x: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    """As an int32. The cast comes last, or an int64 could wrap back into any range."""
    return tl.minimum(tl.maximum(x, least), most).to(tl.int32)


@triton.jit
def is_below(x: tl.tensor, end: tl.tensor) -> tl.tensor:
    """0 <= x < end, for an int32 and an `end` of 0 or more. Unsigned, that is one comparison."""
    return x.to(tl.uint32) < tl.cast(end, tl.uint32)
