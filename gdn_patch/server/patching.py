"""The one way to patch a host in memory, and to undo that."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

Function = Callable[..., Any]
Hook = Callable[..., Any]  # takes the function that it replaces, then the call's arguments


@dataclass
class _Patch:
    owner: Any
    name: str
    hook: Hook
    lasting: bool
    is_active: bool = True  # others may have wrapped ours, and then keep calling it

    def apply(self) -> None:
        is_shared = isinstance(self.owner, type | ModuleType)
        self.before = vars(self.owner)[self.name] if is_shared else getattr(self.owner, self.name)
        decorator = type(self.before) if type(self.before) in (classmethod, staticmethod) else None
        stock = self.stock = self.before.__func__ if decorator else self.before
        hook = self.hook

        def call(*arguments: Any, **named: Any) -> Any:
            if self.is_active:
                return hook(stock, *arguments, **named)
            return stock(*arguments, **named)

        functools.update_wrapper(call, stock, ("__name__", "__doc__"), ())
        self.after = decorator(call) if decorator else call
        setattr(self.owner, self.name, self.after)

    def undo(self) -> None:
        self.is_active = False
        if isinstance(self.owner, ModuleType):
            _rebind(self.after, self.before)
        elif vars(self.owner).get(self.name) is self.after:
            setattr(self.owner, self.name, self.before)


_patches: dict[tuple[Any, str], _Patch] = {}  # in the order in which they were made


def replace(owner: type | ModuleType, name: str, hook: Hook, *, lasting: bool = False) -> None:
    """`restore_all` leaves a lasting patch, as built layers depend on it.

    So its hook must change nothing for other layers.
    """
    if (earlier := _patches.get((owner, name))) is None:
        (patch := _Patch(owner, name, hook, lasting)).apply()
        _patches[owner, name] = patch
    elif earlier.hook is hook:
        earlier.lasting |= lasting
    else:
        both = " and ".join(f"{h.__module__}.{h.__qualname__}" for h in (earlier.hook, hook))
        raise RuntimeError(f"{owner.__name__}.{name} would be replaced twice, by {both}")


def replace_everywhere(module: ModuleType, name: str, hook: Hook) -> None:
    """Also in each module that has already imported the function, under whatever name."""
    before = getattr(module, name)
    replace(module, name, hook)
    _rebind(before, getattr(module, name))


def replace_on(instance: object, name: str, hook: Hook) -> None:
    """For as long as the instance lives. The hook gets a bound method."""
    _Patch(instance, name, hook, lasting=True).apply()


def stock_of(owner: type | ModuleType, name: str) -> Function:
    patch = _patches.get((owner, name))
    return patch.stock if patch else getattr(owner, name)


def restore_all() -> None:
    _remove_import_hooks()
    for key, patch in reversed(list(_patches.items())):
        if not patch.lasting:
            _patches.pop(key).undo()


def _namespaces() -> Iterator[dict[str, Any]]:
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            yield object.__getattribute__(module, "__dict__")  # vars() would set off lazy modules


def _rebind(old: Function, new: Function) -> None:
    for namespace in _namespaces():
        namespace.update({name: new for name, value in list(namespace.items()) if value is old})


def home_of(function: Any) -> str:
    """The module that defined it, by its globals, which `functools.wraps` does not copy."""
    return function.__globals__.get("__name__", "") if type(function) is FunctionType else ""


def beneath_ours(function: Any) -> Any:
    """Without the patches of any copy of gdn_patch, and unbound."""

    def unbound(member: Any) -> Any:
        return getattr(member, "__func__", member)

    def is_theirs(wrapper: Any) -> bool:
        return "gdn_patch" not in home_of(wrapper).split(".")

    return unbound(inspect.unwrap(unbound(function), stop=is_theirs))


def class_with(module: ModuleType, method_name: str) -> type:
    """The module's one class that defines this method, even if a subclass has taken its name."""
    classes = {base for c in vars(module).values() if isinstance(c, type) for base in c.__mro__}
    (found,) = (c for c in classes if c.__module__ == module.__name__ and method_name in vars(c))
    return found


class AfterImport(MetaPathFinder):
    """Calls `callback` with a module as soon as it has run."""

    def __init__(self, modules: Collection[str], callback: Callable[[ModuleType], None]):
        self.modules, self.callback = modules, callback

    def install(self) -> None:
        _remove_import_hooks()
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
                    self.callback(module)

            with contextlib.suppress(AttributeError):  # a loader that takes no attributes
                spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _remove_import_hooks() -> None:
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, AfterImport)]
