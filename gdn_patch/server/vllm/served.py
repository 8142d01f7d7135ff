"""Whether this process serves a Gated DeltaNet model. Its other layers are told nothing of that."""

import weakref
from typing import Any

from ..rebind import Function

gdn_layers: weakref.WeakSet[Any] = weakref.WeakSet()


def layer_init(stock: Function) -> Function:
    def init(layer: Any, *arguments: Any, **named: Any) -> None:
        stock(layer, *arguments, **named)
        gdn_layers.add(layer)

    return init
