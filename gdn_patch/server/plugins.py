"""Other plugins. The version check reads the host's files; they change what is in memory."""

import functools
import logging
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from triton.runtime import KernelInterface

from ..features import Feature
from .patching import beneath_ours, home_of
from .states import STATES


def _source_of(kernel: Any) -> Any:
    return _source_of(kernel.fn) if isinstance(kernel, KernelInterface) else kernel


@functools.cache
def _is_hosts_own(package: str, name: str, function: FunctionType) -> bool:
    function = beneath_ours(function)
    if home_of(function).startswith("torch."):  # a decorator, such as `torch.compiler.disable`
        function = getattr(function, "__wrapped__", function)
    if not home_of(function).startswith(f"{package}.") or function.__name__ != name:
        return False
    used = map(function.__globals__.get, function.__code__.co_names)
    launched = (_source_of(x) for x in used if isinstance(x, KernelInterface))
    return all(home_of(kernel).startswith(f"{package}.") for kernel in launched)


def methods(owner: object, *names: str) -> dict[str, Any]:
    """As this object has them: a plugin's subclass may override them."""
    return {name: getattr(owner, name) for name in names if hasattr(owner, name)}


def first_replaced(relied_on: Mapping[str, Any]) -> str | None:
    """The name of a function that is not the host's own, or launches a kernel that is not."""
    package = STATES.host.package
    for name, bound in relied_on.items():
        function = getattr(bound, "__func__", bound)
        if type(function) is not FunctionType or not _is_hosts_own(package, name, function):
            return name
    return None


def changed(feature: Feature, relied_on: Mapping[str, Any]) -> bool:
    """If so, the feature withdraws with a warning."""
    if name := first_replaced(relied_on):
        STATES.withdraw(feature, f"other code has replaced {name}", logging.WARNING)
    return bool(name)
