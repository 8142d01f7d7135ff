"""vLLM 0.35. It has ring trackers only for Mamba2's drafts, so we put GDN layers on those."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....hosts.vllm import names
from ... import patching
from ...core.rings import Rings
from ...patching import Function
from .. import host
from ..drafts import Speculation
from ..layer import rings_of, view_of
from ..pages import Page
from . import base


def _take_snapshots(stock: Function, plan: Any, num_reqs: int) -> None:
    if not (rings := rings_of(plan.mixers[0])):
        return stock(plan, num_reqs)
    tables = plan.src_slots, plan.dst_slots, plan.plan_ring_start, plan.plan_flush_count
    return rings.take_snapshots([*map(view_of, plan.mixers)], tables, num_reqs)


def _copy_rings_too(stock: Function, spec: Any, layer: Any, by_type: Any) -> Any:
    if not ((rings := rings_of(layer)) and rings.window):
        return stock(spec, layer, by_type)
    conv, whole = by_type[spec.mamba_type]
    return conv, *[whole] * 4


class Binding(base.Binding):
    def empty_rings(self, layer: Any, slots: Tensor) -> None:
        if layer._plans_replayssm_decode:
            layer._replayssm_ring_start.index_fill_(0, slots.long(), 0)

    def page(self, page: Page, config: Any) -> Page:
        """With room for a step's drafts."""
        if not (drafts := config.num_speculative_tokens):
            return page
        conv, state, *rings = page.shapes
        rings = [(heads, length + drafts + 1, *width) for heads, length, *width in rings]
        return page._replace(shapes=(conv, state, *rings))

    def install_speculation(self, layers: Sequence[Any], rings: Rings) -> None:
        for layer in layers:
            vars(layer)["A"] = layer.A_log  # it is only asked for its dtype and address
        plan = host.module("ring counts").ReplaySSMModelContext
        patching.replace(plan, "_materialize", _take_snapshots, lasting=True)
        copies = host.module("state copies")
        patching.replace(copies, names.COPY_FUNCTIONS, _copy_rings_too, lasting=True)

    def mark_prompts(self, speculation: Speculation, state: Any, batch: Any, step: Any) -> None:
        state._replayssm_query_start_loc = batch.query_start_loc
        is_prompt, is_draft = state._is_prefilling_gpu, step.spec_sequence_masks
        if step.num_prefills and is_draft is None:
            is_prompt.fill_(True)
        elif step.num_prefills:
            torch.logical_not(is_draft, out=is_prompt[: len(is_draft)])
        elif speculation.has_marked_prompts:
            is_prompt.zero_()
        speculation.has_marked_prompts = bool(step.num_prefills)
