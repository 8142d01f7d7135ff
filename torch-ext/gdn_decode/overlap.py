"""Lets a kernel start while the one before it ends."""

import triton
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_previous_kernel() -> None:
    """With a dependent launch, return once the kernel before this one has finished."""
    gdc_wait()
    # Never before the wait: the next kernel may assume that only this one is still running.
    gdc_launch_dependents()
