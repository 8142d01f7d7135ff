"""The kernel of a projection with what comes before and after it."""

import triton
import triton.language as tl

from ..overlap import await_previous_kernel, prefetch_lines
from .call import BLOCK
from .terms import load_terms, present, rows_of
from .tiles import as_operand, diagonal, no_products, places, unfolded, widened

_BLOCK = tl.constexpr(BLOCK)
_INPUTS_AHEAD = tl.constexpr(3)  # steps. They come from the L2 cache.
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # whose bf16 arithmetic is wrong


@triton.jit
def _load_weights(
    weights: tl.tuple, start: tl.tensor, IS_WHOLE: tl.constexpr, K: tl.constexpr
) -> tl.tuple:
    """And their scales."""
    weight_ptr, columns = weights[0], weights[1]
    if IS_WHOLE:
        found = tl.load(weight_ptr + start, eviction_policy="evict_first")
    else:
        found = tl.load(weight_ptr + start, columns < K - start, 0.0, eviction_policy="evict_first")
    scales = 1.0
    if len(weights) > 2:
        scale_ptr, stride, firsts = weights[2], weights[3], weights[4]
        scales = tl.load(scale_ptr + (start + firsts) // _BLOCK * stride, firsts < K - start, 0.0)
    return found, scales


@triton.jit
def _load_sum(pointers: tl.tuple, offsets: tl.tensor, live: tl.tensor) -> tl.tensor:
    x = tl.load(pointers[0] + offsets, live, 0.0)
    if _INTERPRETED:
        x = x.to(tl.float32)
    if len(pointers) > 1:
        x += tl.load(pointers[1] + offsets, live, 0.0).to(x.dtype)
    return x


@triton.jit
def _load_inputs(
    inputs: tl.tuple,
    norm_weight_ptr: tl.tensor | None,
    start: tl.tensor,
    IS_WHOLE: tl.constexpr,
    K: tl.constexpr,
) -> tl.tuple:
    """x, and the norm's weights."""
    pointers, live, columns = inputs
    if not IS_WHOLE:
        live &= columns < K - start
    gains = 0.0
    if norm_weight_ptr is not None:
        gains = tl.load(norm_weight_ptr + columns + start, live, 0.0)
    return _load_sum(pointers, columns + start, live), gains


@triton.jit
def _sum_of_squares(pointers: tl.tuple, live: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """In a pass of its own."""
    columns = tl.arange(0, 512)[None, :]
    total = tl.zeros((live.shape[0], 512), tl.float32)
    for start in range(0, K, 512):
        x = _load_sum(pointers, start + columns, live & (columns < K - start)).to(tl.float32)
        total += x * x
    return tl.sum(total, 1)


@triton.jit
def _step(
    sums: tl.tuple,
    weights: tl.tuple,
    inputs: tl.tuple,
    factors: tl.tensor,
    NORM: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    products, squares = sums
    x, gains = inputs
    if NORM == "after":
        plain = as_operand(x, TILE.lanes, 2, TILE)
        squares = tl.dot(plain, tl.permute(plain, (0, 2, 1)), squares)
        x = tl.fma(x, gains.to(x.dtype), x)
    elif NORM == "before":
        x = (x.to(tl.float32) * factors * (1 + gains.to(tl.float32))).to(x.dtype)
    x = tl.permute(as_operand(x, TILE.lanes, TILE.run // 4, TILE), (0, 2, 1))
    matrix = widened(as_operand(weights[0], TILE.rows, TILE.run // 4, TILE), x.dtype)
    if weights[0].dtype.is_fp8():
        products += tl.dot(matrix, x) * weights[1]
    else:
        products = tl.dot(matrix, x, products)
    return products, squares


@triton.jit
def _project(
    program: tl.tensor,
    xs: tl.tuple,
    x_strides: tl.tuple,
    weight_ptr: tl.tensor,
    scale_ptr: tl.tensor | None,
    norm_weight_ptr: tl.tensor | None,
    residuals: tl.tuple,
    residual_strides: tl.tuple,
    out_ptr: tl.tensor,
    out_stride: tl.tensor,
    norm_eps: tl.tensor,
    T: tl.tensor,
    N: tl.tensor,
    K: tl.constexpr,
    STRIDES: tl.constexpr,
    NORM: tl.constexpr,
    IS_GATED: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    OUTPUTS: tl.constexpr = TILE.rows // TILE.fold // (2 if IS_GATED else 1)
    STEP: tl.constexpr = TILE.columns
    AHEAD: tl.constexpr = TILE.ahead
    NEAR: tl.constexpr = min(_INPUTS_AHEAD, AHEAD)
    STEPS: tl.constexpr = (K + STEP - 1) // STEP
    WHOLE: tl.constexpr = K // STEP
    first = program * OUTPUTS

    rows, columns = places(TILE.rows, TILE.run, TILE)
    rows = tl.minimum(first + rows % OUTPUTS, N - 1) + rows // OUTPUTS * N
    weight_ptr += rows.to(tl.int64) * STRIDES[0]
    weights: tl.tuple = weight_ptr + columns, columns
    if scale_ptr is not None:
        # Most programs lie within one block of rows, and two strands within one of columns.
        strands = tl.arange(0, TILE.rows if IS_GATED or TILE.fold > 2 else 1)[None, :, None]
        rows = strands // TILE.fold
        rows = tl.minimum(first + rows % OUTPUTS, N - 1) + rows // OUTPUTS * N
        firsts = tl.arange(0, TILE.warps)[:, None, None] * TILE.depth * TILE.fold
        if TILE.fold > 2:
            firsts += strands % TILE.fold * TILE.depth
        weights += (scale_ptr + rows // _BLOCK * STRIDES[1], STRIDES[2], firsts)

    if OVERLAP == "prefetch":
        for i in tl.static_range(AHEAD):
            prefetch_lines(weight_ptr + tl.minimum(i * STEP + tl.min(columns, 1)[:, None], K - 1))
        await_previous_kernel()
    held: tl.tuple = ()
    for i in tl.static_range(AHEAD):
        held += (_load_weights(weights, i * STEP, i < WHOLE, K),)
    if OVERLAP == "load":
        await_previous_kernel()

    tokens, columns = places(TILE.lanes, 8, TILE)
    inputs = rows_of(xs, x_strides, tokens), tokens < T, columns
    given: tl.tuple = ()
    for i in tl.static_range(NEAR):
        given += (_load_inputs(inputs, norm_weight_ptr, i * STEP, i < WHOLE, K),)
    token, output = tl.arange(0, TILE.lanes // TILE.fold)[:, None], tl.arange(0, OUTPUTS)[None, :]
    output += first
    live = (token < T) & (output < N)
    residual = load_terms(rows_of(residuals, residual_strides, token), output, live)
    factors = 1.0
    if NORM == "before":
        each = tl.rsqrt(_sum_of_squares(rows_of(xs, x_strides, token), token < T, K) / K + norm_eps)
        factors = tl.sum(tl.where(tokens == tl.trans(token), each[None, :], 0.0), 1)[:, None]

    sums = no_products(TILE.rows, TILE), no_products(TILE.lanes, TILE)
    LOOPED: tl.constexpr = TILE.looped
    if LOOPED:
        # After AHEAD steps each load is in the registers where it began, so none has to be moved.
        for start in tl.range(0, LOOPED * STEP, AHEAD * STEP):
            for i in tl.static_range(AHEAD):
                sums = _step(sums, held[0], given[0], factors, NORM, TILE)
                far, near = start + (i + AHEAD) * STEP, start + (i + NEAR) * STEP
                held += (_load_weights(weights, far, False, K),)
                given += (_load_inputs(inputs, norm_weight_ptr, near, False, K),)
                held, given = held[1:], given[1:]
    for i in tl.static_range(LOOPED, STEPS):
        sums = _step(sums, held[i - LOOPED], given[i - LOOPED], factors, NORM, TILE)
        if i + AHEAD < STEPS:
            held += (_load_weights(weights, (i + AHEAD) * STEP, i + AHEAD < WHOLE, K),)
        if i + NEAR < STEPS:
            given += (
                _load_inputs(inputs, norm_weight_ptr, (i + NEAR) * STEP, i + NEAR < WHOLE, K),
            )

    out = unfolded(sums[0], TILE)
    if NORM == "after":
        out *= tl.rsqrt(diagonal(sums[1], TILE) / K + norm_eps)[:, None]
    if IS_GATED:
        gate, up = tl.split(tl.permute(tl.reshape(out, (out.shape[0], 2, OUTPUTS)), (0, 2, 1)))
        out = gate * tl.sigmoid(gate) * up
    tl.store(out_ptr + token.to(tl.int64) * out_stride + output, out + residual, live)


@triton.jit(
    do_not_specialize=[
        *("weight_scale_ptr", "residual_ptr", "residual_addend_ptr", "out_ptr", "side_out_ptr"),
        *("T", "N", "side_rows", "residual_stride", "residual_addend_stride", "out_stride"),
        "side_stride",
    ]
)
def gdn_decode_linear_kernel(
    x_ptr: tl.tensor,
    x_addend_ptr: tl.tensor | None,
    weight_ptr: tl.tensor,
    weight_scale_ptr: tl.tensor | None,
    norm_weight_ptr: tl.tensor | None,
    residual_ptr: tl.tensor | None,
    residual_addend_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    side_weight_ptr: tl.tensor | None,
    side_out_ptr: tl.tensor | None,
    norm_eps: tl.float32,
    T: tl.int32,
    N: tl.int32,
    side_rows: tl.int32,
    x_stride: tl.int64,
    x_addend_stride: tl.int64,
    residual_stride: tl.int64,
    residual_addend_stride: tl.int64,
    out_stride: tl.int64,
    side_stride: tl.int64,
    K: tl.constexpr,
    STRIDES: tl.constexpr,  # of the weights' rows, then the two of their scales
    SIDE_STRIDES: tl.constexpr,
    NORM: tl.constexpr,
    IS_GATED: tl.constexpr,
    TILE: tl.constexpr,
    SIDE_TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """n = u / rms(u) * (1 + norm_weight), for u = x + x_addend
    out = activation(n weight^T) + residual + residual_addend;  side_out = n side_weight^T

    x [T, K]    weight [N, K], or [2 N, K] if gated    scale [weight's rows / 128, K / 128]
    norm_weight [K]    residual, out [T, N]    side_weight [side_rows, K]

    A program takes a few whole rows of a weight, and works out the norm for itself. NORM says
    when it divides by rms(u): "after" the product, or "before" it, which keeps fp16 in range.

    OVERLAP says what a program does while the kernel before still runs: "load" its first weights,
    or "prefetch" them to the L2 cache. The next kernel starts once all programs have got past
    that, so its loads fill the gap that these leave as they end.
    """
    program = tl.program_id(0)
    xs, x_strides = present(x_ptr, x_addend_ptr), (x_stride, x_addend_stride)
    if side_weight_ptr is not None:
        side_programs = tl.cdiv(side_rows, SIDE_TILE.rows // SIDE_TILE.fold)
        if program < side_programs:
            _project(
                *(program, xs, x_strides, side_weight_ptr, None, norm_weight_ptr, (), ()),
                *(side_out_ptr, side_stride, norm_eps, T, side_rows),
                *(K, SIDE_STRIDES, NORM, False, SIDE_TILE, OVERLAP),
            )
            return
        program -= side_programs
    residuals = present(residual_ptr, residual_addend_ptr)
    _project(
        *(program, xs, x_strides, weight_ptr, weight_scale_ptr, norm_weight_ptr, residuals),
        *((residual_stride, residual_addend_stride), out_ptr, out_stride, norm_eps, T, N),
        *(K, STRIDES, NORM, IS_GATED, TILE, OVERLAP),
    )
