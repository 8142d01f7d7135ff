"""The second launch: all that a chunk can work out without the state."""

import triton
import triton.language as tl

from ..arithmetic import LOG2_E, product, rounded
from ..delta_rule.recurrence import gates, state_decay
from .chunks import CHUNK, counter_at, find_chunk
from .conv import TABLES

# A token that decays faster leaves nothing either, and would round away its neighbours' g.
_FASTEST_DECAY = tl.constexpr(-32.0)
_BLOCK = tl.constexpr(16)  # the rows that one warp holds


@triton.jit
def _doubled(inverse: tl.tensor, negated: tl.tensor, is_below: tl.tensor) -> tl.tensor:
    """From the inverses of diagonal blocks to those of blocks twice the size.

    The inverse of [[A, 0], [B, C]] has -C^-1 B A^-1 below its diagonal. No entry exceeds 1.
    """
    blocks = inverse.to(negated.dtype)
    below = tl.where(is_below, product(blocks, negated), 0.0)
    return product(below.to(negated.dtype), blocks, inverse)


@triton.jit
def _invert(lower: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """(I + lower)^-1. Each warp inverts its own diagonal block, before they join them."""
    BLOCKS: tl.constexpr = CHUNK // _BLOCK
    block, negated = tl.arange(0, BLOCKS), (-lower).to(dtype)
    is_diagonal = block[:, None, None, None] == block[None, None, :, None]
    in_blocks = tl.reshape(-lower, (BLOCKS, _BLOCK, BLOCKS, _BLOCK))
    own = tl.sum(tl.where(is_diagonal, in_blocks, 0.0), 2)
    apart = tl.arange(0, _BLOCK)[None, :, None] ^ tl.arange(0, _BLOCK)[None, None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, own, 0.0))
    for level in tl.static_range(1, 4):
        inverse = _doubled(inverse, own.to(dtype), apart >> level == 1)

    block = tl.arange(0, CHUNK) // _BLOCK
    inverse = tl.reshape(tl.where(is_diagonal, inverse[:, :, None, :], 0.0), (CHUNK, CHUNK))
    # Both have zeros there. This keeps the layout of a product, which Triton would leave.
    inverse = tl.where(block[:, None] < block[None, :], negated, inverse.to(dtype)).to(tl.float32)
    for level in tl.static_range(2):
        inverse = _doubled(inverse, negated, (block[:, None] ^ block[None, :]) >> level == 1)
    return inverse


@triton.jit
def _add_g_alone(
    g: tl.tensor, beta: tl.tensor, next_g: tl.tensor, next_beta: tl.tensor
) -> tl.tuple:
    return g + next_g, next_beta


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
        a = tl.load(a_ptr + (first + token) * a_stride + head, real, other=0.0)
        b = tl.load(b_ptr + (first + token) * b_stride + head, real, other=0.0)
        A_log, dt_bias = tl.load(A_log_ptr + head), tl.load(dt_bias_ptr + head)
        k = tl.load(keys_ptr + SCRATCH[2], i < rows, other=0.0)
        q = tl.load(keys_ptr, i < rows, other=0.0)
        g, beta = gates(a, b, A_log, dt_bias)
        g = tl.where(real, tl.where(g < _FASTEST_DECAY, _FASTEST_DECAY, g), 0.0)
        # Beta comes along, or each thread would work out that of all its columns by itself.
        summed, beta = tl.associative_scan((g, beta), 0, _add_g_alone)
        total = tl.sum(tl.where(token == CHUNK - 1, summed, 0.0))

        decays = tl.where(j <= i, tl.exp2((summed[:, None] - summed[None, :]) * LOG2_E), 0.0)
        lower = tl.where(j < i, product(k, tl.trans(k)) * beta[None, :] * decays, 0.0)
        scores = rounded(product(q, tl.trans(k)) * beta[None, :] * decays, dtype)
        row_ptr += head * CHUNK + j
        tl.store(row_ptr + SCRATCH[5], scores, i < rows)
        inverse = _invert(lower, tl.float32 if dtype == tl.float32 else tl.float16)

        tl.store(row_ptr + SCRATCH[4], rounded(inverse, dtype), i < rows)
        decays_ptr = (workspace_ptr + SCRATCH[6] + token * SCRATCH[7]).to(
            tl.pointer_type(tl.float32)
        )
        tl.store(decays_ptr + 2 * head, state_decay(summed), real)
        tl.store(decays_ptr + 2 * head + 1, tl.exp(total - summed) * beta, real)
        tl.store(counter_at(workspace_ptr, head, SCRATCH), 0)
