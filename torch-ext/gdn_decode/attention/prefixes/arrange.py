"""The second launch: one program forms the groups, and lays all segments on the track."""

import triton
import triton.language as tl

from ...overlap import await_previous_kernel
from .. import work
from . import scratch

SHORTEST_PREFIX = tl.constexpr(128)  # keys. A shorter one would not repay its tile's start-up.
_AT_ONCE = tl.constexpr(16)  # requests that all others are compared with


@triton.jit
def _choice(workspace_ptr: tl.tensor, rows: tl.tensor, B: tl.tensor) -> tl.tuple:
    leader = scratch.read(workspace_ptr, scratch.LEADER, rows, rows < B)
    return leader, scratch.read(workspace_ptr, scratch.DEPTH, rows, rows < B)


@triton.jit
def _groups(workspace_ptr: tl.tensor, rows: tl.tensor, batch: tl.tuple) -> tl.tuple:
    """Of the requests that chose as each did: the first, their tokens, and those before its own."""
    leader, depth = _choice(workspace_ptr, rows, batch[4])
    firsts, tokens, before = rows, tl.zeros_like(rows), tl.zeros_like(rows)
    for start in range(0, batch[4], _AT_ONCE):
        others = start + tl.arange(0, _AT_ONCE)
        other_leader, other_depth = _choice(workspace_ptr, others, batch[4])
        _, queries, _ = work.sizes_of(others, batch)
        same = (leader[:, None] == other_leader[None, :]) & (depth[:, None] == other_depth[None, :])
        firsts = tl.minimum(firsts, tl.min(tl.where(same, others[None, :], rows[:, None]), 1))
        tokens += tl.sum(tl.where(same, queries[None, :], 0), 1)
        before += tl.sum(tl.where(same & (others[None, :] < rows[:, None]), queries[None, :], 0), 1)
    return depth, firsts, tokens, before


@triton.jit
def _lay(
    workspace_ptr: tl.tensor, firsts: tl.tensor, sizes: tl.tuple, ends: tl.tuple, TILE: tl.constexpr
) -> tl.tuple:
    """Adds a segment for each request that has pairs and is one of `firsts`.

    `ends` are the track's, the lines' and the segments' so far. Returns the new ones; the segment
    and the first line of each request's first; and the stretch of the track that each has added.
    """
    pairs, low, high, origin = sizes
    rows = tl.arange(0, firsts.shape[0])
    adds = (firsts == rows) & (pairs > 0)
    steps = tl.maximum(tl.cdiv(high - low, TILE[1]), 1)
    units = TILE[2][0] + steps * scratch.step_cost(pairs, TILE[2])
    lengths, lines = tl.where(adds, tl.cdiv(pairs, TILE[0]) * units, 0), tl.where(adds, pairs, 0)
    begin = ends[0] + tl.cumsum(lengths, 0) - lengths
    line = ends[1] + tl.gather(tl.cumsum(lines, 0), firsts, 0) - pairs
    segment = ends[2] + tl.gather(tl.cumsum(adds.to(tl.int32), 0), firsts, 0) - 1
    record = begin, units, pairs, line, low, high, origin, rows
    scratch.write_record(workspace_ptr, segment, record, adds)
    ends = ends[0] + tl.sum(lengths), ends[1] + tl.sum(lines), ends[2] + tl.sum(adds.to(tl.int32))
    return ends, segment, line, (begin, lengths)


@triton.jit
def _point_programs(
    workspace_ptr: tl.tensor, segments: tl.tensor, stretch: tl.tuple, share: tl.tensor
) -> None:
    """At the segments in which their shares begin."""
    first, end = tl.cdiv(stretch[0], share), tl.cdiv(stretch[0] + stretch[1], share)
    for later in range(tl.max(end - first)):
        program = first + later
        scratch.write(workspace_ptr, scratch.FIRST_SEGMENT, program, segments, program < end)


