"""Whatever goes wrong in code of ours, the host's own takes the call.

That is sound because an operation checks, compiles and loads all its kernels before its first
launch, and a launch that fails writes nothing.
"""

import functools
import logging
from typing import Any

from ..board import BOARD
from ..hosts.table import Host, Replacement
from .rebind import Function

turned_off: set[str] = set()  # replacements, for the rest of this process
_declined: set[str] = set()
_failed: set[str] = set()


@functools.cache
def say_once(host: Host, text: str, level: int = logging.INFO) -> None:
    if level >= logging.WARNING:
        BOARD.warnings.append(f"gdn-decode {text}")
    elif BOARD.gathering:
        level = logging.DEBUG
    logging.getLogger(host.logger_name).log(level, "gdn-decode %s", text)


def withdraw(host: Host, replacement: Replacement, why: str, level: int = logging.INFO) -> None:
    """For a replacement that holds back by itself. With a warning, it counts as a fallback."""
    say_once(host, f"runs without {replacement.name}: {why}", level)
    BOARD.withdraw(replacement.name, why)
    if level >= logging.WARNING:
        BOARD.count_fallback(replacement.name)


def turn_off(host: Host, replacement: Replacement, why: str, level: int) -> None:
    turned_off.add(replacement.name)
    say_once(host, f"leaves {replacement.name} to {host.title} from now on: {why}", level)
    BOARD.withdraw(replacement.name, why)


def or_stock(host: Host, replacement: Replacement, ours: Function, stock: Function) -> Function:
    """`ours` leaves a call to `stock` by returning NotImplemented, or by raising.

    A ValueError is about that call's arguments. After any other error `ours` is not tried again.
    """
    name = replacement.name

    def call(*arguments: Any, **named: Any) -> Any:
        try:
            result = NotImplemented if name in turned_off else ours(*arguments, **named)
        except ValueError as error:
            result = NotImplemented
            if name not in _declined:
                _declined.add(name)
                say_once(host, f"leaves some {name} to {host.title}: {error}", logging.WARNING)
                BOARD.count_fallback(name)
        except Exception as error:
            result = NotImplemented
            # One cause, such as a broken compiler, tends to strike every kernel in turn.
            level = logging.INFO if _failed else logging.WARNING
            _failed.add(name)
            why = f"{type(error).__name__}: {error}. Its `check` and `tune` may tell why"
            turn_off(host, replacement, why, level)
            BOARD.count_fallback(name)
        return stock(*arguments, **named) if result is NotImplemented else result

    return call


def forget() -> None:
    for names in (turned_off, _declined, _failed):
        names.clear()
    say_once.cache_clear()
    BOARD.clear()
