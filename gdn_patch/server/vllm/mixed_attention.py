"""Cuts the attention of a step that holds a prompt in two: its decoding rows, and its prompts.

FlashAttention 3 gives each decoding row a tile of a prompt's size, which walks all its keys alone.
The two parts run at once: the prompts' few, long tiles leave processors idle, and the memory too.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...features import LEAN_STEP
from ..graphs import in_capture
from ..routing import Arguments
from ..states import STATES
from . import host, steps

# Outside these, the second call cost more than it gained: docs/performance.md.
LEAST_KEYS, LEAST_QUERIES = 8192, 256  # of the longest request, and of the longest prompt
_ROWS = range(2, 101)
_BY_ROW = "block_table", "seqused_k", "q_descale", "k_descale", "v_descale"


class Leading(NamedTuple):
    """The decoding rows of a step."""

    rows: int
    tokens: int
    queries: int  # of a row, on average: `paged_attention` needs no true bound


def leading_rows(call: Arguments) -> Leading | None:
    """As the GDN layers are told them. Only the lean step's version check covers that."""
    is_covered = STATES.has_gdn_layers and STATES.has(LEAN_STEP) and not STATES.unreviewed
    is_long = call["max_seqlen_q"] >= LEAST_QUERIES and call.get("max_seqlen_k", 0) >= LEAST_KEYS
    if not (is_covered and is_long and call.get("fa_version") == 3) or in_capture(call["q"]):
        return None
    home = host.module("layer")
    every = home.get_forward_context().attn_metadata.values()
    metadata = next((each for each in every if isinstance(each, home.GDNAttentionMetadata)), None)
    if not metadata or metadata.num_actual_tokens != len(call["q"]):  # a drafter's may differ
        return None
    decodes, prompts, drafts = steps.view_of(metadata)
    if prompts and decodes and not drafts and decodes.rows in _ROWS:
        return Leading(decodes.rows, decodes.rows, 1)
    if prompts and drafts and isinstance(drafts.tokens, slice) and len(drafts.slots) in _ROWS:
        rows, tokens = len(drafts.slots), drafts.tokens.stop
        return Leading(rows, tokens, math.ceil(tokens / rows))
    return None


def _tables(call: Arguments, rows: slice) -> dict[str, Tensor]:
    """A scale without dimensions holds for all rows."""
    return {name: x[rows] for name in _BY_ROW if (x := call.get(name)) is not None and x.ndim}


def call_for(call: Arguments, leading: Leading) -> Arguments:
    own = _tables(call, slice(leading.rows))
    own |= {name: call[name][: leading.tokens] for name in ("q", "out")}
    starts = call["cu_seqlens_q"][: leading.rows + 1]
    return {**call, **own, "cu_seqlens_q": starts, "max_seqlen_q": leading.queries}


def call_after(call: Arguments, leading: Leading) -> Arguments:
    own, starts = _tables(call, slice(leading.rows, None)), call["cu_seqlens_q"][leading.rows :]
    return {**call, **own, "cu_seqlens_q": starts, "scheduler_metadata": None}


@functools.cache
def _second_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream()


def at_once(
    first: Callable[[], object], second: Callable[[], object], device: torch.device
) -> None:
    """`second` gets the processors that `first` leaves, and must allocate nothing."""
    streams = torch.get_device_module(device)
    own, other = streams.current_stream(), _second_stream(device)
    other.wait_stream(own)
    first()
    try:
        with streams.stream(other):
            second()
    finally:
        own.wait_stream(other)
