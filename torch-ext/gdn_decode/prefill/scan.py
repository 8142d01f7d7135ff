"""The last launch, and the only one that writes the caller's tensors."""

import triton
import triton.language as tl

from ..arithmetic import product, rounded
from ..delta_rule.recurrence import is_live, is_set, locate
from .chunks import CHUNK, counter_at, span_of
from .conv import SLOTS, TABLES
from .fp16 import needs_scaling, row_scales


@triton.jit
def _advance(
    state: tl.tensor,
    chunk_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_stride: tl.tensor,
    count: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    RATIO: tl.constexpr,
    V: tl.constexpr,
    SCRATCH: tl.constexpr,
    SCALED: tl.constexpr,
    WITH_OUTPUT: tl.constexpr,
) -> tl.tensor:
    """One chunk. Tokens lie along the columns, so each product's left side stays in registers."""
    K: tl.constexpr = SCRATCH[0]
    dtype: tl.constexpr = chunk_ptr.dtype.element_ty
    real = tl.arange(0, CHUNK)[:, None] < count
    token = tl.arange(0, CHUNK).to(tl.int64)
    row_ptr = chunk_ptr + token[:, None] * SCRATCH[7]
    keys_ptr = row_ptr + head // RATIO * K + tl.arange(0, K)[None, :]
    square_ptr = row_ptr + head * CHUNK + token[None, :]
    decays_ptr = (chunk_ptr + SCRATCH[6]).to(tl.pointer_type(tl.float32)) + 2 * head
    FLOATS: tl.constexpr = SCRATCH[7] * dtype.primitive_bitwidth // 32  # in a row

    k = tl.load(keys_ptr + SCRATCH[2], real, other=0.0)
    q = tl.load(keys_ptr, real, other=0.0)
    v = tl.load(row_ptr + SCRATCH[3] + head * SCRATCH[1] + rows[None, :], real, other=0.0)
    inverse = tl.load(square_ptr + SCRATCH[4], real, other=0.0)
    scores = tl.load(square_ptr + SCRATCH[5], real, other=0.0)
    # As a tile with a number for each thread, or each would fetch all those of its columns.
    offsets = tl.broadcast_to(token[None, :, None] * FLOATS + tl.arange(0, 2), (2, CHUNK, 2))
    pairs, _ = tl.split(tl.permute(tl.load(decays_ptr + offsets, real[None], 0.0), (1, 2, 0)))
    from_start, to_end = tl.split(pairs)
    decay = tl.load(decays_ptr + (tl.minimum(count, CHUNK) - 1) * FLOATS)

    # A product of its own spares v the way through registers.
    if SCALED:
        seen = product(tl.trans(v), tl.trans(inverse))
        cut, restore = row_scales(state, seen)
        state, seen = state * cut, seen * cut
    narrow = rounded(state, dtype)
    recalled = rounded(product(narrow, tl.trans(k)) * -from_start[None, :], dtype)
    out = product(narrow, tl.trans(q)) * from_start[None, :]
    if not SCALED:  # later, where it holds no registers for long
        seen = product(tl.trans(v), tl.trans(inverse))
    delta = product(recalled, tl.trans(inverse), seen)
    out = product(rounded(delta, dtype), tl.trans(scores), out)
    state = product(rounded(delta * to_end[None, :], dtype), k, state * decay)
    if SCALED:
        state, out = state * restore, out * restore
    if WITH_OUTPUT:  # else the compiler drops all that leads to it
        out_ptr += token[:, None] * out_stride + rows[None, :]
        out = rounded(tl.trans(out), out_ptr.dtype.element_ty)
        tl.store(out_ptr, out, real & (rows[None, :] < V))
    return state


@triton.jit
def _meet(counter_ptr: tl.tensor, is_lead: tl.tensor, PARTS: tl.constexpr) -> None:
    """The slot must not change before the lead has read it. It starts first, so the wait ends."""
    tl.debug_barrier()
    if is_lead:
        tl.atomic_add(counter_ptr, 1)
    else:
        while tl.atomic_add(counter_ptr, 0) < PARTS:
            pass


