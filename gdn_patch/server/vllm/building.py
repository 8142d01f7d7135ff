"""The one replacement of the layer's constructor, for all that starts when a model is built."""

from ...hosts import vllm
from ..rebind import Function
from ..seam import Loaded
from . import repeats, report, served, switching
from .layer import replace_method

LOADED = "__gdn_decode_loaded__"  # in the layer's module, for forecast.py


def attach(layer: Loaded) -> None:
    def wrap(init: Function) -> Function:
        if vllm.DEFERRED_WRITES.name in layer.accepted:
            init = switching.layer_init(layer, init)
        if vllm.ATTENTION.name in layer.accepted or vllm.MOE.name in layer.accepted:
            init = served.layer_init(init)
        if vllm.REPEATED_STEPS.name in layer.accepted:
            init = repeats.layer_init(layer, init)
        if vllm.REPORT.name in layer.accepted:
            init = report.layer_init(layer, init)
        return init

    replace_method(layer, "__init__", wrap)
    layer.namespace[LOADED] = layer
