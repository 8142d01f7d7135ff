"""Our packed kernel, in the form in which SGLang calls it."""

from collections.abc import Collection
from functools import partial
from typing import Any

from . import rebind, routing, sglang
from .table import Row


def attach(role: str, namespace: dict[str, Any], row: Row, replacements: Collection[str]) -> None:
    """No prefetching: which kernel SGLang runs just before this one depends on its settings."""
    if role == "fla":
        rebind.everywhere(namespace, sglang.PACKED, partial(routing.packed, sglang.SGLANG, row))
