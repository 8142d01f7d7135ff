"""The last launch: it joins the pieces that several programs left in scratch."""

import triton
import triton.language as tl

from ..bounds import within
from ..overlap import await_previous_kernel
from . import softmax, work


@triton.jit(
    do_not_specialize=("T", "B", "starts_stride"),
    do_not_specialize_on_alignment=("cu_seqlens_q_ptr",),
)
def gdn_decode_attention_merge_kernel(
    cu_seqlens_q_ptr: tl.tensor,
    out_ptr: tl.tensor,
    workspace_ptr: tl.tensor,
    T: tl.tensor,
    B: tl.tensor,
    out_stride: tl.tensor,
    starts_stride: tl.tensor,
    H: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    OUT_STRIDES: tl.constexpr,
    MOST_PIECES: tl.constexpr,
    AT_ONCE: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """out = sum_i 2^top_i sums_i / (2^sink + sum_i 2^top_i total_i), for each line of scratch.

    It also writes zeros to the tokens of `out` that no request has.
    """
    if DEPENDENT_LAUNCH:
        await_previous_kernel()
    program, programs = tl.program_id(0), tl.num_programs(0)
    first_token = within(tl.load(cu_seqlens_q_ptr), 0, T)
    used = within(tl.load(cu_seqlens_q_ptr + B * starts_stride), first_token, T) - first_token
    columns = tl.arange(0, WIDTH)
    columns_ptr = out_ptr + columns.to(tl.int64) * OUT_STRIDES[1]

    line, lines = program, tl.load(work.as_integers(workspace_ptr))
    while (line == program) | (line < lines):  # the first loads need not wait for `lines`
        line_ptr = work.line_at(workspace_ptr, line, MOST_PIECES, WIDTH)
        notes_ptr = work.as_integers(line_ptr)
        pieces = tl.load(notes_ptr + work.PIECES)
        token, head = tl.load(notes_ptr + work.TOKEN), tl.load(notes_ptr + work.HEAD)
        top, total, sums = tl.load(line_ptr + work.SINK), 1.0, tl.zeros([WIDTH], tl.float32)
        pieces = tl.where(line < lines, pieces, 0)
        for left in range(pieces, 0, -AT_ONCE):
            cells = ()  # type: tuple
            for step in tl.static_range(AT_ONCE):  # first, so that all the loads are in flight
                cell_ptr, real = line_ptr + step * (work.NOTES + WIDTH), step < left
                sums_ptr = cell_ptr + work.NOTES + columns
                inside = columns < tl.where(real, WIDTH, 0)
                cells += (
                    tl.load(cell_ptr + work.TOP, real, other=softmax.FLOOR),
                    tl.load(cell_ptr + work.TOTAL, real, other=0.0),
                    tl.load(sums_ptr, inside, other=0.0, eviction_policy="evict_first"),
                )
            for step in tl.static_range(AT_ONCE):
                top, old, new = softmax.join(top, cells[3 * step])
                total = tl.fma(cells[3 * step + 1], new, total * old)
                sums = tl.fma(cells[3 * step + 2], new, sums * old)
            line_ptr += AT_ONCE * (work.NOTES + WIDTH)
        line += programs
        offset = token.to(tl.int64) * out_stride + head.to(tl.int64) * OUT_STRIDES[0]
        tl.store(columns_ptr + offset, sums * (1 / total), columns < tl.where(pieces > 0, D, 0))

    tokens = T, first_token, used
    work.fill_unused(columns_ptr, columns < D, 0.0, tokens, out_stride, H * GROUP, OUT_STRIDES[0])
