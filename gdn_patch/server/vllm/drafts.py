"""Speculation on one checkpoint, between the steps. It stands on vLLM's ring trackers.

After sampling, vLLM advances each slot's start and count, and moves them with the slot. We fold a
ring wherever a plain state is needed: for a prefix's snapshot (the binding does that), before
a prompt resumes, and where prefix caching may keep a state from the middle of a block.
"""

from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from .. import patching
from ..core.ring_store import Numbers, staged
from ..core.rings import Rings
from ..patching import Function
from . import host
from .layer import LayerView, rings_of


def reach(config: Any) -> tuple[int, int]:
    """How far a row's last step and this one may lie behind its count of tokens, and ahead of it.

    The CPU counts as if the steps in flight had no rejection. Without drafts it is right.
    """
    if not (drafts := config.num_speculative_tokens):
        return 0, 0
    return config.max_concurrent_batches * (drafts + 1) + 1, drafts + 1


def is_mid_block(batch: Any, config: Any, block_size: int) -> bool:
    """Whether each row's last step and this one surely lie inside one block."""
    (behind, ahead), computed = reach(config), batch.num_computed_tokens_np
    if batch.has_prefill or batch.num_scheduled_tokens.max(initial=0) > ahead:
        return False
    return bool(
        ((computed - behind).clip(0) // block_size == (computed + ahead) // block_size).all()
    )


def _snapshot_convs(
    stock: Function, copies: Any, num_reqs: int, accepted: Any, *others: Any, **named: Any
) -> None:
    plan = copies.replayssm
    if plan and not plan.materialize_prefixes and rings_of(plan.mixers[0]):
        copies.num_accepted_tokens_snapshot.copy_(accepted)  # the trackers read this one
    else:
        stock(copies, num_reqs, accepted, *others, **named)


class Speculation:
    """The model state calls it."""

    def __init__(self, rings: Rings, layers: Sequence[LayerView]):
        self.rings, self.layers = rings, layers
        self.hits: list[int] = []  # requests that start from a cached prefix in the next step
        self.has_marked_prompts = False  # for the binding
        self.due: tuple[Tensor, Numbers] | None = None  # slots and requests, to fold after the step
        copies = host.module("state copies").MambaSpecDecodeGPUContext
        patching.replace(copies, "run_fused_postprocess_align", _snapshot_convs, lasting=True)

    def add(self, request: int, computed_tokens: int) -> None:
        if computed_tokens:
            self.hits.append(request)

    def skips_copies(self, state: Any, batch: Any) -> bool:
        """Only the GPU knows how many drafts were accepted, so vLLM launches its copies and
        snapshots at every step. Most find nothing to do, while a lone user waits for that Python.
        """
        if not (plan := state.prefix_caching and state._mamba_ctx.replayssm):
            return False
        skips = not self.hits and is_mid_block(batch, state.vllm_config, plan.mamba_block_size)
        plan.materialize_prefixes = not skips  # which holds until after sampling
        return skips

    def after_moves(self, state: Any, batch: Any) -> None:
        if self.hits and state.prefix_caching:
            host.binding().empty_rings_of_hits(state, batch, self.hits)
        self.hits = []

    def before_step(self, state: Any, batch: Any, every: dict[str, Any]) -> None:
        if (metadata := every.get(self.layers[0].layer.prefix)) is None:  # as for the drafter
            return
        host.binding().mark_prompts(self, state, batch, metadata)
        if batch is not state.real_batch:
            return
        requests, masks = batch.idx_mapping_np, metadata.spec_sequence_masks_cpu
        is_draft = numpy.zeros(len(requests), bool) if masks is None else masks.numpy()
        is_draft = is_draft[: len(requests)]
        if self.rings.store:
            self.rings.store.send(requests, requests[is_draft])
        if metadata.num_prefills and batch.num_computed_tokens_np[~is_draft].any():
            self._fold_resumed_prompts(every, requests[~is_draft], metadata.has_initial_state)
        if batch.has_prefill and (unit := state.cache_config.prefix_match_unit):
            # A prompt's chunk of one token runs as a draft row, and may end on a unit.
            ends = batch.num_computed_tokens_np + 1
            is_due = batch.is_prefilling_np & (ends % unit == 0) & (ends < batch.prefill_len_np)
            if len(rows := numpy.flatnonzero(is_due[is_draft])):
                own = (every[view.layer.prefix] for view in self.layers)
                slots = torch.stack([each.spec_state_indices_tensor[:, 0] for each in own])
                self.due = slots[:, self._on_gpu(rows)], requests[is_draft][rows]

    def after_step(self) -> None:
        if self.due:
            (slots, requests), self.due = self.due, None
            self._fold(slots, requests, 1)
            for view, own in zip(self.layers, slots.long(), strict=True):
                view.trackers()["ring_count"].index_fill_(0, own, 0)

    def _on_gpu(self, numbers: Numbers) -> Tensor:
        device = self.rings.ages.device
        return staged(numbers, device).to(device, non_blocking=True)

    def _fold(self, slots: Tensor, requests: Numbers, has_state: Tensor | int) -> None:
        trackers = self.layers[0].trackers()  # all cache groups have the same starts and counts
        start, count = trackers["ring_start"][slots[0]], trackers["ring_count"][slots[0]]
        rings = None
        if store := self.rings.store:  # any further slots are a graph's padding
            rings = self._on_gpu(numpy.resize(store.by_request[requests], len(start)))
        self.rings.fold(self.layers, slots, slots, start, count * has_state, rings)

    def _fold_resumed_prompts(
        self, every: dict[str, Any], requests: Numbers, has_state: Tensor
    ) -> None:
        """A new prompt's trackers are its slot's last user's. vLLM resets all after the step."""
        tables = (every[view.layer.prefix].non_spec_state_indices_tensor for view in self.layers)
        self._fold(torch.stack(list(tables)), requests, has_state)
