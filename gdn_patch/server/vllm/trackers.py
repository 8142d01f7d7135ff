"""Puts GDN layers on the ring trackers that vLLM keeps for Mamba2's speculation.

After sampling, vLLM advances each slot's start and count, and moves them with the slot. We give it
longer rings, tell it which rows were prompts, and fold a ring wherever it needs a true state: for
a prefix's snapshot, and before a prompt resumes.
"""

import importlib
import inspect
from collections.abc import Sequence
from typing import Any

import torch

from ...hosts import vllm
from ...hosts.table import Row
from .. import rebind
from ..rebind import Function
from . import boundaries, drafts, folds
from .layer import layers_in

_LAYERS = "_gdn_decode_layers"  # on an engine's model state
_MARKED = "_gdn_decode_marked_prompts"  # likewise


def _our_layers(config: Any) -> list[Any]:
    return [layer for layer in layers_in(config) if drafts.CORE in vars(layer)]


def _fold(layers: Sequence[Any], *rows: torch.Tensor) -> None:
    folds.fold(layers, *rows, half_reads=vars(layers[0])[drafts.CORE].half_reads)


def _fold_resumed_prompts(layers: Sequence[Any], every: dict[str, Any]) -> None:
    """A new prompt's trackers are its slot's last user's. vLLM resets all after the step."""
    slots = torch.stack([every[layer.prefix].non_spec_state_indices_tensor for layer in layers])
    first = layers[0]  # all cache groups have the same starts and counts
    count = first._replayssm_prev_num_accepted[slots[0]] * every[first.prefix].has_initial_state
    _fold(layers, slots, slots, first._replayssm_ring_start[slots[0]], count)


def _mark_prompts(is_prompt: torch.Tensor, metadata: Any, batch: Any) -> bool:
    """Return whether one of them resumes."""
    resumes = batch.num_computed_tokens_np > 0
    if (decodes := metadata.spec_sequence_masks) is None:
        is_prompt.fill_(True)
        return bool(resumes.any())
    torch.logical_not(decodes, out=is_prompt[: len(decodes)])
    return bool((resumes & ~metadata.spec_sequence_masks_cpu.numpy()[: len(resumes)]).any())


def _preparing_steps(stock: Function) -> Function:
    def prepare_attn(state: Any, input_batch: Any, *arguments: Any, **named: Any) -> Any:
        every = stock(state, input_batch, *arguments, **named)
        if _LAYERS not in vars(state):
            vars(state)[_LAYERS] = _our_layers(state.vllm_config)
        layers = vars(state)[_LAYERS]
        if not layers or (metadata := every.get(layers[0].prefix)) is None:  # as for the drafter
            return every
        state._replayssm_query_start_loc = input_batch.query_start_loc
        if metadata.num_prefills:
            vars(state)[_MARKED] = True
            if _mark_prompts(state._is_prefilling_gpu, metadata, input_batch):
                _fold_resumed_prompts(layers, every)
        elif vars(state).pop(_MARKED, False):
            state._is_prefilling_gpu.zero_()
        return every

    return prepare_attn


def _taking_snapshots(stock: Function) -> Function:
    def materialize(plan: Any, num_reqs: int) -> None:
        if drafts.CORE not in vars(plan.mixers[0]):
            return stock(plan, num_reqs)
        rows = plan.src_slots, plan.dst_slots, plan.plan_ring_start, plan.plan_flush_count
        return _fold(plan.mixers, *(table[..., :num_reqs] for table in rows))

    return materialize


def _copying_rings(stock: Function) -> Function:
    def copy_functions(spec: Any, layer: Any, by_type: Any) -> Any:
        if drafts.CORE not in vars(layer):
            return stock(spec, layer, by_type)
        conv, whole = by_type[spec.mamba_type]
        return conv, *[whole] * 4

    return copy_functions


def _with_room_for_drafts(stock: Function) -> Function:
    def state_shape(*arguments: Any, **named: Any) -> Any:
        conv, state, *rings = stock(*arguments, **named)
        given = inspect.signature(stock).bind(*arguments, **named).arguments
        if most := given.get("num_spec"):
            rings = [(heads, length + most + 1, *width) for heads, length, *width in rings]
        return conv, state, *rings

    return state_shape


def install(row: Row) -> None:
    """In a worker, while the model is built."""

    def module(role: str) -> Any:
        return importlib.import_module(row.modules[role])

    state, copies = module("model state").MambaHybridModelState, module("state copies")
    rebind.for_good(state, "prepare_attn", _preparing_steps)
    rebind.for_good(state, "preprocess_state", boundaries.skipping_moves)
    context = copies.MambaSpecDecodeGPUContext
    rebind.for_good(context, "run_fused_postprocess_align", boundaries.skipping_conv_snapshots)
    rebind.for_good(module("ring counts").ReplaySSMModelContext, "_materialize", _taking_snapshots)
    rebind.for_good(copies, vllm.COPY_FUNCTIONS, _copying_rings)
    shapes = module("state shapes").MambaStateShapeCalculator
    rebind.for_good(shapes, vllm.STATE_SHAPE, _with_room_for_drafts)
