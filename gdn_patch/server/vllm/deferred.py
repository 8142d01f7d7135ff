"""A layer's core with deferred writes and without speculation.

In a step with enough decoding rows they go to `deferred_step`. All else goes to the layer's usual
core, which is told of no rings: ledger.py folds a slot before that core reads it.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..routing import kernels
from ..seam import Loaded
from . import folds, norm
from .layer import (
    DECODES_TAKEN,
    channels_first,
    core_arguments,
    metadata_of,
    replace_core,
    trial_arguments,
    usual_core,
    usual_core_with,
)

_PROMPTS = "_gdn_decode_prompts"  # on a step's metadata, which the layers of a cache group share


def _without_decodes(metadata: Any) -> Any:
    """They become padding, so that all of the step's other tables hold as they are."""
    if (prompts := vars(metadata).get(_PROMPTS)) is None:
        prompts = vars(metadata)[_PROMPTS] = copy.copy(metadata)
        slots = prompts.non_spec_state_indices_tensor = metadata.non_spec_state_indices_tensor * 1
        slots[: metadata.num_decodes].zero_()
        vars(prompts)[DECODES_TAKEN] = True
    return prompts


class Core:
    """One for all of an engine's layers."""

    def __init__(self, loaded: Loaded, fewest_rows: int, half_reads: bool):
        self.namespace, self.row = loaded.namespace, loaded.row
        self.fewest_rows, self.half_reads = fewest_rows, half_reads
        self.norm = norm.Choice(loaded)
        self.ages = torch.empty(0)  # by row; the ledger allocates and fills it

    def rows_to_defer(self, metadata: Any) -> int:
        """They lead the batch. A graph's padding counts, so a replay chooses as its capture did."""
        if metadata is None:
            return 0
        rows = metadata.num_decodes if metadata.num_prefills else metadata.num_actual_tokens
        return rows if rows >= self.fewest_rows else 0

    def run(
        self, layer: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor
    ) -> None:
        context, batch = self.namespace["get_forward_context"](), (mixed_qkv, b, a, core_attn_out)
        metadata = metadata_of(layer, context)
        if not (rows := self.rows_to_defer(metadata)):
            return usual_core(layer, *batch)
        if metadata.num_prefills:  # first, as vLLM's prefill writes all rows of the output
            usual_core_with(_without_decodes(metadata), layer, context, *batch)
        slots = metadata.non_spec_state_indices_tensor[:rows]
        qkv, b, a, out = (tensor[: len(slots)] for tensor in batch)
        normed = not metadata.num_prefills and self.norm.is_ours(layer, context)
        x = core_arguments(layer, self.namespace, self.row)
        x["d_cache"], x["k_cache"], x["g_cache"] = layer.kv_cache[2:]
        x |= norm.arguments(layer, qkv, out) if normed else {}
        x |= {"ages": self.ages, "half_reads": self.half_reads}
        kernels.deferred_step(qkv, a, b, out=out, indices=slots, **x)
        return norm.skip_next(layer) if normed else None


def try_kernels(layer: Any, loaded: Loaded, half_reads: bool) -> None:
    """On a padded row."""
    token, pools, out = trial_arguments(layer)
    zero = out.new_zeros(1, dtype=torch.int32)
    history = out.new_zeros(1, *layer.get_state_shape()[0], dtype=layer.get_state_dtype()[0])
    x: dict[str, Any] = {
        "conv_state": channels_first(history, loaded.namespace),
        "conv_weight": layer.conv1d.weight.squeeze(1),
        "conv_bias": layer.conv1d.bias,
        "half_reads": half_reads,
    }
    step: Callable[..., Tensor] = kernels.deferred_step
    for more in ({}, norm.arguments_for_a_trial(layer, out)):
        step(*token, *pools, out, zero, zero, **x, **more)
    folds.try_on_padding(pools, half_reads)


def take_over(layers: Sequence[Any], core: Core) -> None:
    for layer in layers:
        layer.use_replayssm = False  # or vLLM would plan flushes of its own
        replace_core(layer, core.run)
