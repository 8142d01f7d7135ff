"""A layer's core when speculation runs on one checkpoint.

Every decoding row, with drafts or without, goes to vLLM's conv and `verify_tokens`. The prompts,
whose rings trackers.py has folded, go to the layer's usual core as a step of their own.
"""

import copy
from typing import Any, NamedTuple

from torch import Tensor

from ...hosts import vllm
from ..routing import kernels
from ..seam import Loaded
from . import norm
from .layer import core_arguments, metadata_of, usual_core, usual_core_with

CORE = "_gdn_decode_drafts"  # on a layer
_SPLIT = "_gdn_decode_split"  # on a step's metadata, which the layers of a cache group share


class _Split(NamedTuple):
    slots: Tensor
    starts: Tensor
    accepted: Tensor
    prompts: Any  # their metadata, or None
    in_order: bool  # no prompt comes before a decoding row


def _split_of(metadata: Any, most_tokens: int) -> _Split:
    if (split := vars(metadata).get(_SPLIT)) is None:
        rows, prompts = metadata.num_spec_decodes, None
        table = metadata.spec_state_indices_tensor[:rows]
        if table.stride(0) != most_tokens:  # vLLM has compiled its conv for that stride
            table = table[:, :1].repeat(1, most_tokens)
        if metadata.num_prefills:
            prompts = copy.copy(metadata)
            prompts.spec_sequence_masks = prompts.spec_sequence_masks_cpu = None
            prompts.num_spec_decodes = prompts.num_spec_decode_tokens = 0
            prompts.num_actual_tokens = metadata.num_prefill_tokens
        split = vars(metadata)[_SPLIT] = _Split(
            table[:, 0],
            metadata.spec_query_start_loc[: rows + 1],
            metadata.num_accepted_tokens[:rows],
            prompts,
            not prompts or bool(metadata.spec_sequence_masks_cpu[:rows].all()),
        )
    return split


class Core:
    def __init__(self, loaded: Loaded, half_reads: bool):
        self.namespace, self.row = loaded.namespace, loaded.row
        self.half_reads, self.norm = half_reads, norm.Choice(loaded)

    def run(
        self, layer: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor
    ) -> None:
        context, batch = self.namespace["get_forward_context"](), (mixed_qkv, b, a, core_attn_out)
        metadata = metadata_of(layer, context)
        if metadata is not None and metadata.num_decodes:
            raise RuntimeError(
                "vLLM planned a decode step without speculation, whose kernel cannot read "
                "gdn-decode's rings. Start the server with --no-use-replayssm."
            )
        if metadata is None or metadata.spec_sequence_masks is None:
            return usual_core(layer, *batch)
        split = _split_of(metadata, layer.num_spec + 1)
        if not split.prompts:
            normed = self.norm.is_ours(layer, context)
            self._verify(layer, split, *batch, normed=normed)
            return norm.skip_next(layer) if normed else None

        end = metadata.num_spec_decode_tokens
        in_order = slice(end), slice(end, None)
        parts = metadata.spec_token_indx, metadata.non_spec_token_indx
        parts = in_order if split.in_order else parts
        decodes, prompts = ([tensor[part] for tensor in batch] for part in parts)
        self._verify(layer, split, *decodes)
        usual_core_with(split.prompts, layer, context, *prompts)
        if not split.in_order:  # so the parts were copies
            core_attn_out[parts[0]], core_attn_out[parts[1]] = decodes[-1], prompts[-1]
        return None

    def _verify(self, layer: Any, split: _Split, *batch: Tensor, normed: bool = False) -> None:
        (qkv, b, a, out), x = batch, core_arguments(layer, self.namespace, self.row)
        options = norm.arguments(layer, qkv, out) if normed else {}
        qkv = self.namespace[vllm.CONV](
            *(qkv, x["conv_state"], x["conv_weight"], x["conv_bias"], layer.activation),
            conv_state_indices=split.slots,
            num_accepted_tokens=split.accepted,
            query_start_loc=split.starts,
            max_query_len=layer.num_spec + 1,
        )
        trackers = layer._replayssm_ring_start, layer._replayssm_prev_num_accepted
        arguments: tuple = (qkv, a, b, x["A_log"], x["dt_bias"], x["scale"], *layer.kv_cache[1:])
        arguments += (out, split.slots, split.starts, *trackers)
        kernels.verify_tokens(
            *arguments, window=layer.replayssm_buffer_len, half_reads=self.half_reads, **options
        )
