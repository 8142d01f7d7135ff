"""Finds and replaces what vLLM's GDN layer runs."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from ...hosts import vllm
from ...hosts.table import Row
from .. import rebind
from ..seam import Loaded


def methods(layer: Any, *names: str) -> dict[str, Any]:
    """As a built layer has them: a plugin's subclass may override them."""
    return {name: getattr(layer, name) for name in names if hasattr(layer, name)}


def core_arguments(
    layer: Any, namespace: dict[str, Any], row: Row, virtual_engine: int | None = None
) -> dict[str, Any]:
    """Those of our steps that belong to the layer. vLLM may swap the cache between calls."""
    cache = layer.kv_cache if virtual_engine is None else layer.kv_cache[virtual_engine]
    channels_first = namespace.get("is_conv_state_dim_first", bool)()
    return {
        "A_log": layer.A_log,
        "dt_bias": layer.dt_bias,
        "scale": layer.head_k_dim**-0.5,
        "state": cache[1],
        "conv_state": cache[0] if channels_first else cache[0].mT,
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


def replace_method(layer: Loaded, name: str, wrap: rebind.Wrap) -> None:
    rebind.method(layer.namespace, rebind.class_with(layer.namespace, vllm.DECODE), name, wrap)


def replace_function(layer: Loaded, role: str, name: str, wrap: rebind.Wrap) -> None:
    home = importlib.import_module(layer.row.modules[role])  # the layer has imported it
    rebind.everywhere(vars(home), name, wrap)
