"""Finds and replaces what vLLM's GDN layer runs."""

import importlib
from typing import Any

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


def replace_method(layer: Loaded, name: str, wrap: rebind.Wrap) -> None:
    rebind.method(layer.namespace, rebind.class_with(layer.namespace, vllm.DECODE), name, wrap)


def replace_function(layer: Loaded, role: str, name: str, wrap: rebind.Wrap) -> None:
    home = importlib.import_module(layer.row.modules[role])  # the layer has imported it
    rebind.everywhere(vars(home), name, wrap)
