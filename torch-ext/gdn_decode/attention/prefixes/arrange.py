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
    workspace_ptr: tl.tensor,
    segments: tl.tensor,
    firsts: tl.tensor,
    sizes: tl.tuple,
    ends: tl.tuple,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """Adds a segment for each request that is one of `firsts`, and gives it to all that name it.

    `ends` are the track's and the lines' so far. Returns the new ones, and each one's first line.
    """
    pairs, low, high, origin = sizes
    counts = firsts == tl.arange(0, firsts.shape[0])
    units = scratch.start_up_units(KEYS) + tl.maximum(tl.cdiv(high - low, KEYS), 1)
    units = tl.where(pairs > 0, units, 0)
    length = tl.cdiv(pairs, ROWS) * units
    lengths, lines = tl.where(counts, length, 0), tl.where(counts, pairs, 0)
    end = ends[0] + tl.gather(tl.cumsum(lengths, 0), firsts, 0)
    line = ends[1] + tl.gather(tl.cumsum(lines, 0), firsts, 0) - pairs
    scratch.write(workspace_ptr, scratch.BEGIN, segments, end - length)
    scratch.write(workspace_ptr, scratch.END, segments, end)
    scratch.write(workspace_ptr, scratch.UNITS, segments, units)
    scratch.write(workspace_ptr, scratch.PAIRS, segments, pairs)
    scratch.write(workspace_ptr, scratch.LINE, segments, line)
    scratch.write(workspace_ptr, scratch.LOW, segments, low)
    scratch.write(workspace_ptr, scratch.HIGH, segments, high)
    scratch.write(workspace_ptr, scratch.ORIGIN, segments, origin)
    return (ends[0] + tl.sum(lengths), ends[1] + tl.sum(lines)), line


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
    KEYS: tl.constexpr,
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
    shared = depth * CACHE[0] // KEYS * KEYS
    is_grouped = (shared >= SHORTEST_PREFIX) & (tokens > queries) & (queries > 0)
    shared, firsts = tl.where(is_grouped, shared, 0), tl.where(is_grouped, firsts, rows)

    pairs = tl.where(is_grouped, tokens * GROUP, 0)
    sizes = pairs, tl.zeros_like(rows), shared, first_token - before
    ends, lines = _lay(workspace_ptr, rows, firsts, sizes, (0, 0), ROWS, KEYS)
    sizes = queries * GROUP, shared, length, first_token
    ends, _ = _lay(workspace_ptr, scratch.MOST_REQUESTS + rows, rows, sizes, ends, ROWS, KEYS)

    for query in range(tl.max(queries)):
        token, exists = first_token + query, query < queries
        scratch.write(workspace_ptr, scratch.REQUEST_OF, token, rows, exists)
        place = lines // GROUP + before + query
        scratch.write(workspace_ptr, scratch.GROUPED, place, token, exists & is_grouped)
    scratch.write(workspace_ptr, scratch.STAMP, 0, tl.where(is_sound, stamp, 0))
    first_of_all = tl.min(tl.where(queries > 0, first_token, T))
    scratch.write(workspace_ptr, scratch.FIRST_TOKEN, 0, first_of_all)
    scratch.write(workspace_ptr, scratch.TOKENS, 0, tl.sum(queries))
    scratch.write(workspace_ptr, scratch.LENGTH, 0, ends[0])
    scratch.write(workspace_ptr, scratch.SHARE, 0, tl.maximum(tl.cdiv(ends[0], programs), 1))
