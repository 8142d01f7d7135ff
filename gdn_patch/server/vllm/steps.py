"""A step's metadata as the core sees it, and cut down again for rows that go back to vLLM.

The layers of a cache group share their metadata, so each result is kept on it.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ...hosts.vllm import names
from ..core.views import Decodes, Drafts, Prompts, Rows, Step
from ..states import STATES

T = TypeVar("T")
_OURS = "_gdn_decode_"


def _kept(make: Callable[..., T]) -> Callable[..., T]:
    name = f"{_OURS}{make.__name__}"

    @functools.wraps(make)
    def get(metadata: Any, *others: Any) -> T:
        if name not in vars(metadata):
            vars(metadata)[name] = make(metadata, *others)
        return vars(metadata)[name]

    return get


def _decodes(metadata: Any) -> Decodes:
    slots = metadata.non_spec_state_indices_tensor
    if not metadata.num_prefills:
        return Decodes(rows := metadata.num_actual_tokens, slots[:rows], None)
    return Decodes(rows := metadata.num_decodes, slots[:rows], metadata.has_initial_state[:rows])


def _prompts(metadata: Any) -> Prompts:
    first, end = metadata.num_decodes, metadata.num_decodes + metadata.num_prefills
    checkpoint = getattr(metadata, "checkpoint", None)
    checkpoints = (checkpoint.checkpoint_offsets, checkpoint.state_indices) if checkpoint else ()
    return Prompts(
        metadata.num_prefills,
        metadata.num_prefill_tokens,
        metadata.non_spec_state_indices_tensor[first:end],
        metadata.non_spec_query_start_loc[first : end + 1],
        metadata.has_initial_state[first:end],
        *(table[first:end] for table in checkpoints),
    )


def _drafts(metadata: Any) -> Drafts:
    rows, end = metadata.num_spec_decodes, metadata.num_spec_decode_tokens
    slots, starts = metadata.spec_state_indices_tensor[:rows, 0], metadata.spec_query_start_loc
    is_draft = getattr(metadata, "spec_sequence_masks_cpu", None)
    if not metadata.num_prefills:
        accepted = metadata.num_accepted_tokens[:rows]
        return Drafts(slots, starts[: rows + 1], slice(end), slice(end, None), accepted)
    if is_draft is not None and is_draft[:rows].all():
        return Drafts(slots, starts[: rows + 1], slice(end), slice(end, None))
    return Drafts(slots, starts[: rows + 1], metadata.spec_token_indx, metadata.non_spec_token_indx)


@_kept
def view_of(metadata: Any) -> Step:
    return Step(
        _decodes(metadata) if metadata.num_decodes else None,
        _prompts(metadata) if metadata.num_prefills else None,
        None if metadata.spec_sequence_masks is None else _drafts(metadata),
    )


def defaults_of(owner: Any) -> dict[str, Any]:
    """Of a dataclass's fields."""
    fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
    made = {f.name: f.default_factory() for f in fields if callable(f.default_factory)}
    return {field.name: field.default for field in fields} | made


def _unknown_field(owner: Any) -> str | None:
    for name in sorted(vars(owner).keys() - STATES.known_fields):
        value, default = vars(owner)[name], defaults_of(owner).get(name)
        is_off = type(value) is type(default) and not torch.is_tensor(value) and value == default
        if not (is_off or name.startswith(_OURS)):
            return name
    return None


@_kept
def unknown_field(metadata: Any) -> str | None:
    """One that no tested release has, and that is off its default."""
    checkpoint = getattr(metadata, "checkpoint", None)
    return _unknown_field(metadata) or (checkpoint and _unknown_field(checkpoint))


def made_up_decodes(like: Any, slots: torch.Tensor) -> Any:
    """It loses all other tables, which may name slots that a made-up pool lacks."""
    made, rows = copy.copy(like), len(slots)
    vars(made).clear()
    for name, value in vars(like).items():
        if not name.startswith(_OURS):
            vars(made)[name] = None if torch.is_tensor(value) else value
    made.num_decodes = made.num_decode_tokens = made.num_actual_tokens = rows
    made.non_spec_state_indices_tensor = slots
    made.non_spec_query_start_loc = torch.arange(rows + 1).to(slots)
    return made


@_kept
def conv_tables_for_drafts(metadata: Any, most_tokens: int) -> dict[str, Any]:
    rows = metadata.num_spec_decodes
    table = metadata.spec_state_indices_tensor[:rows]
    if table.stride(0) != most_tokens:  # vLLM has compiled its conv for that stride
        table = table[:, :1].repeat(1, most_tokens)
    return {
        "conv_state_indices": table[:, 0],
        "num_accepted_tokens": metadata.num_accepted_tokens[:rows],
        "query_start_loc": metadata.spec_query_start_loc[: rows + 1],
        "max_query_len": most_tokens,
    }


@_kept
def decodes(metadata: Any) -> Any:
    """As a step of their own, with slots laid out as in those that vLLM has compiled for."""
    alone, slots = copy.copy(metadata), metadata.non_spec_state_indices_tensor
    rows = alone.num_actual_tokens = metadata.num_decodes
    alone.non_spec_state_indices_tensor = slots.new_empty(rows).copy_(slots[:rows])
    return alone


@_kept
def _prompts_alone(metadata: Any) -> Any:
    alone, slots = copy.copy(metadata), metadata.non_spec_state_indices_tensor
    if metadata.spec_sequence_masks is not None:  # the core has taken their tokens out
        alone.spec_sequence_masks = alone.spec_sequence_masks_cpu = None
        alone.num_spec_decodes = alone.num_spec_decode_tokens = 0
        alone.num_actual_tokens = metadata.num_prefill_tokens
        return alone
    # Decoding rows become padding, so that all other tables hold. vLLM compiles for each stride.
    padded = torch.empty_strided(
        slots.shape, slots.stride(), dtype=slots.dtype, device=slots.device
    )
    alone.non_spec_state_indices_tensor = padded.copy_(slots)
    padded[: metadata.num_decodes].zero_()
    return alone


class Later:
    """For tables that are yet to be built. It lies in the first of their fields."""

    def __init__(self, build: Callable[[], tuple[Any, ...]]):
        self.build = functools.cache(build)  # cache groups may share it


def for_stock(metadata: Any, rows: Rows) -> Any:
    for fields in (names.CONV_TABLE_FIELDS, names.CHUNK_TABLE_FIELDS):
        if isinstance(later := getattr(metadata, fields[0], None), Later):
            vars(metadata).update(zip(fields, later.build(), strict=True))
    return _prompts_alone(metadata) if rows is Rows.PROMPTS else metadata
