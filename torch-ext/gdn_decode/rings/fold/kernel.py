"""The kernel that folds rings into their checkpoints, for all layers at once."""

import triton
import triton.language as tl

from ...bounds import within
from ...delta_rule.recurrence import is_live
from ..checkpoint import copy_head, folded, relative
from ..entries import load_decays, load_entries, scaled_weights
from ..halves import load_joined

GROUP = tl.constexpr(16)  # rows that a program looks through: in most calls all are skipped


@triton.jit
def _in_layer(
    ptr: tl.tensor, table_ptr: tl.tensor | None, entry: tl.tensor, ALIGNED: tl.constexpr
) -> tl.tensor:
    if table_ptr is not None:
        ptr = tl.load(table_ptr + entry).to(ptr.dtype)
        if ALIGNED:
            ptr = tl.multiple_of(ptr, 16)
    return ptr


@triton.jit
def _fold_head(
    source_ptr: tl.tensor,
    target_ptr: tl.tensor,
    rings: tl.tuple,
    count: tl.tensor,
    circle: tl.tuple,
    K: tl.constexpr,
    V: tl.constexpr,
    SPLIT: tl.constexpr,
    RING: tl.constexpr,
    PADDED_K: tl.constexpr,
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    d_ring_ptr, k_ring_ptr, g_ring_ptr = rings
    columns = tl.arange(0, PADDED_K)[None, :]
    decays = load_decays(g_ring_ptr, count, RING, circle)
    keys = load_entries(k_ring_ptr, count, columns, K, RING, circle)
    weights = relative(scaled_weights(decays, count))
    for first in range(0, V, ROWS):
        tile = first + tl.arange(0, ROWS)
        rows = tile[:, None]
        mask = (rows < V) & (columns < K)
        if SPLIT:
            halves_ptr = source_ptr.to(tl.pointer_type(tl.int16)) + rows * 2 * K
            checkpoint = load_joined(halves_ptr, mask, columns, K)
        else:
            checkpoint = tl.load(source_ptr + rows * K + columns, mask, other=0.0)
        deltas = load_entries(d_ring_ptr, count, tile[None, :], V, RING, circle)
        tl.debug_barrier()  # a thread's values land on other threads' halves
        state = folded(checkpoint, deltas, keys, weights, PRECISION)
        tl.store(target_ptr + rows * K + columns, state, mask)


@triton.jit(
    do_not_specialize=[
        *("g_ring_ptr", "source_ptr", "target_ptr", "start_ptr", "count_ptr", "g_ring_stride"),
        *("source_layers", "source_stride", "target_layers", "target_stride", "start_stride"),
        *("count_stride", "batch", "first_slot", "slots", "rings"),
        *("ring_indices_ptr", "ring_indices_layers", "ring_indices_stride"),
    ]
)
def gdn_decode_fold_kernel(
    state_ptr: tl.tensor,
    d_ring_ptr: tl.tensor,
    k_ring_ptr: tl.tensor,
    g_ring_ptr: tl.tensor,
    table_ptr: tl.tensor | None,
    source_ptr: tl.tensor,
    target_ptr: tl.tensor,
    ring_indices_ptr: tl.tensor,
    start_ptr: tl.tensor,
    count_ptr: tl.tensor,
    state_stride: tl.int64,
    d_ring_stride: tl.int64,
    k_ring_stride: tl.int64,
    g_ring_stride: tl.int64,
    source_layers: tl.int64,
    source_stride: tl.int64,
    target_layers: tl.int64,
    target_stride: tl.int64,
    ring_indices_layers: tl.int64,
    ring_indices_stride: tl.int64,
    start_stride: tl.int64,
    count_stride: tl.int64,
    batch: tl.int32,
    first_slot: tl.int64,
    slots: tl.int64,
    rings: tl.int64,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    R: tl.constexpr,
    HALF_READS: tl.constexpr,
    ALIGNED: tl.constexpr,
    RING: tl.constexpr,
    PADDED_K: tl.constexpr,
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """state[target] = G state[source] + sum_j w_j d_j k_j^T, over `count` entries from `start`

    state [slots, HV, V, K]   d_ring [rings, HV, R, V]   k_ring [rings, H, R, K]
    g_ring [rings, HV, R]     source, target, ring_indices [layers, N]   start, count [N]
    table [layers, 4] has each layer's addresses. Without it there is one layer.
    """
    head, groups = tl.program_id(0) % HV, tl.cdiv(batch, GROUP)
    layer, first = tl.program_id(0) // HV // groups, tl.program_id(0) // HV % groups * GROUP
    state_ptr = _in_layer(state_ptr, table_ptr, 4 * layer, ALIGNED) + head * V * K
    d_ring_ptr = _in_layer(d_ring_ptr, table_ptr, 4 * layer + 1, ALIGNED) + head * R * V
    k_ring_ptr = _in_layer(k_ring_ptr, table_ptr, 4 * layer + 2, ALIGNED)
    k_ring_ptr += head // (HV // H) * R * K
    g_ring_ptr = _in_layer(g_ring_ptr, table_ptr, 4 * layer + 3, False) + head * R

    rows = first + tl.arange(0, GROUP)
    due = tl.load(count_ptr + rows * count_stride, rows < batch, other=-1) >= 0
    for row in range(tl.min(tl.where(due, rows, batch)), tl.max(tl.where(due, rows, -1)) + 1):
        count = within(tl.load(count_ptr + row * count_stride), -1, R)
        start = tl.load(start_ptr + row * start_stride)
        source = tl.load(source_ptr + layer * source_layers + row * source_stride).to(tl.int64)
        target = tl.load(target_ptr + layer * target_layers + row * target_stride).to(tl.int64)
        ring_ptr = ring_indices_ptr + layer * ring_indices_layers + row * ring_indices_stride
        ring = tl.load(ring_ptr).to(tl.int64)
        live = is_live(source, first_slot, slots) & is_live(target, first_slot, slots)
        live &= is_live(ring, 0, rings)
        from_ptr, to_ptr = state_ptr + source * state_stride, state_ptr + target * state_stride
        if live & (count > 0):
            own = (
                d_ring_ptr + ring * d_ring_stride,
                k_ring_ptr + ring * k_ring_stride,
                g_ring_ptr + ring * g_ring_stride,
            )
            circle = within(start, 0, R - 1), R
            _fold_head(
                from_ptr, to_ptr, own, count, circle,
                K, V, HALF_READS, RING, PADDED_K, ROWS, PRECISION,
            )  # fmt: skip
        elif live & (count == 0) & (source != target):
            copy_head(from_ptr, to_ptr, K, V, False, PADDED_K, ROWS)
