"""What runs in the server's process. docs/adapter.md says how the parts fit."""

import pkgutil
from collections.abc import Callable
from typing import Any


def function_named(entry: str) -> Callable[..., Any]:
    """As a `Feature` names it."""
    return pkgutil.resolve_name(f"{__name__}.{entry}")
