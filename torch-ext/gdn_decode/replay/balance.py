"""Which row of the batch a program of the replay kernel works on.

A row that flushes takes several times as long as the others, and would keep the GPU waiting at
the end of the launch. So each group of 32 rows has some spare turns. Its slow rows take the first
turns, each as many as the spare ones allow, and share their tiles out over them.
"""

import triton
import triton.language as tl

from ..bounds import within
from ..delta_rule.recurrence import is_live

GROUP = tl.constexpr(32)  # one row for each lane of a warp


@triton.jit
def load_plan(row: tl.tensor, mask: tl.tensor, per_row: tl.tuple, L: tl.constexpr) -> tl.tuple:
    """(slot, position, flush). `per_row` has a (pointer, stride) for each."""
    slot = tl.load(per_row[0][0] + row * per_row[0][1], mask, other=-1).to(tl.int64)
    position = tl.load(per_row[1][0] + row * per_row[1][1], mask, other=0)
    flush = tl.load(per_row[2][0] + row * per_row[2][1], mask, other=0) != 0
    return slot, within(position, 0, L), flush


@triton.jit
def take_turn(
    turn: tl.tensor,
    per_row: tl.tuple,
    sizes: tl.tuple,
    L: tl.constexpr,
    TILES: tl.constexpr,
    HALF_READS: tl.constexpr,
) -> tl.tuple:
    """(row, slot, position, flush, (this share, shares)). The row is -1 if the turn is unused."""
    batch, spare, first_slot, slots = sizes
    group = turn.to(tl.int32) // (GROUP + spare)
    turn = turn.to(tl.int32) - group * (GROUP + spare)
    lanes = tl.arange(0, GROUP)
    exists = group * GROUP + lanes < batch
    slot, position, flush = load_plan(group * GROUP + lanes, exists, per_row, L)
    slow = flush
    if HALF_READS:
        slow |= position == 0
    slow &= is_live(slot, first_slot, slots)

    count, rank = tl.sum(slow.to(tl.int32)), tl.cumsum(slow.to(tl.int32), 0)
    ways = 1
    for more in tl.static_range(1, TILES):
        ways += (count * more <= spare).to(tl.int32)
    shares = tl.where(slow, ways, 1)
    share = turn - tl.where(slow, (rank - 1) * ways, count * ways + lanes - rank)
    mine = exists & (share >= 0) & (share < shares)

    # In one word, so that one exchange between the lanes finds it all.
    fields = (lanes + 1) << 24 | position << 16 | flush.to(tl.int32) << 15 | shares << 8 | share
    fields = tl.max(tl.where(mine, fields, 0))
    row = tl.where(fields == 0, -1, group * GROUP + (fields >> 24) - 1).to(tl.int64)
    own_slot = tl.max(tl.where(mine, slot, -1))
    own_share = fields & 0xFF, fields >> 8 & 0x7F
    return row, own_slot, fields >> 16 & 0xFF, (fields >> 15 & 1) != 0, own_share
