"""All that SGLang needs besides the packed function."""

from types import ModuleType
from typing import Any

from ..hosts import sglang
from . import fallback, patching


def _watch_for_rounded_beta(stock: patching.Function, *arguments: Any, **named: Any) -> None:
    if named.get(sglang.ROUNDS_BETA):
        fallback.turn_off(sglang.PACKED_DECODE, "this model wants beta rounded")
    stock(*arguments, **named)


def install(caller: ModuleType) -> None:
    owner = patching.class_with(caller, "packed_decode")
    if "__init__" in vars(owner):
        patching.replace(owner, "__init__", _watch_for_rounded_beta)
