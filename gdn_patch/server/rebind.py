"""Swaps functions in a running process, and swaps them back.

Each replacement carries the function that it replaced. So there is no list to keep, and any
copy of gdn_patch can undo the work of any other.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import FunctionType, MethodType, ModuleType
from typing import Any

_STOCK = "__gdn_decode_stock__"
_CLASSES = "__gdn_decode_classes__"  # in a module: those whose methods were replaced


Function = Callable[..., Any]
Wrap = Callable[[Function], Function]  # stock -> ours


def home_of(function: Any) -> str:
    """The module that defined it, by its globals, which `functools.wraps` does not copy."""
    return function.__globals__.get("__name__", "") if type(function) is FunctionType else ""


def _is_ours(function: Any) -> bool:
    return "gdn_patch" in home_of(function).split(".")


def stock_of(function: Any) -> Any:
    """Another's wrapper around ours stays, though `functools.wraps` gives it our mark."""
    return getattr(function, _STOCK, function) if _is_ours(function) else function


def beneath_ours(function: Any) -> Any:
    """Also beneath those that are there for good."""
    return inspect.unwrap(function, stop=lambda wrapper: not _is_ours(wrapper))


def _replacement(current: Function, wrap: Wrap) -> Function:
    stock = stock_of(current)
    ours = functools.update_wrapper(wrap(stock), stock, ("__name__", "__doc__"), ())
    setattr(ours, _STOCK, stock)
    return ours


def _namespaces() -> Iterator[dict[str, Any]]:
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            yield object.__getattribute__(module, "__dict__")  # vars() would set off lazy modules


def _bound_functions() -> Iterator[tuple[dict[str, Any], str, FunctionType]]:
    for namespace in _namespaces():
        for name, value in list(namespace.items()):
            if type(value) is FunctionType:
                yield namespace, name, value


def here(namespace: dict[str, Any], name: str, wrap: Wrap) -> None:
    namespace[name] = _replacement(namespace[name], wrap)


def everywhere(namespace: dict[str, Any], name: str, wrap: Wrap) -> None:
    """Also in each module that has already imported the function, under whatever name."""
    previous = namespace[name]
    here(namespace, name, wrap)
    for other, alias, function in _bound_functions():
        if function is previous:
            other[alias] = namespace[name]


def class_with(namespace: dict[str, Any], method_name: str) -> type:
    """The module's one class that defines this method, even if a subclass has taken its name."""
    classes = {base for c in namespace.values() if isinstance(c, type) for base in c.__mro__}
    home = namespace["__name__"]
    (found,) = (c for c in classes if c.__module__ == home and method_name in vars(c))
    return found


def method(namespace: dict[str, Any], owner: type, name: str, wrap: Wrap) -> None:
    setattr(owner, name, _as_before(vars(owner)[name], lambda f: _replacement(f, wrap)))
    namespace.setdefault(_CLASSES, set()).add(owner)


def _as_before(member: Any, change: Wrap) -> Any:
    if type(member) in (classmethod, staticmethod):
        return type(member)(change(member.__func__))
    return change(member)


def on_instance(instance: Any, name: str, wrap: Wrap) -> None:
    """For as long as the instance lives, whatever is restored."""
    vars(instance)[name] = MethodType(_replacement(getattr(type(instance), name), wrap), instance)


@functools.cache
def for_good(owner: Any, name: str, wrap: Wrap) -> None:
    """Never restored, as built layers depend on it. So it must change nothing for others."""
    setattr(owner, name, _as_before(vars(owner)[name], lambda f: functools.wraps(f)(wrap(f))))


class AfterImport(MetaPathFinder):
    """Calls `callback` with a module's namespace as soon as the module has run."""

    gdn_decode_hook = True

    def __init__(self, modules: Collection[str], callback: Callable[[dict[str, Any]], None]):
        self.modules, self.callback = modules, callback

    def install(self) -> None:
        _remove_hooks()
        sys.meta_path.insert(0, self)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in self.modules:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (f.find_spec(fullname, path, target) for f in later if hasattr(f, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.loader and hasattr(spec.loader, "exec_module"):
            run = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                run(module)
                if module.__name__ == fullname:
                    self.callback(vars(module))

            with contextlib.suppress(AttributeError):  # a loader that takes no attributes
                spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _remove_hooks() -> None:
    sys.meta_path[:] = [f for f in sys.meta_path if not getattr(f, "gdn_decode_hook", False)]


def restore_all() -> None:
    _remove_hooks()
    for namespace, name, function in _bound_functions():
        namespace[name] = stock_of(function)
    for owner in [c for namespace in _namespaces() for c in namespace.pop(_CLASSES, ())]:
        for name, member in list(vars(owner).items()):
            if type(member) in (FunctionType, classmethod, staticmethod):
                setattr(owner, name, _as_before(member, stock_of))
