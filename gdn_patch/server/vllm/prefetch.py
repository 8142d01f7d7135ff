"""The layer's own packed function: only its caller is known to run the conv just before."""

from functools import partial

from ...hosts import vllm
from .. import packed, rebind
from ..seam import Loaded


def attach(layer: Loaded) -> None:
    prefetch = vllm.STATE_PREFETCH.name in layer.accepted
    wrap = partial(packed.routed, layer.host, layer.row, prefetch=prefetch)
    rebind.here(layer.namespace, vllm.PACKED, wrap)
