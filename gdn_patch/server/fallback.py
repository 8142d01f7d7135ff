"""Whatever goes wrong in code of ours, the host's own takes the call.

That is sound because an operation checks, compiles and loads all its kernels before its first
launch, and a launch that fails writes nothing.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from ..features import Feature
from .patching import Function, Hook
from .states import STATES

P = ParamSpec("P")
T = TypeVar("T")


def turn_off(feature: Feature, why: str, level: int = logging.INFO) -> None:
    """For the rest of this process."""
    STATES.running.discard(feature.name)
    STATES.withdraw(feature, why, level)


def note_failure(feature: Feature, error: Exception) -> None:
    """A ValueError is about one call's arguments. After any other error, we do not try again."""
    if not isinstance(error, ValueError):
        # One cause, such as a broken compiler, tends to strike every kernel in turn.
        is_first = not STATES.fallbacks - STATES.running
        why = f"it failed: {type(error).__name__}: {error}. Its `check` and `tune` may tell why"
        turn_off(feature, why, logging.WARNING if is_first else logging.INFO)
    elif feature.name not in STATES.fallbacks:
        said = f"leaves some {feature.name} to {STATES.host.title}: {error}"
        STATES.say_once(said, logging.WARNING)
    STATES.count_fallback(feature)


def attempt(feature: Feature, ours: Callable[P, T], *given: P.args, **named: P.kwargs) -> T | None:
    """None if the feature is off, or fails."""
    try:
        return ours(*given, **named) if STATES.has(feature) else None
    except Exception as error:
        note_failure(feature, error)
        return None


def or_stock(feature: Feature) -> Callable[[Hook], Hook]:
    """For a hook that leaves a call to the host by returning NotImplemented, or by raising."""

    def guard(ours: Hook) -> Hook:
        @functools.wraps(ours)
        def hook(stock: Function, *given: Any, **named: Any) -> Any:
            try:
                result = ours(stock, *given, **named) if STATES.has(feature) else NotImplemented
            except Exception as error:
                note_failure(feature, error)
                result = NotImplemented
            return stock(*given, **named) if result is NotImplemented else result

        return hook

    return guard
