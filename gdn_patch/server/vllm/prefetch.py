"""The layer's own packed function: only its caller is known to run the conv just before."""

from typing import Any

from ...hosts import vllm
from .. import packed, plugins, rebind
from ..seam import Loaded


def attach(layer: Loaded) -> None:
    host, row, accepted, namespace = layer
    layer_class = rebind.class_with(namespace, vllm.DECODE)

    def wrap(stock: rebind.Function) -> rebind.Function:
        plain = packed.routed(host, row, stock)
        if vllm.STATE_PREFETCH.name not in accepted:
            return plain
        prefetching = packed.routed(host, row, stock, prefetch=True)

        def call(*arguments: Any, **named: Any) -> Any:
            before = {vllm.DECODE: vars(layer_class)[vllm.DECODE], vllm.CONV: namespace[vllm.CONV]}
            may_prefetch = not plugins.changed(host, vllm.STATE_PREFETCH, before)
            return (prefetching if may_prefetch else plain)(*arguments, **named)

        return call

    rebind.here(namespace, vllm.PACKED, wrap)
