"""The third kernel: for token t, its TOP experts e(s), and ROWS of the C outputs,

    share         = softmax over s of the logits of e(s)
    out[t]        = sum over s of share[s] * (w2[e(s)] hidden[t, s] + w2_bias[e(s)])
    shared_out[t] = shared_share[t] * (shared_w2 hidden[t, TOP] + shared_w2_bias)

It can start only when all of the second kernel has seen the first one end. So it reads the ranks,
and the weights that they name, before it waits for `hidden`.
"""

import triton
import triton.language as tl

from ..overlap import await_previous_kernel
from . import matrix, ranks


@triton.jit
def _all_products(
    first: tl.tuple,
    weight_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    expert: tl.tensor,
    rows: tl.tensor,
    M: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """Given the first chunk."""
    sums = matrix.products(first, matrix.load_vector(hidden_ptr, 0, M, CHUNK))
    for start in range(CHUNK, M.columns, CHUNK):
        chunk = matrix.load_chunk(weight_ptr, scale_ptr, expert, rows, start, M, CHUNK)
        sums += matrix.products(chunk, matrix.load_vector(hidden_ptr, start, M, CHUNK))
    return sums


@triton.jit(do_not_specialize=["T", "out_stride", "shared_out_stride"])
def gdn_decode_moe_down_kernel(
    w2_ptr: tl.tensor,
    w2_scale_ptr: tl.tensor,
    w2_bias_ptr: tl.tensor,
    shared_w2_ptr: tl.tensor,
    shared_w2_scale_ptr: tl.tensor,
    shared_w2_bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    shared_out_ptr: tl.tensor,
    workspace_ptr: tl.tensor,
    T: tl.tensor,
    out_stride: tl.tensor,
    shared_out_stride: tl.tensor,
    E: tl.constexpr,
    TOP: tl.constexpr,
    W2: tl.constexpr,
    SHARED_W2: tl.constexpr,
    IS_GATED: tl.constexpr,
    SCRATCH: tl.constexpr,
    LOGIT: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    EARLY: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    token = (tl.program_id(0) % T).to(tl.int64)
    wanted = tl.program_id(0) // T * ROWS + tl.arange(0, ROWS)
    rows = tl.minimum(wanted, W2.rows - 1)
    scratch_ptr = workspace_ptr + token * SCRATCH.size
    hidden_ptr = scratch_ptr + SCRATCH.hidden

    # Past the L1 cache, which before the wait may still hold an earlier call's scratch.
    every = ranks.load_all(scratch_ptr, E, LOGIT, ".cg")
    rank = tl.max(every)
    is_padding, top = rank == ranks.lowest(rank), ranks.logit_of(rank)
    shared_share = 1.0
    if IS_GATED:
        shared_share = tl.load(scratch_ptr + SCRATCH.shared_share, cache_modifier=".cg")
    experts, shares, firsts, total = (), (), (), 0.0  # type: tuple, tuple, tuple, tl.tensor
    for slot in tl.static_range(TOP):
        if slot > 0:
            rank = ranks.after(rank, every)
        experts += (tl.where(is_padding, 0, ranks.expert_of(rank)),)
        shares += (tl.exp(ranks.logit_of(rank) - top),)
        total += shares[slot]
        if slot < EARLY:
            firsts += (matrix.load_chunk(w2_ptr, w2_scale_ptr, experts[slot], rows, 0, W2, CHUNK),)
    if shared_w2_ptr is not None:
        shared = matrix.load_chunk(shared_w2_ptr, shared_w2_scale_ptr, 0, rows, 0, SHARED_W2, CHUNK)
    if DEPENDENT_LAUNCH:
        await_previous_kernel()

    sums, biases = tl.zeros([ROWS, CHUNK // W2.group], tl.float32), tl.zeros([ROWS], tl.float32)
    for slot in tl.static_range(TOP):
        if slot >= EARLY:
            firsts += (matrix.load_chunk(w2_ptr, w2_scale_ptr, experts[slot], rows, 0, W2, CHUNK),)
        sums += shares[slot] * _all_products(
            firsts[slot], w2_ptr, w2_scale_ptr, hidden_ptr + slot * W2.columns, experts[slot], rows,
            W2, CHUNK,
        )  # fmt: skip
        if w2_bias_ptr is not None:
            biases += shares[slot] * matrix.bias_of(w2_bias_ptr, experts[slot], rows, W2)
    if shared_w2_ptr is not None:
        shared_sums = _all_products(
            shared, shared_w2_ptr, shared_w2_scale_ptr, hidden_ptr + TOP * W2.columns, 0, rows,
            SHARED_W2, CHUNK,
        )  # fmt: skip
    out = (tl.sum(sums, 1) + biases) / total
    if shared_w2_ptr is not None:
        extra = tl.sum(shared_sums, 1)
        if shared_w2_bias_ptr is not None:
            extra += matrix.bias_of(shared_w2_bias_ptr, 0, rows, SHARED_W2)
        extra *= shared_share
        if shared_out_ptr is None:
            out += extra
        else:
            shared_out_ptr += token * shared_out_stride
            tl.store(shared_out_ptr + wanted, tl.where(is_padding, 0.0, extra), wanted < W2.rows)
    tl.store(
        out_ptr + token * out_stride + wanted, tl.where(is_padding, 0.0, out), wanted < W2.rows
    )
