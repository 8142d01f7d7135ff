"""The kernels that rule rows out. copies.py explains their terms, and proves the bound."""

import triton
import triton.language as tl

from ..overlap import await_previous_kernel
from . import copies
from .scratch import GROUPS, LOWEST, float_of, ordinal_of, part_of

_TAME, _LEAST_LENGTH = tl.constexpr(copies.TAME), tl.constexpr(copies.LEAST_LENGTH)
_TILE_ROWS, _TILE_BYTES = tl.constexpr(copies.TILE_ROWS), tl.constexpr(copies.TILE_BYTES)
_MOST_Z = tl.constexpr(127 * 256 + 127)
_STRANDS = tl.constexpr(8)  # groups in a program's rows, as likely tokens often have adjacent ids
_THRESHOLD_BITS = tl.constexpr(24)


@triton.jit(do_not_specialize=["x_ptr", "x_stride"])
def gdn_decode_head_round_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    x_stride: tl.int64,
    V: tl.constexpr,
    C: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    PROBE_STEP: tl.constexpr,
    SPAN: tl.constexpr,
    SCRATCH: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """y = x * gains = t z + r

    x [B, C]    columns [3, width]. A program takes a token, and clears what others will count in.
    """
    if DEPENDENT_LAUNCH:
        await_previous_kernel()
    token, column = tl.program_id(0), tl.arange(0, SPAN)
    x = tl.load(x_ptr + token.to(tl.int64) * x_stride + column, column < C, 0.0).to(tl.float32)
    gains = tl.load(columns_ptr + column, column < C, 0.0)
    mean = tl.load(columns_ptr + SCRATCH.width + column, column < C, 0.0)
    probes = tl.load(columns_ptr + 2 * SCRATCH.width + column, column < C, 0.0)
    probed_ptr = weight_ptr + (column * PROBE_STEP % V).to(tl.int64) * WEIGHT_STRIDE + column
    is_fresh = tl.load(probed_ptr, column < C, 0.0).to(tl.float32) == probes
    is_tame = tl.abs(x) <= _TAME
    y = tl.where(is_tame, x, 0.0) * gains
    largest = tl.maximum(tl.max(tl.abs(y)), _LEAST_LENGTH)
    t = (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) / 16384
    z = tl.clamp(tl.floor(y / t + 0.5), -_MOST_Z, _MOST_Z)
    r = y - z * t
    high = tl.floor(z / 256 + 0.5)

    z_ptr = part_of(scratch_ptr, SCRATCH.z, tl.int8) + token * 2 * SCRATCH.width + column
    tl.store(z_ptr, high.to(tl.int8), column < SCRATCH.width)
    tl.store(z_ptr + SCRATCH.width, (z - 256 * high).to(tl.int8), column < SCRATCH.width)
    facts_ptr = part_of(scratch_ptr, SCRATCH.facts + token, tl.float32)
    squares = tl.where(is_tame & is_fresh, y * y, float("inf"))
    tl.store(facts_ptr, t)
    tl.store(facts_ptr + SCRATCH.lanes, tl.sqrt(tl.sum(squares)) + _LEAST_LENGTH)
    tl.store(facts_ptr + 2 * SCRATCH.lanes, tl.sqrt(tl.sum(r * r)) + _LEAST_LENGTH)
    tl.store(facts_ptr + 3 * SCRATCH.lanes, tl.sum(mean * y))
    tl.store(scratch_ptr + SCRATCH.floors + token * GROUPS + tl.arange(0, GROUPS), LOWEST)
    tl.store(scratch_ptr, 0, token == 0)


@triton.jit
def _nibbles(tile: tl.tensor, IN_PTX: tl.constexpr) -> tl.tuple:
    """The high ones and the low ones, each times 16."""
    if IN_PTX:  # Triton would take the bytes one by one
        return tl.inline_asm_elementwise(
            "{ .reg .b32 t; shl.b32 t, $2, 4; and.b32 $0, $2, 0xF0F0F0F0; "
            "and.b32 $1, t, 0xF0F0F0F0; }",
            "=r,=r,r",
            [tile],
            (tl.int8, tl.int8),
            is_pure=True,
            pack=4,
        )
    else:
        return tile >> 4 << 4, tile << 4


