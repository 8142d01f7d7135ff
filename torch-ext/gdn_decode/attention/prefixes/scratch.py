"""What the four kernels leave each other in the workspace.

A *segment* is some keys with the (query, head) pairs that read them under one KV head: a group's
prefix, or the rest of one request. Its pairs are cut into *tiles*. All tiles lie end to end on one
*track*, counted in units of KEYS keys, and each program of a KV head takes an equal share of that.

The pairs of all segments are numbered too, as *lines*. Program p leaves what it has for a line in
cell p ROWS + line. A later program never has an earlier tile, so no two results meet in one cell.
"""

import triton
import triton.language as tl

from ..schedules import FEW_QUERIES
from ..work import NOTES, as_integers

MOST_REQUESTS = tl.constexpr(256)
MOST_QUERIES = tl.constexpr(FEW_QUERIES)  # of a request in a group
MOST_TOKENS = tl.constexpr(MOST_REQUESTS.value * FEW_QUERIES)
START_UP = tl.constexpr(64)  # starting on a tile takes as long as so many keys

# Words. STAMP stands for the sizes that the plan was made for. An ordinary call overwrites it.
STAMP, FIRST_TOKEN, TOKENS, LENGTH, SHARE = map(tl.constexpr, range(5))

# Tables, with a request's group at its own index and its own segment MOST_REQUESTS later.
SEGMENTS = tl.constexpr(2 * MOST_REQUESTS.value)
(
    BEGIN,  # on the track
    END,
    UNITS,  # of each tile, its start-up included. 0: the request is in no group
    PAIRS,
    LINE,  # of the first pair
    LOW,  # its keys
    HIGH,
    ORIGIN,  # a token's place in the segment is its index minus this
    LEADER,  # the first request that has the prefix which this one would like to share
    DEPTH,  # of that prefix, in blocks
    _TABLES_END,
) = (tl.constexpr(NOTES.value + table * SEGMENTS.value) for table in range(11))
REQUEST_OF = _TABLES_END  # each token
GROUPED = tl.constexpr(REQUEST_OF.value + MOST_TOKENS.value)  # the groups' tokens, line by line
CELLS = tl.constexpr(GROUPED.value + MOST_TOKENS.value)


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
def start_up_units(KEYS: tl.constexpr) -> tl.tensor:
    return (START_UP + KEYS - 1) // KEYS


@triton.jit
def programs_of(
    begin: tl.tensor, units: tl.tensor, share: tl.tensor, KEYS: tl.constexpr
) -> tl.tuple:
    """The first that has keys of the tile at `begin`, and how many do."""
    first = (begin + start_up_units(KEYS)) // share
    return first, (begin + units - 1) // share + 1 - first


@triton.jit
def cell_at(
    workspace_ptr: tl.tensor, cell: tl.tensor, head: tl.tensor, H: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    return workspace_ptr + CELLS + (cell * H + head) * (NOTES + WIDTH)
