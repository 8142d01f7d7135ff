"""The two ways to replace something that vLLM's GDN layer runs."""

import importlib

from ...hosts import vllm
from .. import rebind
from ..seam import Loaded


def replace_method(layer: Loaded, name: str, wrap: rebind.Wrap) -> None:
    rebind.method(layer.namespace, rebind.class_with(layer.namespace, vllm.DECODE), name, wrap)


def replace_function(layer: Loaded, role: str, name: str, wrap: rebind.Wrap) -> None:
    home = importlib.import_module(layer.row.modules[role])  # the layer has imported it
    rebind.everywhere(vars(home), name, wrap)
