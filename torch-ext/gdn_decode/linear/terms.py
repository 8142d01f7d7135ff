"""Reading x and the residual, each of which may come as two terms."""

import triton
import triton.language as tl


@triton.jit
def present(first_ptr: tl.tensor | None, second_ptr: tl.tensor | None) -> tl.tuple:
    found: tl.tuple = ()
    if first_ptr is not None:
        found += (first_ptr,)
    if second_ptr is not None:
        found += (second_ptr,)
    return found


@triton.jit
def rows_of(pointers: tl.tuple, strides: tl.tuple, tokens: tl.tensor) -> tl.tuple:
    found: tl.tuple = ()
    for i in tl.static_range(len(pointers)):
        found += (pointers[i] + tokens.to(tl.int64) * strides[i],)
    return found


@triton.jit
def load_terms(pointers: tl.tuple, offsets: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Their sum in fp32. Without any, 0."""
    total = 0.0
    for i in tl.static_range(len(pointers)):
        total += tl.load(pointers[i] + offsets, live, 0.0).to(tl.float32)
    return total