@triton.jit(
    do_not_specialize=(
        *("B", "T", "most_keys", "starts_stride", "lengths_stride", "programs", "stamp"),
    ),
    do_not_specialize_on_alignment=("seq_lens_ptr", "cu_seqlens_q_ptr"),
)
def gdn_decode_prefixes_arrange_kernel(
    seq_lens_ptr: tl.tensor,
    cu_seqlens_q_ptr: tl.tensor,
    workspace_ptr: tl.tensor,
    B: tl.tensor,
    T: tl.tensor,
    most_keys: tl.tensor,
    starts_stride: tl.tensor,
    lengths_stride: tl.tensor,
    programs: tl.tensor,
    stamp: tl.tensor,
    GROUP: tl.constexpr,
    CACHE: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    COSTS: tl.constexpr,
    LANES: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """A group is two or more of the B requests that chose alike. scratch.py has the tables."""
    if DEPENDENT_LAUNCH:
        await_previous_kernel()
    rows = tl.arange(0, LANES)
    batch = cu_seqlens_q_ptr, starts_stride, seq_lens_ptr, lengths_stride, B, T, most_keys
    first_token, queries, length = work.sizes_of(rows, batch)
    # Requests that overlap, in a `cu_seqlens_q` that does not ascend, would overrun the tables.
    next_token, _, _ = work.sizes_of(rows + 1, batch)
    is_sound = tl.min(tl.where(rows + 1 < B, next_token - first_token, 0)) >= 0
    depth, firsts, tokens, before = _groups(workspace_ptr, rows, batch)
    queries = tl.where(is_sound, queries, 0)
    shared = depth * CACHE[0] // STEP * STEP
    is_grouped = (shared >= SHORTEST_PREFIX) & (tokens > queries) & (queries > 0)
    shared, firsts = tl.where(is_grouped, shared, 0), tl.where(is_grouped, firsts, rows)

    TILE: tl.constexpr = ROWS, STEP, COSTS
    pairs = tl.where(is_grouped, tokens * GROUP, 0)
    sizes = pairs, tl.zeros_like(rows), shared, first_token
    ends, group, lines, groups_stretch = _lay(workspace_ptr, firsts, sizes, (0, 0, 0), TILE)
    scratch.write(workspace_ptr, scratch.GROUPS, 0, ends[2])
    sizes = queries * GROUP, shared, length, first_token
    ends, own, _, own_stretch = _lay(workspace_ptr, rows, sizes, ends, TILE)
    share = tl.maximum(tl.cdiv(ends[0], programs), COSTS[2])  # so that each has a step
    _point_programs(workspace_ptr, group, groups_stretch, share)
    _point_programs(workspace_ptr, own, own_stretch, share)

    is_divided = own_stretch[0] // share < (own_stretch[0] + own_stretch[1] - 1) // share
    to_join = tl.where(is_grouped | is_divided, queries, 0)
    first_joined, group = tl.cumsum(to_join, 0) - to_join, tl.where(is_grouped, group, -1)
    for query in range(tl.max(queries)):
        token, exists = first_token + query, query < queries
        scratch.write(workspace_ptr, scratch.REQUEST_OF, token, rows, exists)
        line = lines // GROUP + before + query
        scratch.write(workspace_ptr, scratch.GROUPED, line, token, exists & is_grouped)
        number, is_joined = first_joined + query, query < to_join
        scratch.write(workspace_ptr, scratch.JOINED, number, token, is_joined)
        scratch.write(workspace_ptr, scratch.SHARED_SEGMENT, number, group, is_joined)
        scratch.write(workspace_ptr, scratch.OWN_SEGMENT, number, own, is_joined)
        scratch.write(workspace_ptr, scratch.PLACE, number, before + query, is_joined)
    scratch.write(workspace_ptr, scratch.TO_JOIN, 0, tl.sum(to_join))
    scratch.write(workspace_ptr, scratch.STAMP, 0, tl.where(is_sound, stamp, 0))
    first_of_all = tl.min(tl.where(queries > 0, first_token, T))
    scratch.write(workspace_ptr, scratch.FIRST_TOKEN, 0, first_of_all)
    scratch.write(workspace_ptr, scratch.TOKENS, 0, tl.sum(queries))
    scratch.write(workspace_ptr, scratch.LENGTH, 0, ends[0])
    scratch.write(workspace_ptr, scratch.SHARE, 0, share)
