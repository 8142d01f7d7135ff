"""Indices and lengths live on the GPU, where no Python check sees them, so kernels cut them."""

import triton
import triton.language as tl


@triton.jit
def within(x: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    """As an int32. The cast comes last, or an int64 could wrap back into any range."""
    return tl.minimum(tl.maximum(x, least), most).to(tl.int32)
