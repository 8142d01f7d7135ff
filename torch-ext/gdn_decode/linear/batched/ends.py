"""The small launches that some calls need before the product, or after it."""

import triton
import triton.language as tl

from ...arithmetic import rounded
from ...overlap import await_previous_kernel, prefetch_lines
from ..terms import load_terms, present, rows_of


@triton.jit
def gdn_decode_batched_norm_kernel(
    x_ptr: tl.tensor,
    x_addend_ptr: tl.tensor | None,
    norm_weight_ptr: tl.tensor | None,
    workspace_ptr: tl.tensor,
    norm_eps: tl.float32,
    x_stride: tl.int64,
    x_addend_stride: tl.int64,
    K: tl.constexpr,
    AT_ONCE: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """workspace = u / rms(u) * (1 + norm_weight), or u without a norm, for u = x + x_addend

    x [T, K]    norm_weight [K]    workspace [T, K], as x's dtype
    """
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, AT_ONCE)
    xs = rows_of(present(x_ptr, x_addend_ptr), (x_stride, x_addend_stride), token)
    target_ptr = workspace_ptr.to(x_ptr.dtype) + token * K
    if DEPENDENT_LAUNCH:
        if norm_weight_ptr is not None:
            prefetch_lines(norm_weight_ptr + tl.minimum(tl.arange(0, AT_ONCE // 64) * 64, K - 1))
        await_previous_kernel()
    if norm_weight_ptr is not None:
        squares = tl.zeros([AT_ONCE], tl.float32)
        for start in range(0, K, AT_ONCE):
            u = load_terms(xs, start + columns, columns < K - start)
            squares += u * u
        factor = tl.rsqrt(tl.sum(squares) / K + norm_eps)
    for start in range(0, K, AT_ONCE):
        u = load_terms(xs, start + columns, columns < K - start)
        if norm_weight_ptr is not None:
            gains = tl.load(norm_weight_ptr + start + columns, columns < K - start)
            u *= factor * (1 + gains.to(tl.float32))
        tl.store(
            target_ptr + start + columns, rounded(u, x_ptr.dtype.element_ty), columns < K - start
        )


@triton.jit(do_not_specialize=("T",))
def gdn_decode_batched_sum_kernel(
    residual_ptr: tl.tensor | None,
    residual_addend_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    workspace_ptr: tl.tensor,
    T: tl.int32,
    N: tl.int32,
    residual_stride: tl.int64,
    residual_addend_stride: tl.int64,
    out_stride: tl.int64,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """out = sum over the parts of workspace + residual + residual_addend

    workspace [PARTS, T, N]    residual, out [T, N]
    """
    if DEPENDENT_LAUNCH:
        await_previous_kernel()
    token = (tl.program_id(0) % T).to(tl.int64)
    outputs = tl.program_id(0) // T * COLUMNS + tl.arange(0, COLUMNS)
    strides = residual_stride, residual_addend_stride
    residuals = rows_of(present(residual_ptr, residual_addend_ptr), strides, token)
    sums = load_terms(residuals, outputs, outputs < N)
    for part in tl.static_range(PARTS):
        sums += tl.load(workspace_ptr + (part * T + token) * N + outputs, outputs < N)
    tl.store(out_ptr + token * out_stride + outputs, sums, outputs < N)
