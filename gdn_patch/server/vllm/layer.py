"""Finds and replaces what vLLM's GDN layer runs."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from ...hosts import vllm
from ...hosts.table import Row
from .. import rebind
from ..routing import kernels
from ..seam import Loaded

DECODES_TAKEN = "_gdn_decode_decodes_taken"  # on a step's metadata, if its decode rows are padding


def is_gdn_model(config: Any) -> bool:
    return hasattr(config.model_config.hf_text_config, "linear_num_value_heads")


def layers_in(config: Any) -> list[Any]:
    layers = config.compilation_config.static_forward_context.values()
    return [layer for layer in layers if hasattr(layer, vllm.DECODE)]


def shape_of_layer(layer: Any) -> "kernels.delta_rule.schedule.Shape":
    H, HV = layer.num_k_heads // layer.tp_size, layer.num_v_heads // layer.tp_size
    sizes = H, HV, layer.head_k_dim, layer.head_v_dim, layer.get_state_dtype()[1]
    return kernels.delta_rule.schedule.Shape(*sizes)


def channels_first(conv_state: Tensor, namespace: dict[str, Any]) -> Tensor:
    return conv_state if namespace.get("is_conv_state_dim_first", bool)() else conv_state.mT


def methods(layer: Any, *names: str) -> dict[str, Any]:
    """As a built layer has them: a plugin's subclass may override them."""
    return {name: getattr(layer, name) for name in names if hasattr(layer, name)}


def core_arguments(
    layer: Any, namespace: dict[str, Any], row: Row, virtual_engine: int | None = None
) -> dict[str, Any]:
    """Those of our steps that belong to the layer. vLLM may swap the cache between calls."""
    cache = layer.kv_cache if virtual_engine is None else layer.kv_cache[virtual_engine]
    return {
        "A_log": layer.A_log,
        "dt_bias": layer.dt_bias,
        "scale": layer.head_k_dim**-0.5,
        "state": cache[1],
        "conv_state": channels_first(cache[0], namespace),
        "conv_weight": layer.conv1d.weight.squeeze(1),
        "conv_bias": layer.conv1d.bias,
        "first_slot": row.first_slot,
    }


def trial_arguments(layer: Any) -> tuple[tuple[Any, ...], list[Tensor], Tensor]:
    """(a token up to `scale`, pools with rings, out), with the dtypes and alignments of serving."""
    zeros = functools.partial(torch.zeros, device=layer.vllm_config.device_config.device)
    layouts = zip(layer.get_state_shape()[1:], layer.get_state_dtype()[1:], strict=True)
    pools = [zeros(1, *shape, dtype=dtype) for shape, dtype in layouts]
    (_, HV, V, K), H, dtype = pools[0].shape, pools[2].shape[1], layer.model_config.dtype
    qkv, gate = zeros(1, 2 * H * K + HV * V, dtype=dtype), zeros(1, HV, dtype=dtype)
    weights = (zeros(HV, dtype=weight.dtype) for weight in (layer.A_log, layer.dt_bias))
    return (qkv, gate, gate, *weights, 1.0), pools, zeros(1, HV, V, dtype=dtype)


def metadata_of(layer: Any, context: Any) -> Any:
    """None in a dummy run that leaves the layer out."""
    every = context.attn_metadata
    return every.get(layer.prefix) if isinstance(every, dict) else None


def usual_core(layer: Any, *batch: Tensor) -> None:
    """That of its class, past `replace_core`."""
    getattr(type(layer), vllm.CORE)(layer, *batch)


def usual_core_with(metadata: Any, layer: Any, context: Any, *batch: Tensor) -> None:
    """As if the step had this metadata."""
    every = context.attn_metadata
    whole, every[layer.prefix] = every[layer.prefix], metadata
    try:
        usual_core(layer, *batch)
    finally:
        every[layer.prefix] = whole


def replace_core(layer: Any, run: rebind.Function) -> None:
    """Of one built layer, for as long as it lives."""
    rebind.on_instance(layer, vllm.CORE, lambda _: lambda *a, **named: run(*a, **named))


def replace_method(layer: Loaded, name: str, wrap: rebind.Wrap) -> None:
    rebind.method(layer.namespace, rebind.class_with(layer.namespace, vllm.DECODE), name, wrap)


def replace_function(layer: Loaded, role: str, name: str, wrap: rebind.Wrap) -> None:
    home = importlib.import_module(layer.row.modules[role])  # the layer has imported it
    rebind.everywhere(vars(home), name, wrap)
