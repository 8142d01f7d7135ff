"""The product, whose operands go through shared memory."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ...arithmetic import product
from ...overlap import prefetch_lines
from ..call import BLOCK
from ..terms import load_terms, present, rows_of
from ..tiles import widened

_BLOCK = tl.constexpr(BLOCK)
_PAIRED = tl.constexpr(8)  # rows of the gate, then as many of `up`: a thread then holds both
_PREFETCHED = tl.constexpr(4)  # cache lines of each row


class Tile(NamedTuple):
    rows: int  # of the weights
    lanes: int  # tokens
    depth: int  # columns in a step
    stages: int
    parts: int  # into which the columns are cut
    span: int  # the columns of a part


@triton.jit
def _project(
    tile: tl.tensor,
    part: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scale_ptr: tl.tensor | None,
    residuals: tl.tuple,
    out_ptr: tl.tensor,
    T: tl.tensor,
    N: tl.tensor,
    K: tl.constexpr,
    STRIDES: tl.constexpr,
    IS_GATED: tl.constexpr,
    TILE: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """`x_ptr`, `residuals` and `out_ptr` point to each token's row."""
    ROWS: tl.constexpr = TILE.rows
    LANES: tl.constexpr = TILE.lanes
    DEPTH: tl.constexpr = TILE.depth
    OUTPUTS: tl.constexpr = ROWS // 2 if IS_GATED else ROWS
    first, rows, columns = tile * OUTPUTS, tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH)[None, :]
    if IS_GATED:
        outputs = first + rows // (2 * _PAIRED) * _PAIRED + rows % _PAIRED
        rows = tl.minimum(outputs, N - 1) + rows // _PAIRED % 2 * N
    else:
        rows = tl.minimum(first + rows, N - 1)
    weight_ptr += rows.to(tl.int64) * STRIDES[0]
    begin, is_token = part * TILE.span, tl.arange(0, LANES)[:, None] < T
    if DEPENDENT_LAUNCH:
        LINE: tl.constexpr = 1024 // weight_ptr.dtype.element_ty.primitive_bitwidth
        lines = begin + tl.arange(0, _PREFETCHED)[None, :] * LINE
        prefetch_lines(weight_ptr + tl.minimum(lines, K - 1))
        gdc_wait()

    sums = tl.zeros((ROWS, LANES), tl.float32)
    for start in tl.range(begin, tl.minimum(begin + TILE.span, K), DEPTH, num_stages=TILE.stages):
        at = tl.multiple_of(start, DEPTH) + columns
        inside = (at < K) | (K % DEPTH == 0)
        weights = tl.load(weight_ptr + at, inside, 0.0, eviction_policy="evict_first")
        x = tl.load(x_ptr + at, is_token & inside, 0.0)
        if scale_ptr is None:
            sums = product(weights, x.T, sums)
        else:
            scales = tl.load(scale_ptr + rows // _BLOCK * STRIDES[1] + start // _BLOCK * STRIDES[2])
            sums += product(widened(weights, x.dtype), x.T) * scales
    if DEPENDENT_LAUNCH:  # sooner, the next kernel would crowd onto the processors that have room
        gdc_launch_dependents()

    if IS_GATED:
        pairs = tl.permute(tl.reshape(sums, (OUTPUTS // _PAIRED, 2, _PAIRED, LANES)), (0, 2, 3, 1))
        gate, up = tl.split(pairs)
        sums = tl.reshape(gate * tl.sigmoid(gate) * up, (OUTPUTS, LANES))
    outputs = first + tl.arange(0, OUTPUTS)[None, :]
    live = is_token & (outputs < N)
    tl.store(out_ptr + outputs, sums.T + load_terms(residuals, outputs, live), live)


@triton.jit(do_not_specialize=("weight_scale_ptr", "side_out_ptr", "T", "side_rows", "side_stride"))
def gdn_decode_batched_product_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    weight_scale_ptr: tl.tensor | None,
    residual_ptr: tl.tensor | None,
    residual_addend_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    side_weight_ptr: tl.tensor | None,
    side_out_ptr: tl.tensor | None,
    workspace_ptr: tl.tensor,
    T: tl.int32,
    N: tl.int32,
    side_rows: tl.int32,
    x_stride: tl.int64,
    residual_stride: tl.int64,
    residual_addend_stride: tl.int64,
    out_stride: tl.int64,
    side_stride: tl.int64,
    K: tl.constexpr,
    STRIDES: tl.constexpr,  # of the weights' rows, then the two of their scales
    SIDE_STRIDES: tl.constexpr,
    IS_PREPARED: tl.constexpr,  # x is in the workspace
    IS_GATED: tl.constexpr,
    TILE: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """out = activation(x weight^T) + residual + residual_addend;  side_out = x side_weight^T

    x [T, K]    weight [N, K], or [2 N, K] if gated    scale [weight's rows / 128, K / 128]
    residual, out [T, N]    side_weight [side_rows, K]

    Each program reads all tokens, so it needs many rows of the weights to repay that. Where this
    leaves too few programs, each takes a part of the columns and writes workspace [parts, T, N].
    """
    program, tokens = tl.program_id(0), tl.arange(0, TILE.lanes).to(tl.int64)[:, None]
    if IS_PREPARED:
        x_ptr = workspace_ptr.to(x_ptr.dtype) + tokens * K
    else:
        x_ptr += tokens * x_stride
    if side_weight_ptr is not None:
        side_programs = tl.cdiv(side_rows, TILE.rows)
        if program < side_programs:
            _project(
                *(program, 0, x_ptr, side_weight_ptr, None, ()),
                *(side_out_ptr + tokens * side_stride, T, side_rows),
                *(K, SIDE_STRIDES, False, TILE, DEPENDENT_LAUNCH),
            )
            # If the two branches ended alike, Triton would merge their ends and keep both their
            # buffers, which need not fit in shared memory.
            tl.debug_barrier()
            return
        program -= side_programs
    tile, part = program // TILE.parts, program % TILE.parts
    if TILE.parts > 1:
        residuals, target_ptr = (), workspace_ptr + (part * T + tokens) * N
    else:
        strides = residual_stride, residual_addend_stride
        residuals = rows_of(present(residual_ptr, residual_addend_ptr), strides, tokens)
        target_ptr = out_ptr + tokens * out_stride
    _project(
        *(tile, part, x_ptr, weight_ptr, weight_scale_ptr, residuals, target_ptr, T, N),
        *(K, STRIDES, IS_GATED, TILE, DEPENDENT_LAUNCH),
    )
