"""Where our kernels go into SGLang."""

import logging
from typing import Any

from ..hosts import sglang
from . import fallback, packed, rebind
from .seam import Loaded, Seam


def _watch_for_rounded_beta(stock: rebind.Function) -> rebind.Function:
    def init(*arguments: Any, **named: Any) -> None:
        if named.get(sglang.ROUNDS_BETA):
            why = "this model wants beta rounded"
            fallback.turn_off(sglang.SGLANG, sglang.PACKED_DECODE, why, logging.INFO)
        stock(*arguments, **named)

    return init


def _attach_to_caller(caller: Loaded) -> None:
    owner = rebind.class_with(caller.namespace, "packed_decode")
    if "__init__" in vars(owner):
        rebind.method(caller.namespace, owner, "__init__", _watch_for_rounded_beta)


# No prefetching: which kernel SGLang runs just before this one depends on its settings.
SEAMS = (
    Seam(sglang.PACKED_DECODE, "fla", packed.attach),
    Seam(sglang.PACKED_DECODE, "layer", _attach_to_caller),
)