@triton.jit(do_not_specialize=["bias_ptr", "B", "bias_stride"])
def gdn_decode_head_screen_kernel(
    tiles_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    bias_ptr: tl.tensor | None,
    scratch_ptr: tl.tensor,
    B: tl.int32,
    bias_stride: tl.int64,
    V: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    IN_PTX: tl.constexpr,
    SCRATCH: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """upper, lower = rough +- bound + bias;  a group's floor = the largest of its rows' lower

    tiles: q, of [V, width]    rows [3, V]    bias [B, V]

    With 4 bits the bound is zero, and a byte holds a column of each half of a row.
    """
    if DEPENDENT_LAUNCH:
        await_previous_kernel()
    TOKENS: tl.constexpr = SCRATCH.lanes
    ACROSS: tl.constexpr = SCRATCH.width * BITS // 8
    program, local = tl.program_id(0), tl.arange(0, ROWS)[:, None]
    byte, lane = tl.arange(0, _TILE_BYTES), tl.arange(0, 2 * TOKENS)[None, :]
    tiles_ptr += program.to(tl.int64) * ROWS * ACROSS
    tiles_ptr += local // _TILE_ROWS * _TILE_ROWS * ACROSS + local % _TILE_ROWS * _TILE_BYTES
    z_ptr = part_of(scratch_ptr, SCRATCH.z, tl.int8) + lane * SCRATCH.width + byte[:, None]
    sums = tl.zeros((ROWS, 2 * TOKENS), tl.int32)
    for start in range(0, ACROSS, _TILE_BYTES):
        q = tl.load(tiles_ptr + start * _TILE_ROWS + byte[None, :])
        if BITS == 4:
            q, low = _nibbles(q, IN_PTX)
            second = tl.load(z_ptr + ACROSS + start, lane < 2 * B, 0)
            sums = tl.dot(low, second, sums, out_dtype=tl.int32)
        sums = tl.dot(q, tl.load(z_ptr + start, lane < 2 * B, 0), sums, out_dtype=tl.int32)

    row, token = program * ROWS + local, tl.arange(0, TOKENS)[None, :]
    live = (row < V) & (token < B)
    facts_ptr = part_of(scratch_ptr, SCRATCH.facts, tl.float32) + token
    high, low = tl.split(tl.reshape(sums.to(tl.float32), (ROWS, TOKENS, 2)))
    rough = (256 * high + low) * tl.load(facts_ptr, token < B) * tl.load(rows_ptr + row)
    if BITS == 4:  # a graph's padding may be all zeros or NaNs, with which every row would tie
        upper = tl.where(rough == 0, -float("inf"), rough)
        lower = upper
    else:
        rough += tl.load(facts_ptr + 3 * TOKENS, token < B)
        bound = tl.load(rows_ptr + SCRATCH.rows + row) * tl.load(facts_ptr + TOKENS, token < B)
        size = tl.load(rows_ptr + 2 * SCRATCH.rows + row)
        bound += size * tl.load(facts_ptr + 2 * TOKENS, token < B)
        upper, lower = rough + bound, rough - bound
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + token.to(tl.int64) * bias_stride + row, live)
        upper, lower = upper + bias, lower + bias
    uppers_ptr = part_of(scratch_ptr, SCRATCH.tokens, tl.float32)
    tl.store(uppers_ptr + token * 2 * SCRATCH.rows + row, upper, live)

    ordinals = tl.where(live & (lower > -float("inf")), ordinal_of(lower), LOWEST)
    floors = tl.max(tl.reshape(ordinals, (ROWS // _STRANDS, _STRANDS, TOKENS)), 0)
    group = (program * _STRANDS + tl.arange(0, _STRANDS)[:, None]) % GROUPS
    floors_ptr = scratch_ptr + SCRATCH.floors + token * GROUPS + group
    tl.atomic_max(floors_ptr, floors, floors > LOWEST, sem="relaxed")


@triton.jit(do_not_specialize=["kept"])
def gdn_decode_head_threshold_kernel(
    scratch_ptr: tl.tensor, kept: tl.int32, SCRATCH: tl.constexpr, DEPENDENT_LAUNCH: tl.constexpr
) -> None:
    """threshold = the largest number that `kept` of a token's floors reach, found bit by bit

    floors [B, GROUPS]    thresholds [B]. Without so many floors it is a NaN, which rules out none.
    """
    if DEPENDENT_LAUNCH:
        await_previous_kernel()
    token = tl.program_id(0)
    floors = tl.load(scratch_ptr + SCRATCH.floors + token * GROUPS + tl.arange(0, GROUPS))
    found = tl.where(tl.sum((floors >= 0).to(tl.int32)) >= kept, 0, LOWEST)
    for place in range(1, _THRESHOLD_BITS):
        tried = found + (1 << (31 - place))
        found = tl.where(tl.sum((floors >= tried).to(tl.int32)) >= kept, tried, found)
    tl.store(part_of(scratch_ptr, SCRATCH.thresholds + token, tl.float32), float_of(found))


@triton.jit(do_not_specialize=["B", "kept"])
def gdn_decode_head_gather_kernel(
    scratch_ptr: tl.tensor,
    B: tl.int32,
    kept: tl.int32,
    V: tl.constexpr,
    SPAN: tl.constexpr,
    SCRATCH: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """survivors = the rows that some token cannot rule out, in any order

    uppers [B, V]    thresholds [B]. A program takes SPAN rows.
    """
    if DEPENDENT_LAUNCH:
        await_previous_kernel()
    row = tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    uppers_ptr = part_of(scratch_ptr, SCRATCH.tokens, tl.float32) + row
    thresholds_ptr = part_of(scratch_ptr, SCRATCH.thresholds, tl.float32)
    keepers = tl.zeros((SPAN,), tl.int32)
    for token in tl.range(B, loop_unroll_factor=4):
        upper = tl.load(uppers_ptr + token * 2 * SCRATCH.rows, row < SCRATCH.rows)
        # A score of -inf loses, if only as a tie, to all rows with lower ids.
        is_barred = (upper == -float("inf")) & (row >= kept)
        is_behind = upper < tl.load(thresholds_ptr + token)
        keepers |= tl.where(is_barred | is_behind | (row >= V), 0, 1) << token
    survives = (keepers != 0).to(tl.int32)
    if tl.sum(survives) > 0:
        first = tl.atomic_add(scratch_ptr, tl.sum(survives), sem="relaxed")
        survivors_ptr = scratch_ptr + SCRATCH.survivors + first + tl.cumsum(survives) - 1
        tl.store(survivors_ptr, row, keepers != 0)
        tl.store(survivors_ptr + SCRATCH.rows, keepers, keepers != 0)
