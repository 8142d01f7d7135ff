"""Lets a kernel start while the one before it ends."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_previous_kernel() -> None:
    """With a dependent launch, return once the kernel before this one has finished."""
    gdc_wait()
    # Never before the wait: the next kernel may assume that only this one is still running.
    gdc_launch_dependents()


@triton.jit
def await_previous_and_keep_next_out() -> None:
    """The same, for a kernel with much shared memory. The next one starts only once it has ended.

    A processor takes that memory from its L1 cache, and returns it only when it is idle. Kernels
    that overlap would keep it busy, and our projections are a quarter slower with so small a cache.
    """
    gdc_wait()


@triton.jit
def prefetch(base_ptr: tl.tensor, piece: tl.tensor, BYTES: tl.constexpr, wanted: tl.tensor) -> None:
    """Start to fetch an aligned piece into the L2 cache, on sm_90 or newer.

    That cache is coherent, so this is sound even while another kernel writes the piece.
    """
    address = base_ptr.to(tl.int64) + piece * BYTES
    tl.inline_asm_elementwise(
        """{
        .reg .pred asks;
        mov.u32 $0, %tid.x;
        setp.lt.u32 asks, $0, $3;
        @asks cp.async.bulk.prefetch.L2.global [$1], $2;
        }""",
        "=&r,l,r,r",
        [address, tl.full([], BYTES, tl.int32), wanted.to(tl.int32)],  # one thread asks, or none
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def prefetch_lines(pointers: tl.tensor) -> None:
    """The same for the cache line around each address."""
    tl.inline_asm_elementwise(
        "{ prefetch.global.L2 [$1]; mov.u32 $0, 0; }",
        "=r,l",
        [pointers.to(tl.int64)],
        tl.int32,
        is_pure=False,
        pack=1,
    )
