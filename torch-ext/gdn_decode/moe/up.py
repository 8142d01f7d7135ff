"""The second kernel: for token t, with x [C], its s-th expert e, and UNITS of the inner units,

    gate, up     = w13[e] x + w13_bias[e]
    hidden[t, s] = silu(gate) * up

or GPT-OSS's activation. The shared expert comes after the chosen ones. Each program finds its
expert from the ranks, which saves a launch.
"""

import triton
import triton.language as tl

from ..overlap import await_previous_kernel
from . import matrix, ranks
from .reference import OAI_LIMIT, OAI_SLOPE

LIMIT, SLOPE = tl.constexpr(OAI_LIMIT), tl.constexpr(OAI_SLOPE)


@triton.jit
def _activated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        return up * gate * tl.sigmoid(gate)
    else:
        gate = tl.where(gate > LIMIT, LIMIT, gate)  # keeps a NaN, unlike a minimum
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        return (up + 1) * gate * tl.sigmoid(gate * SLOPE)


@triton.jit
def _store_units(
    hidden_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    expert: tl.tensor,
    wanted: tl.tensor,
    M: tl.constexpr,
    ORDER: tl.constexpr,
    ACTIVATION: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    units = tl.minimum(wanted, M.rows // 2 - 1)
    rows = units + units // ORDER.run * ORDER.run
    gates = tl.zeros([units.shape[0], CHUNK // M.group], tl.float32)
    ups = gates
    for start in range(0, M.columns, CHUNK):
        gate = matrix.load_chunk(weight_ptr, scale_ptr, expert, rows + ORDER.gate, start, M, CHUNK)
        up = matrix.load_chunk(weight_ptr, scale_ptr, expert, rows + ORDER.up, start, M, CHUNK)
        x = matrix.load_vector(x_ptr, start, M, CHUNK)
        gates += matrix.products(gate, x)
        ups += matrix.products(up, x)
    gates, ups = tl.split(tl.sum(tl.join(gates, ups), 1))
    if bias_ptr is not None:
        gates += matrix.bias_of(bias_ptr, expert, rows + ORDER.gate, M)
        ups += matrix.bias_of(bias_ptr, expert, rows + ORDER.up, M)
    tl.store(hidden_ptr + wanted, _activated(gates, ups, ACTIVATION), wanted < M.rows // 2)


@triton.jit(do_not_specialize=["T"])
def gdn_decode_moe_up_kernel(
    x_ptr: tl.tensor,
    w13_ptr: tl.tensor,
    w13_scale_ptr: tl.tensor,
    w13_bias_ptr: tl.tensor,
    shared_w13_ptr: tl.tensor,
    shared_w13_scale_ptr: tl.tensor,
    shared_w13_bias_ptr: tl.tensor,
    workspace_ptr: tl.tensor,
    T: tl.tensor,
    x_stride: tl.tensor,
    E: tl.constexpr,
    TOP: tl.constexpr,
    SLOTS: tl.constexpr,
    W13: tl.constexpr,
    ORDER: tl.constexpr,
    SHARED_W13: tl.constexpr,
    SHARED_ORDER: tl.constexpr,
    SCRATCH: tl.constexpr,
    LOGIT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    UNITS: tl.constexpr,
    CHUNK: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    # All tokens take a tile at the same time, so those with the same expert share one fetch.
    tile, slot = tl.program_id(0) // (T * SLOTS), tl.program_id(0) % SLOTS
    token = (tl.program_id(0) // SLOTS % T).to(tl.int64)
    INNER: tl.constexpr = W13.rows // 2
    units = tile * UNITS + tl.arange(0, UNITS)
    x_ptr += token * x_stride
    scratch_ptr = workspace_ptr + token * SCRATCH.size
    hidden_ptr = scratch_ptr + SCRATCH.hidden + tl.minimum(slot, TOP) * INNER
    if DEPENDENT_LAUNCH:
        await_previous_kernel()

    every = ranks.load_all(scratch_ptr, E, LOGIT, "")
    rank = tl.max(every)
    if rank == ranks.lowest(rank):
        return
    if slot < TOP:
        for _ in range(slot):
            rank = ranks.after(rank, every)
        _store_units(
            hidden_ptr, x_ptr, w13_ptr, w13_scale_ptr, w13_bias_ptr, ranks.expert_of(rank), units,
            W13, ORDER, ACTIVATION, CHUNK,
        )  # fmt: skip
    elif shared_w13_ptr is not None:
        units += (slot - TOP) * tl.cdiv(INNER, UNITS) * UNITS  # a larger one takes several slots
        _store_units(
            hidden_ptr, x_ptr, shared_w13_ptr, shared_w13_scale_ptr, shared_w13_bias_ptr, 0, units,
            SHARED_W13, SHARED_ORDER, ACTIVATION, CHUNK,
        )  # fmt: skip
