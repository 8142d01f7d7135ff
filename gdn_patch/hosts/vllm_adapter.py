"""Our kernels, in the form in which vLLM calls them."""

import importlib
from collections.abc import Collection
from functools import partial
from typing import Any

from torch import Tensor

from . import rebind, vllm, vllm_half_reads, vllm_step
from .rebind import Function
from .serving import kernels, measured, stock_if_unsupported
from .table import Row


def _packed(stock: Function, first_slot: int, prefetch: bool) -> Function:
    ours = kernels.fused_recurrent_gated_delta_rule_packed_decode
    return stock_if_unsupported(ours, stock, first_slot=first_slot, prefetch_state=prefetch)


def _where_measured(ours: Function, stock: Function, first_slot: int, probe: Function) -> Function:
    """`probe` takes the call's arguments, and says whether ours is known to be the faster."""
    guarded = stock_if_unsupported(ours, stock, first_slot=first_slot)

    def choose(*arguments: Any, **named: Any) -> Any:
        return (guarded if probe(*arguments, **named) else stock)(*arguments, **named)

    return choose


def _tokens_measured(
    A_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor, q: Tensor, k: Tensor, v: Tensor,
    *_: Any, **__: Any,
) -> bool:  # fmt: skip
    return measured(v.device, k.shape[-1], v.shape[-1])


def _replay_measured(
    mixed_qkv: Tensor, a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor, scale: float,
    initial_state: Tensor, *rest: Any, **named: Any,
) -> bool:  # fmt: skip
    tunes_stock = len(rest) > 8 or named.keys() & {"block_v", "num_warps", "num_stages", "nk"}
    *_, V, K = initial_state.shape
    return not tunes_stock and measured(initial_state.device, K, V)


def _qkv_in_place(stock: Function) -> Function:
    def rearrange(layer: Any, mixed_qkv: Tensor | None) -> Any:
        K, V = layer.head_k_dim, layer.head_v_dim
        if mixed_qkv is None or mixed_qkv.stride(1) != 1 or not measured(mixed_qkv.device, K, V):
            return stock(layer, mixed_qkv)
        keys = layer.key_dim // layer.tp_size
        q, k, v = mixed_qkv[None].split([keys, keys, mixed_qkv.shape[1] - 2 * keys], dim=2)
        return q.unflatten(2, (-1, K)), k.unflatten(2, (-1, K)), v.unflatten(2, (-1, V))

    return rearrange


def _attach_layer(namespace: dict[str, Any], row: Row, replacements: Collection[str]) -> None:
    layer_class = rebind.class_with(namespace, vllm.DECODE)
    prefetch = vllm.STATE_PREFETCH.name in replacements
    rebind.here(
        namespace, vllm.PACKED, partial(_packed, first_slot=row.first_slot, prefetch=prefetch)
    )
    for replacement, role, name, probe in (
        (vllm.MIXED_BATCHES, "tokens", vllm.TOKENS, _tokens_measured),
        (vllm.REPLAY_DECODE, "replay", vllm.REPLAY, _replay_measured),
    ):
        if replacement.name in replacements:
            home = vars(importlib.import_module(row.modules[role]))  # the layer has imported it
            ours = getattr(kernels, name)
            wrap = partial(_where_measured, ours, first_slot=row.first_slot, probe=probe)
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
        wrap = partial(_packed, first_slot=row.first_slot, prefetch=False)
        rebind.everywhere(namespace, vllm.PACKED, wrap)
    elif role == "layer":
        _attach_layer(namespace, row, replacements)
    elif vllm.HALF_READS.name in replacements:
        vllm_half_reads.refuse_streaming_input(namespace)
