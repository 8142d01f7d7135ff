"""A rank is an integer that orders a token's experts by logit, and ties by the lower index.

It holds the logit's bits above the index. A 16-bit logit leaves room for that in an int32, so that
each next expert costs one integer maximum. An fp32 logit takes an int64.
"""

import triton
import triton.language as tl

INDEX = tl.constexpr(8191)  # the bits that an fp16 leaves free in an fp32


@triton.jit
def ranks_in(scratch_ptr: tl.tensor, LOGIT: tl.constexpr) -> tl.tensor:
    return scratch_ptr.to(tl.pointer_type(tl.int64 if tl.float32 == LOGIT else tl.int32))


@triton.jit
def lowest(rank: tl.tensor) -> tl.tensor:
    """Below any expert's. A padded token has it for all."""
    return tl.full([], -(1 << rank.dtype.primitive_bitwidth - 1), rank.dtype)


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    """Between a float's bits and an integer that sorts like it, both ways."""
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def rank_of(logit: tl.tensor, expert: tl.tensor, LOGIT: tl.constexpr) -> tl.tensor:
    """After rounding to LOGIT. A NaN comes first."""
    if tl.float16 == LOGIT:
        logit = logit.to(tl.float16).to(tl.float32)
    bits = logit.to(tl.int32, bitcast=True)
    if tl.bfloat16 == LOGIT:  # to nearest even, where the interpreter's cast would truncate
        bits = (bits + 0x7FFF + (bits >> 16 & 1)) & -65536
    bits = tl.where(logit != logit, 0x7FC00000, tl.where(bits << 1 == 0, 0, bits))  # -0 ties with 0
    if tl.float32 == LOGIT:
        return _ordered(bits).to(tl.int64) << 32 | (expert ^ INDEX)
    else:
        return _ordered(bits) & (-1 - INDEX) | (expert ^ INDEX)


@triton.jit
def expert_of(rank: tl.tensor) -> tl.tensor:
    return (rank & INDEX ^ INDEX).to(tl.int64)


@triton.jit
def logit_of(rank: tl.tensor) -> tl.tensor:
    if rank.dtype == tl.int64:
        return _ordered((rank >> 32).to(tl.int32)).to(tl.float32, bitcast=True)
    else:
        return (_ordered(rank) & (-1 - INDEX)).to(tl.float32, bitcast=True)


@triton.jit
def load_all(
    scratch_ptr: tl.tensor, E: tl.constexpr, LOGIT: tl.constexpr, CACHE: tl.constexpr
) -> tl.tensor:
    experts = tl.arange(0, triton.next_power_of_2(E))
    ranks = tl.load(ranks_in(scratch_ptr, LOGIT) + experts, experts < E, cache_modifier=CACHE)
    return tl.where(experts < E, ranks, lowest(ranks))


@triton.jit
def after(rank: tl.tensor, ranks: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(ranks < rank, ranks, lowest(ranks)))