@triton.jit
def _store_history(
    target_ptr: tl.tensor,
    old_ptr: tl.tensor,
    resumes: tl.tensor,
    inputs_ptr: tl.tensor,
    inputs_stride: tl.tensor,
    length: tl.tensor,
    channels: tl.tensor,
    mask: tl.tensor,
    HISTORY: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The last WIDTH - 1 of the old history followed by `length` inputs."""
    kept: tl.tuple = ()
    for i in tl.static_range(WIDTH - 1):
        row = length + i - (WIDTH - 1)
        is_new = row + 0 * channels >= 0
        new = tl.load(inputs_ptr + row * inputs_stride + channels, mask & is_new, other=0.0)
        old_offsets = channels * HISTORY[0] + tl.minimum(length + i, WIDTH - 2) * HISTORY[1]
        old = tl.load(old_ptr + old_offsets, mask & ~is_new & resumes, other=0.0)
        kept += (tl.where(is_new, new.to(old.dtype), old),)
    tl.debug_barrier()  # the target may be the old one
    for i in tl.static_range(WIDTH - 1):
        tl.store(target_ptr + channels * HISTORY[0] + i * HISTORY[1], kept[i], mask)


@triton.jit(
    do_not_specialize=[*TABLES, *SLOTS, "checkpoint_indices_ptr", "checkpoints_stride", "lead"]
)
def gdn_decode_prefill_scan_kernel(
    mixed_qkv_ptr: tl.tensor,
    state_ptr: tl.tensor,
    out_ptr: tl.tensor,
    conv_state_ptr: tl.tensor,
    workspace_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor,
    checkpoint_offsets_ptr: tl.tensor,
    checkpoint_indices_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    has_initial_state_ptr: tl.tensor,
    starts_stride: tl.int64,
    offsets_stride: tl.int64,
    has_checkpoints: tl.int32,
    tokens: tl.int32,
    sequences: tl.int32,
    qkv_stride: tl.int64,
    history_stride: tl.int64,
    indices_stride: tl.int64,
    initial_stride: tl.int64,
    first_slot: tl.int64,
    slots: tl.int64,
    checkpoints_stride: tl.int64,
    state_stride: tl.int64,
    out_stride: tl.int64,
    lead: tl.int32,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SCRATCH: tl.constexpr,
    WIDTH: tl.constexpr,
    HISTORY: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """For each chunk in turn, with solve.py's G, W, inverse and scores:

        delta = inverse (v - exp(G) k S^T)     out = exp(G) q S^T + scores delta
        S <- exp(G[last]) S + (W[last] delta)^T k

    state [slots, HV, V, K]    out [T, HV, V]    conv_state [slots, D, >= WIDTH - 1]

    A program keeps ROWS rows of one head's S in registers along a sequence. At the checkpoint and
    at the end it stores them, and its share of the conv's history.

    With a `lead`, one sequence has twice the programs. The first half only give the outputs of that
    percentage of it. The others get past those tokens sooner, as they need only S there.
    """
    PARTS: tl.constexpr = (V + ROWS - 1) // ROWS
    IS_FP16: tl.constexpr = workspace_ptr.dtype.element_ty == tl.float16
    place, head, first_row = locate(HV, V, ROWS)
    is_lead = (lead > 0) & (place == 0)
    sequence = tl.maximum(sequences - 1 - place, 0)  # hosts put the longest last
    rows, columns = first_row + tl.arange(0, ROWS), tl.arange(0, SCRATCH[0])[None, :]
    tables: tl.tuple = cu_seqlens_ptr, starts_stride, checkpoint_offsets_ptr, offsets_stride
    tables += has_checkpoints, tokens
    start, cut, end = span_of(sequence, tables)
    slot = tl.load(indices_ptr + sequence * indices_stride).to(tl.int64)
    resumes = is_set(has_initial_state_ptr + sequence * initial_stride)
    checkpoint = tl.load(checkpoint_indices_ptr + sequence * checkpoints_stride).to(tl.int64)
    out_ptr += head * V

    if is_live(slot, first_slot, slots) & (end > start):
        state_ptr += (head * V + first_row) * K
        tile = tl.arange(0, ROWS)[:, None] * K + columns
        inside = (rows[:, None] < V) & (columns < K)
        scales = IS_FP16 and needs_scaling(workspace_ptr, (start, cut, end), head, K, SCRATCH)
        handover = start + (end - start) * lead // 100
        counter_ptr = counter_at(workspace_ptr + start.to(tl.int64) * SCRATCH[7], head, SCRATCH)
        # Two copies of the walk, so that the usual one pays nothing for the other's registers.
        for SCALED in tl.static_range(1 + IS_FP16):
            if not IS_FP16 or scales == SCALED:
                state = tl.load(state_ptr + slot * state_stride + tile, inside & resumes, other=0.0)
                state = state.to(tl.float32)
                # Hoisted out of this loop, the stores' addresses would hold registers throughout.
                for part in tl.range((cut == start).to(tl.int32), 2, disable_licm=True):
                    stop, begin = tl.where(part == 0, cut, end), tl.where(part == 0, start, cut)
                    middle = begin + tl.cdiv(tl.maximum(handover - begin, 0), CHUNK) * CHUNK
                    middle = tl.minimum(middle, stop)
                    ends = begin, tl.where(is_lead, begin, middle), tl.where(is_lead, middle, stop)
                    for leg in tl.static_range(2):
                        for first in tl.range(ends[leg], ends[leg + 1], CHUNK, num_stages=STAGES):
                            row = tl.cast(first, tl.int64)
                            state = _advance(
                                *(state, workspace_ptr + row * SCRATCH[7]),
                                *(out_ptr + row * out_stride, out_stride, stop - first, head),
                                *(rows, HV // H, V, SCRATCH, SCALED, leg == 1),
                            )
                    if (lead > 0) & (part == 1):
                        _meet(counter_ptr, is_lead, PARTS)
                    target = tl.where(part == 0, checkpoint, slot)
                    is_wanted = ((part == 1) | (target != slot)) & ~is_lead
                    if is_wanted & is_live(target, first_slot, slots):
                        stored = rounded(state, state_ptr.dtype.element_ty)
                        tl.store(state_ptr + target * state_stride + tile, stored, inside)
                        share = tl.program_id(0) % (HV * PARTS)
                        channels = share * CHANNELS + tl.arange(0, CHANNELS)
                        _store_history(
                            conv_state_ptr + target * history_stride,
                            conv_state_ptr + slot * history_stride,
                            *(resumes, mixed_qkv_ptr + start * qkv_stride, qkv_stride),
                            *(stop - start, channels, channels < 2 * H * K + HV * V),
                            *(HISTORY, WIDTH),
                        )
    else:
        for token in range(start, end):
            tl.store(out_ptr + token * out_stride + rows, 0.0, rows < V)
