"""Finds and replaces what vLLM's GDN layer runs."""

import importlib
from typing import Any

from ...hosts import vllm
from .. import rebind
from ..seam import Loaded


def methods(layer: Any, *names: str) -> dict[str, Any]:
    """As a built layer has them: a plugin's subclass may override them."""
    return {name: getattr(layer, name) for name in names if hasattr(layer, name)}


def replace_method(layer: Loaded, name: str, wrap: rebind.Wrap) -> None:
    rebind.method(layer.namespace, rebind.class_with(layer.namespace, vllm.DECODE), name, wrap)


def replace_function(layer: Loaded, role: str, name: str, wrap: rebind.Wrap) -> None:
    home = importlib.import_module(layer.row.modules[role])  # the layer has imported it
    rebind.everywhere(vars(home), name, wrap)
