"""What the four kernels leave each other in the workspace.

A *segment* is some keys with the (query, head) pairs that read them under one KV head: a group's
prefix, or the rest of one request. Its pairs are cut into *tiles*. All tiles lie end to end on one
*track*, which measures time, and each program of a KV head takes an equal share of that. A tile is
a start-up and then *steps* of STEP keys. A step goes to the program in whose share it begins.

The pairs of all segments are numbered too, as *lines*. Program p leaves what it has for a line in
cell p ROWS + line. A later program never has an earlier tile, so no two results meet in one cell.
"""

import triton
import triton.language as tl

from ..schedules import FEW_QUERIES
from ..work import NOTES, as_integers
from .schedules import MOST_PROGRAMS

MOST_REQUESTS = tl.constexpr(256)
MOST_QUERIES = tl.constexpr(FEW_QUERIES)  # of a request in a group
MOST_TOKENS = tl.constexpr(MOST_REQUESTS.value * FEW_QUERIES)
LOW_ROWS = tl.constexpr(16)  # a segment with no more pairs takes smaller products

# Words. STAMP stands for the sizes that the plan was made for. An ordinary call overwrites it.
STAMP, FIRST_TOKEN, TOKENS, LENGTH, SHARE, GROUPS, TO_JOIN = map(tl.constexpr, range(7))

# A record for each segment, in the track's order. The groups come first.
RECORD = tl.constexpr(8)
(
    BEGIN,  # on the track
    UNITS,  # the length of each tile there
    PAIRS,
    LINE,  # of the first pair
    LOW,  # its keys
    HIGH,
    ORIGIN,  # the first token, unless it is a group's
    ROW,  # of the block table
) = (tl.constexpr(NOTES.value + word) for word in range(RECORD.value))

# By request: the first one with the prefix that it would like to share, and that prefix's blocks
LEADER = tl.constexpr(NOTES.value + 2 * MOST_REQUESTS.value * RECORD.value)
DEPTH = tl.constexpr(LEADER.value + MOST_REQUESTS.value)
FIRST_SEGMENT = tl.constexpr(DEPTH.value + MOST_REQUESTS.value)  # by program
(
    REQUEST_OF,  # each token
    GROUPED,  # the groups' tokens, line by line
    JOINED,  # the TO_JOIN tokens that may have several cells. The rest is in their order:
    SHARED_SEGMENT,  # -1 outside a group
    OWN_SEGMENT,
    PLACE,  # among the group's tokens
    CELLS,
) = (
    tl.constexpr(FIRST_SEGMENT.value + MOST_PROGRAMS + table * MOST_TOKENS.value)
    for table in range(7)
)


@triton.jit
def read(
    workspace_ptr: tl.tensor, TABLE: tl.constexpr, index: tl.tensor, mask: tl.tensor | None = None
) -> tl.tensor:
    """Outside the mask, 0."""
    return tl.load(as_integers(workspace_ptr) + TABLE + index, mask, None if mask is None else 0)


@triton.jit
def write(
    workspace_ptr: tl.tensor,
    TABLE: tl.constexpr,
    index: tl.tensor,
    x: tl.tensor,
    mask: tl.tensor | None = None,
) -> None:
    tl.store(as_integers(workspace_ptr) + TABLE + index, x, mask)


@triton.jit
def field(
    workspace_ptr: tl.tensor, NAME: tl.constexpr, segment: tl.tensor, mask: tl.tensor | None = None
) -> tl.tensor:
    return read(workspace_ptr, NAME, segment * RECORD, mask)


@triton.jit
def write_record(
    workspace_ptr: tl.tensor, segment: tl.tensor, fields: tl.tuple, mask: tl.tensor
) -> None:
    for word in tl.static_range(RECORD):
        write(workspace_ptr, BEGIN + word, segment * RECORD, fields[word], mask)


@triton.jit
def step_cost(pairs: tl.tensor, COSTS: tl.constexpr) -> tl.tensor:
    """COSTS are the lengths on the track of a start-up, a low tile's step and a tall one's."""
    return tl.where(pairs > LOW_ROWS, COSTS[2], COSTS[1])


@triton.jit
def programs_of(
    begin: tl.tensor, units: tl.tensor, pairs: tl.tensor, share: tl.tensor, COSTS: tl.constexpr
) -> tl.tuple:
    """The first that has a step of the tile at `begin`, and how many do."""
    first = (begin + COSTS[0]) // share
    return first, (begin + units - step_cost(pairs, COSTS)) // share + 1 - first


@triton.jit
def cell_at(
    workspace_ptr: tl.tensor, cell: tl.tensor, head: tl.tensor, H: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    return workspace_ptr + CELLS + (cell * H + head) * (NOTES + WIDTH)
