"""The many-token kernel, for speculative and mixed batches."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...hosts import vllm
from .. import fallback, plugins
from ..rebind import Function
from ..routing import Arguments, Batch, kernels, ours_runs, route
from ..seam import Loaded
from .layer import methods, replace_function, replace_method, shape_of_layer

_IN_PLACE = "_gdn_decode_qkv_in_place"  # on a layer


def _describe(call: Arguments) -> Batch:
    if (state := call["initial_state"]) is None:
        raise ValueError("there is no pool")
    (B, T, H, K), (_, _, HV, V) = call["k"].shape, call["v"].shape
    starts = call.get("cu_seqlens")
    requests = B if starts is None else starts.shape[0] - 1
    variant = kernels.tokens.schedules.variant_for(requests, B * T)
    shape = kernels.delta_rule.schedule.Shape(H, HV, K, V, state.dtype)
    return Batch(variant, shape, call["v"].device, requests * HV)


def _ours_takes_all_tokens(layer: Any, device: torch.device) -> bool:
    shape = shape_of_layer(layer)
    variants = kernels.tokens.schedules.SEVERAL.group
    return all(all(ours_runs(vllm.VLLM, variant, shape, device).values) for variant in variants)


def _qkv_in_place(namespace: dict[str, Any], stock: Function) -> Function:
    def rearrange(layer: Any, mixed_qkv: Tensor | None) -> Any:
        if mixed_qkv is None or mixed_qkv.stride(1) != 1:
            return NotImplemented
        # Others' code may need the copies.
        users = {vllm.TOKENS: namespace[vllm.TOKENS], **methods(layer, vllm.CORE)}
        if plugins.changed(vllm.VLLM, vllm.QKV_IN_PLACE, {vllm.REARRANGE: stock, **users}):
            return NotImplemented
        if _IN_PLACE not in vars(layer):  # vLLM's own kernel would copy each of the three
            vars(layer)[_IN_PLACE] = _ours_takes_all_tokens(layer, mixed_qkv.device)
        if not vars(layer)[_IN_PLACE] or vllm.MIXED_BATCHES.name in fallback.turned_off:
            return NotImplemented
        K, V = layer.head_k_dim, layer.head_v_dim
        keys = layer.key_dim // layer.tp_size
        q, k, v = mixed_qkv[None].split([keys, keys, mixed_qkv.shape[1] - 2 * keys], dim=2)
        return q.unflatten(2, (-1, K)), k.unflatten(2, (-1, K)), v.unflatten(2, (-1, V))

    return fallback.or_stock(vllm.VLLM, vllm.QKV_IN_PLACE, rearrange, stock)


def attach(layer: Loaded) -> None:
    ours = kernels.fused_sigmoid_gating_delta_rule_update
    wrap = partial(
        route, layer.host, vllm.MIXED_BATCHES, ours, _describe, first_slot=layer.row.first_slot
    )
    replace_function(layer, "tokens", vllm.TOKENS, wrap)


def attach_qkv_in_place(layer: Loaded) -> None:
    replace_method(layer, vllm.REARRANGE, partial(_qkv_in_place, layer.namespace))
