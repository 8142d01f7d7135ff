"""Cuts the attention of a step that holds a prompt in two: its decoding rows, and its prompts.

FlashAttention 3 gives each decoding row a tile of a prompt's size, which walks all its keys alone.
"""

from typing import NamedTuple

from ...features import LEAN_STEP
from ..graphs import in_capture
from ..routing import Arguments
from ..states import STATES
from . import host, steps

LEAST_KEYS = 8192  # of the longest request. With fewer, the second call's Python could cost more.
_BY_ROW = "block_table", "seqused_k", "q_descale", "k_descale", "v_descale"
_PARTS = "_gdn_decode_parts"  # on vLLM's forward context


class _Tables(NamedTuple):
    whole: Arguments  # the call that they were cut from
    tokens: int  # of the decoding rows
    decodes: Arguments
    prompts: Arguments


def _leading_rows(every: dict[str, object], call: Arguments) -> tuple[int, int, int] | None:
    """The decoding rows, their tokens and the most in one, as the GDN layers are told them."""
    kind = host.module("metadata").GDNAttentionMetadata
    metadata = next((each for each in every.values() if isinstance(each, kind)), None)
    if not metadata or metadata.num_actual_tokens != len(call["q"]):
        return None
    decodes, prompts, drafts = steps.view_of(metadata)
    if prompts and decodes and not drafts:
        return decodes.rows, decodes.rows, 1
    if prompts and drafts and isinstance(drafts.tokens, slice):
        return len(drafts.slots), drafts.tokens.stop, -(-drafts.tokens.stop // len(drafts.slots))
    return None


def _cut(call: Arguments, rows: int, tokens: int, queries: int) -> _Tables:
    tables = {name: x for name in _BY_ROW if (x := call.get(name)) is not None}
    starts = call["cu_seqlens_q"]
    decodes = {name: x[:rows] for name, x in tables.items()}
    prompts = {name: x[rows:] for name, x in tables.items()}
    decodes |= {"cu_seqlens_q": starts[: rows + 1], "max_seqlen_q": queries}
    prompts |= {"cu_seqlens_q": starts[rows:], "scheduler_metadata": None}
    return _Tables(call, tokens, decodes, prompts)


def parts_of(call: Arguments) -> tuple[Arguments, Arguments] | None:
    """Only the lean step's version check covers the metadata that this reads."""
    is_covered = STATES.has_gdn_layers and STATES.has(LEAN_STEP) and not STATES.unreviewed
    is_long = call.get("fa_version") == 3 and call["max_seqlen_k"] >= LEAST_KEYS
    if not (is_covered and is_long) or in_capture(call["q"]):
        return None
    context = host.module("layer").get_forward_context()
    if not (leading := _leading_rows(context.attn_metadata, call)):
        return None
    own = _cut(call, *leading)
    kept = vars(context).get(_PARTS)
    if not kept or any(kept.whole[name] is not call[name] for name in _BY_ROW[:2]):
        kept = vars(context)[_PARTS] = own
    same = {name: kept.decodes[name] for name in (*_BY_ROW[:2], "cu_seqlens_q")}
    tokens = {name: call[name][: own.tokens] for name in ("q", "out")}
    return {**call, **own.decodes, **same, **tokens}, {**call, **own.prompts}
