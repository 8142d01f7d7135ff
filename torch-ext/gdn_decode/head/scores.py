"""The kernels that score the survivors from the original weights, and pick the best.

A key is an int64 that sorts as results must: a score's ordinal, then the id reversed. Its last
bits name the scorer, the program that made it.
"""

import triton
import triton.language as tl

from ..overlap import await_previous_kernel
from .scratch import ID_BITS, SCORER_BITS, float_of, ordinal_of, part_of

_NO_KEY = tl.constexpr(-(2**63))
_LAST_ID = tl.constexpr((1 << ID_BITS.value) - 1)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # whose bf16 products are wrong


@triton.jit(do_not_specialize=["bias_ptr", "B", "bias_stride"])
def gdn_decode_head_score_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor | None,
    scratch_ptr: tl.tensor,
    B: tl.int32,
    x_stride: tl.int64,
    bias_stride: tl.int64,
    C: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    SCORERS: tl.constexpr,
    TURN: tl.constexpr,
    DEPTH: tl.constexpr,
    SCRATCH: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """score = x weight[survivors]^T + bias;  best = the largest of a scorer's keys

    x [B, C]    weight [V, C]    bias [B, V]

    The scorers take turns of TURN survivors, however many there are. All scores are summed in one
    order, so equal rows tie.
    """
    if DEPENDENT_LAUNCH:
        await_previous_kernel()
    TOKENS: tl.constexpr = SCRATCH.lanes
    scorer, count = tl.program_id(0), tl.load(scratch_ptr)
    token, column = tl.arange(0, TOKENS)[:, None], tl.arange(0, DEPTH)
    keys_ptr = part_of(scratch_ptr, SCRATCH.tokens, tl.int64) + token * SCRATCH.rows
    best = tl.full((TOKENS, TURN), _NO_KEY, tl.int64)
    for first in range(scorer * TURN, count, SCORERS * TURN):
        place = first + tl.arange(0, TURN)[None, :]
        row = tl.load(scratch_ptr + SCRATCH.survivors + place, place < count, 0)
        keepers = tl.load(scratch_ptr + SCRATCH.survivors + SCRATCH.rows + place, place < count, 0)
        rows_ptr = weight_ptr + row.to(tl.int64) * WEIGHT_STRIDE + column[:, None]
        scores = tl.zeros((TOKENS, TURN), tl.float32)
        for start in range(0, C, DEPTH):
            inside = column < C - start
            given = (token < B) & inside[None, :]
            x = tl.load(x_ptr + token.to(tl.int64) * x_stride + start + column[None, :], given, 0.0)
            weights = tl.load(rows_ptr + start, inside[:, None], 0.0)
            if _INTERPRETED:
                x, weights = x.to(tl.float32), weights.to(tl.float32)
            scores = tl.dot(x, weights, scores)
        # Only a token's own survivors count for it, so that no draft depends on its batch.
        is_kept = (keepers >> token & 1) == 1
        if bias_ptr is not None:
            scores += tl.load(bias_ptr + token.to(tl.int64) * bias_stride + row, is_kept)
        keys = ordinal_of(scores).to(tl.int64) << 32 | (row ^ _LAST_ID) << SCORER_BITS | scorer
        keys = tl.where(is_kept, keys, _NO_KEY)
        tl.store(keys_ptr + place, keys, token < B)
        best = tl.maximum(best, keys)
    bests_ptr = part_of(scratch_ptr, SCRATCH.bests, tl.int64) + token * SCORERS + scorer
    tl.store(bests_ptr, tl.max(best, 1)[:, None], token < B)


@triton.jit(do_not_specialize=["values_ptr", "ids_ptr", "k"])
def gdn_decode_head_pick_kernel(
    values_ptr: tl.tensor | None,
    ids_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    k: tl.int32,
    SCORERS: tl.constexpr,
    TURN: tl.constexpr,
    MOST_TURNS: tl.constexpr,
    SCRATCH: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """values, ids = the k largest keys, best first

    values, ids [B, k]. A program takes a token, and k times the largest of the scorers' bests,
    which gives way to that scorer's next.
    """
    if DEPENDENT_LAUNCH:
        await_previous_kernel()
    token, count = tl.program_id(0), tl.load(scratch_ptr)
    keys_ptr = part_of(scratch_ptr, SCRATCH.tokens, tl.int64) + token * SCRATCH.rows
    bests_ptr = part_of(scratch_ptr, SCRATCH.bests, tl.int64) + token * SCORERS
    bests = tl.load(bests_ptr + tl.arange(0, SCORERS))
    own = tl.arange(0, MOST_TURNS * TURN)
    own = own // TURN * SCORERS * TURN + own % TURN
    for rank in range(k):
        best = tl.max(bests)
        if values_ptr is not None:
            tl.store(values_ptr + token * k + rank, float_of((best >> 32).to(tl.int32)))
        tl.store(ids_ptr + token * k + rank, (best >> SCORER_BITS & _LAST_ID) ^ _LAST_ID)
        place = own + (best & (SCORERS - 1)).to(tl.int32) * TURN
        keys = tl.load(keys_ptr + place, place < tl.cdiv(count, TURN) * TURN, _NO_KEY)
        bests = tl.where(bests == best, tl.max(tl.where(keys < best, keys, _NO_KEY)), bests)
