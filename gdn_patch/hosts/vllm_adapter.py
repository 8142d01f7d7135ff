"""Our kernels, in the form in which vLLM calls them."""

import importlib
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import rebind, routing, vllm, vllm_half_reads, vllm_step
from .rebind import Function
from .routing import Sizes, kernels
from .table import Row
from .vllm import VLLM

_IN_PLACE = "_gdn_decode_qkv_in_place"  # on a layer


def _describe_tokens(
    A_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor, q: Tensor, k: Tensor, v: Tensor,
    beta: float = 1, threshold: float = 20, scale: Any = None, initial_state: Any = None,
    inplace_final_state: bool = True, cu_seqlens: Any = None, *_: Any, **__: Any,
) -> tuple[str, Sizes, torch.device, int]:  # fmt: skip
    if initial_state is None:
        raise ValueError("there is no pool")
    (B, T, H, K), (_B, _T, HV, V) = k.shape, v.shape
    requests = B if cu_seqlens is None else cu_seqlens.shape[0] - 1
    kernel = kernels.tokens.variant(single=requests >= B * T)
    return kernel, (H, HV, K, V, initial_state.dtype), v.device, requests


def _describe_replay(*arguments: Any, **named: Any) -> tuple[str, Sizes, torch.device, int]:
    if len(arguments) > 15 or named.keys() & {"block_v", "num_warps", "num_stages", "nk"}:
        raise ValueError("the caller is tuning vLLM's own kernel")
    return routing.describe_packed("replay", *arguments, **named)


def _ours_takes_all_tokens(layer: Any, device: torch.device) -> bool:
    H, HV = layer.num_k_heads // layer.tp_size, layer.num_v_heads // layer.tp_size
    sizes = H, HV, layer.head_k_dim, layer.head_v_dim, layer.get_state_dtype()[1]
    variants = map(kernels.tokens.variant, (False, True))
    return all(ours for v in variants for _, ours in routing.ours_runs(VLLM, v, sizes, device))


def _qkv_in_place(stock: Function) -> Function:
    def rearrange(layer: Any, mixed_qkv: Tensor | None) -> Any:
        if mixed_qkv is None or mixed_qkv.stride(1) != 1:
            return stock(layer, mixed_qkv)
        if _IN_PLACE not in vars(layer):  # vLLM's own kernel would copy each of the three
            vars(layer)[_IN_PLACE] = _ours_takes_all_tokens(layer, mixed_qkv.device)
        if not vars(layer)[_IN_PLACE]:
            return stock(layer, mixed_qkv)
        K, V = layer.head_k_dim, layer.head_v_dim
        keys = layer.key_dim // layer.tp_size
        q, k, v = mixed_qkv[None].split([keys, keys, mixed_qkv.shape[1] - 2 * keys], dim=2)
        return q.unflatten(2, (-1, K)), k.unflatten(2, (-1, K)), v.unflatten(2, (-1, V))

    return rearrange


def _attach_layer(namespace: dict[str, Any], row: Row, replacements: Collection[str]) -> None:
    layer_class = rebind.class_with(namespace, vllm.DECODE)
    prefetch = vllm.STATE_PREFETCH.name in replacements
    rebind.here(namespace, vllm.PACKED, partial(routing.packed, VLLM, row, prefetch=prefetch))
    for replacement, role, name, describe in (
        (vllm.MIXED_BATCHES, "tokens", vllm.TOKENS, _describe_tokens),
        (vllm.REPLAY_DECODE, "replay", vllm.REPLAY, _describe_replay),
    ):
        if replacement.name in replacements:
            home = vars(importlib.import_module(row.modules[role]))  # the layer has imported it
            wrap = partial(routing.route, VLLM, name, describe, first_slot=row.first_slot)
            rebind.everywhere(home, name, wrap)

    with_norm = vllm.FUSED_NORM.name in replacements
    for replacement, name, wrap_method in (
        (vllm.QKV_IN_PLACE, vllm.REARRANGE, _qkv_in_place),
        (vllm.FUSED_STEP, vllm.DECODE, partial(vllm_step.fused, namespace, row, with_norm)),
        (vllm.HALF_READS, "__init__", partial(vllm_half_reads.layer_init, namespace, row)),
    ):
        if replacement.name in replacements:
            rebind.method(namespace, layer_class, name, wrap_method)


def attach(role: str, namespace: dict[str, Any], row: Row, replacements: Collection[str]) -> None:
    """Rebind names in one of vLLM's modules, which has run to its end."""
    if role == "fla":
        # Anyone may call this one, in any order, so it cannot promise what prefetching needs.
        rebind.everywhere(namespace, vllm.PACKED, partial(routing.packed, VLLM, row))
    elif role == "layer":
        _attach_layer(namespace, row, replacements)
    elif vllm.HALF_READS.name in replacements:
        vllm_half_reads.refuse_streaming_input(namespace)
