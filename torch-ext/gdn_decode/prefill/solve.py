"""The second launch: all that a chunk can work out without the state."""

import triton
import triton.language as tl

from ..delta_rule.recurrence import gates, state_decay
from .chunks import CHUNK, find_chunk, product, rounded
from .conv import TABLES

# A token that decays faster leaves nothing either, and would round away its neighbours' g.
_FASTEST_DECAY = tl.constexpr(-32.0)


@triton.jit
def _invert(lower: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """(I + lower)^-1, from diagonal blocks that double in size.

    The inverse of [[A, 0], [B, C]] has -C^-1 B A^-1 below its diagonal. No entry exceeds 1.
    """
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -lower, 0.0))
    negated = (-lower).to(dtype)
    for level in tl.static_range(1, 6):
        blocks = inverse.to(dtype)
        below = tl.where((i ^ j) >> level == 1, product(blocks, negated), 0.0)
        inverse = product(below.to(dtype), blocks, inverse)
    return inverse


@triton.jit(
    do_not_specialize=[
        *(*TABLES, "a_ptr", "b_ptr", "A_log_ptr", "dt_bias_ptr", "a_stride", "b_stride")
    ]
)
def gdn_decode_prefill_solve_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    A_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    workspace_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor,
    checkpoint_offsets_ptr: tl.tensor,
    starts_stride: tl.int64,
    offsets_stride: tl.int64,
    has_checkpoints: tl.int32,
    tokens: tl.int32,
    sequences: tl.int32,
    a_stride: tl.int64,
    b_stride: tl.int64,
    H: tl.constexpr,
    HV: tl.constexpr,
    SCRATCH: tl.constexpr,
) -> None:
    """With G the running sum of g in a chunk, and W[i, j] = exp(G[i] - G[j]) beta[j] for j <= i:

        inverse = (I + strictly lower(k k^T * W))^-1     scores = q k^T * W
        decays = exp(G), W[last]

    a, b [T, HV]    A_log, dt_bias [HV]    q, k [CHUNK, K]    inverse, scores [CHUNK, CHUNK]

    A program takes one value head in one chunk. With beta on the right, the inverse has a diagonal
    of ones, which rounding leaves alone.
    """
    K: tl.constexpr = SCRATCH[0]
    dtype: tl.constexpr = workspace_ptr.dtype.element_ty
    head = tl.program_id(0) % HV
    tables: tl.tuple = cu_seqlens_ptr, starts_stride, checkpoint_offsets_ptr, offsets_stride
    tables += has_checkpoints, tokens
    _, _, first, rows = find_chunk(tl.program_id(0) // HV, sequences, tables)
    if rows > 0:
        tl.debug_barrier()  # or ptxas may fear divergence, and serialise the products
        token = tl.arange(0, CHUNK)
        real, i, j = token < rows, token[:, None], token[None, :]
        workspace_ptr += first.to(tl.int64) * SCRATCH[7]
        row_ptr = workspace_ptr + i * SCRATCH[7]
        keys_ptr = row_ptr + head // (HV // H) * K + tl.arange(0, K)[None, :]
        k = tl.load(keys_ptr + SCRATCH[2], i < rows, other=0.0)
        q = tl.load(keys_ptr, i < rows, other=0.0)
        a = tl.load(a_ptr + (first + token) * a_stride + head, real, other=0.0)
        b = tl.load(b_ptr + (first + token) * b_stride + head, real, other=0.0)
        g, beta = gates(a, b, tl.load(A_log_ptr + head), tl.load(dt_bias_ptr + head))
        g = tl.where(real, tl.where(g < _FASTEST_DECAY, _FASTEST_DECAY, g), 0.0)
        summed = tl.cumsum(g)
        total = tl.sum(tl.where(token == CHUNK - 1, summed, 0.0))

        decays_ptr = (workspace_ptr + SCRATCH[6] + token * SCRATCH[7]).to(
            tl.pointer_type(tl.float32)
        )
        tl.store(decays_ptr + 2 * head, state_decay(summed), real)
        tl.store(decays_ptr + 2 * head + 1, tl.exp(total - summed) * beta, real)

        weights = tl.where(j <= i, tl.exp(summed[:, None] - summed[None, :]) * beta[None, :], 0.0)
        scores = product(q, tl.trans(k)) * weights
        lower = tl.where(j < i, product(k, tl.trans(k)) * weights, 0.0)
        row_ptr += head * CHUNK + j
        tl.store(row_ptr + SCRATCH[5], rounded(scores, dtype), i < rows)
        inverse = _invert(lower, tl.float32 if dtype == tl.float32 else tl.float16)
        tl.store(row_ptr + SCRATCH[4], rounded(inverse, dtype), i < rows)
