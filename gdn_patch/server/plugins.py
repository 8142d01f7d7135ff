"""Other plugins. The version check reads the host's files; they change what is in memory."""

import functools
import logging
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from triton.runtime import KernelInterface

from ..hosts.table import Host, Replacement
from .fallback import withdraw
from .rebind import beneath_ours, home_of


def _is_from(host: Host, function: Any) -> bool:
    return home_of(function).startswith(f"{host.package}.")


def _source_of(kernel: Any) -> Any:
    return _source_of(kernel.fn) if isinstance(kernel, KernelInterface) else kernel


@functools.cache
def _is_hosts_own(host: Host, name: str, function: FunctionType) -> bool:
    function = beneath_ours(function)
    if home_of(function).startswith("torch."):  # a decorator, such as `torch.compiler.disable`
        function = getattr(function, "__wrapped__", function)
    if not _is_from(host, function) or function.__name__ != name:
        return False
    used = map(function.__globals__.get, function.__code__.co_names)
    return all(_is_from(host, _source_of(x)) for x in used if isinstance(x, KernelInterface))


def changed(host: Host, replacement: Replacement, relied_on: Mapping[str, Any]) -> bool:
    """Whether one of these functions, or a kernel that it launches, is not the host's own."""
    for name, bound in relied_on.items():
        function = getattr(bound, "__func__", bound)
        if type(function) is not FunctionType or not _is_hosts_own(host, name, function):
            withdraw(host, replacement, f"other code has replaced {name}", logging.WARNING)
            return True
    return False
