"""One record for each operation. The command line reads NAMES, so this file imports no torch."""

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..record import Operation

NAMES = (
    "packed",
    "step",
    "replay",
    "tokens",
    "recurrent",
    "prefill",
    "verify",
    "deferred",
    "attention",
    "prefixes",
    "moe",
    "linear",
    "batched",
    "head",
)


def records(names: Sequence[str] = ()) -> "list[Operation[Any]]":
    """By default all."""
    return [importlib.import_module(f".{name}", __name__).RECORD for name in names or NAMES]
