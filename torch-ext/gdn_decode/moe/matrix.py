"""Some rows of an expert's matrix times a vector, a chunk of columns at a time.

A chunk is [rows, groups, 16 bytes]: a group is one thread's load, and has one scale. With one
vector there is nothing for tensor cores to share.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..layout import row_stride
from .experts import block_side


class Matrix(NamedTuple):
    """The sizes and strides that a kernel is compiled for."""

    rows: int
    columns: int
    group: int
    expert_stride: int
    row_stride: int
    bias_stride: int
    block_rows: int = 0
    block_columns: int = 0
    scale_expert_stride: int = 0
    scale_row_stride: int = 0
    scale_column_stride: int = 0


def matrix_of(weight: Tensor, scale: Tensor | None, bias: Tensor | None) -> Matrix:
    _, rows, columns = weight.shape
    strides = *weight.stride()[:2], row_stride(bias)
    blocks = (
        ()
        if scale is None
        else (*map(block_side, (rows, columns), scale.shape[1:]), *scale.stride())
    )
    return Matrix(rows, columns, 16 // weight.itemsize, *strides, *blocks)


@triton.jit
def _columns(start: tl.tensor, M: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    return (
        start + tl.arange(0, CHUNK // M.group)[:, None] * M.group + tl.arange(0, M.group)[None, :]
    )


@triton.jit
def load_chunk(
    weight_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    expert: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    M: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tuple:
    """The weights, and their groups' scales."""
    columns = _columns(start, M, CHUNK)[None]
    row_ptr = (
        weight_ptr + expert * M.expert_stride + rows.to(tl.int64)[:, None, None] * M.row_stride
    )
    if M.columns % CHUNK == 0:
        weights = tl.load(row_ptr + columns, eviction_policy="evict_first")
    else:
        weights = tl.load(
            row_ptr + columns, columns < M.columns, 0.0, eviction_policy="evict_first"
        )
    scales = 1.0
    if scale_ptr is not None:
        firsts = tl.minimum(start + tl.arange(0, CHUNK // M.group) * M.group, M.columns - 1)
        scale_ptr += expert * M.scale_expert_stride
        scale_ptr += rows[:, None] // M.block_rows * M.scale_row_stride
        scales = tl.load(scale_ptr + firsts[None, :] // M.block_columns * M.scale_column_stride)
    return weights, scales


@triton.jit
def load_vector(
    vector_ptr: tl.tensor, start: tl.tensor, M: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tensor:
    columns = _columns(start, M, CHUNK)
    if M.columns % CHUNK == 0:
        return tl.load(vector_ptr + columns).to(tl.float32)
    else:
        return tl.load(vector_ptr + columns, columns < M.columns, 0.0).to(tl.float32)


@triton.jit
def products(chunk: tl.tuple, vector: tl.tensor) -> tl.tensor:
    """[rows, groups]"""
    weights, scales = chunk
    return tl.sum(weights.to(tl.float32) * vector[None], 2) * scales


@triton.jit
def bias_of(bias_ptr: tl.tensor, expert: tl.tensor, rows: tl.tensor, M: tl.constexpr) -> tl.tensor:
    return tl.load(bias_ptr + expert * M.bias_stride + rows).to(tl.float32)
