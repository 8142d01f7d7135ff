"""Stands in for `_ops.py`, which kernel-builder writes, and forbids the sources to have."""

import re
import sys
from importlib.util import find_spec

_PACKAGE = __name__.rpartition(".")[0]


def add_op_namespace_prefix(name: str) -> str:
    """Each copy of this package in a process (pip, Hub, patched server) has its own operators."""
    return re.sub(r"\W", "_", _PACKAGE) + f"::{name}"


if not find_spec(f"{_PACKAGE}._ops"):
    sys.modules[f"{_PACKAGE}._ops"] = sys.modules[__name__]
