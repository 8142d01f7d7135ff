"""A slot's age is the number of steps that it has taken since it last held its true state."""

from typing import Any


def entries_of(ages: Any, length: int) -> tuple[Any, Any]:
    """(start, count) in rings of this length, for a number, an array or a tensor of ages."""
    count = ((ages - 1) % (length - 1) + 1) * (ages > 0)
    return (ages - count) % length, count
