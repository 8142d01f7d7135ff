"""A seam is where one replacement goes into a host."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from ..hosts.table import Host, Replacement, Row


class Loaded(NamedTuple):
    """A module of the host that has just run to its end."""

    host: Host
    row: Row
    accepted: Collection[str]  # the replacements that passed the version check
    namespace: dict[str, Any]


class Seam(NamedTuple):
    replacement: Replacement
    role: str  # of the module that must have loaded
    attach: Callable[[Loaded], None]
