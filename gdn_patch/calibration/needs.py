"""The figures that a feature goes by."""

import enum
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from ..own_kernels import Gpu, kernels


class Turn(enum.IntEnum):
    """What comes first, as time may run out."""

    BASE = enum.auto()  # it is quick, and the others are timed beside it
    LARGE_GAIN = enum.auto()
    SLOW_PEER = enum.auto()  # as large, but the host's kernel may compile for minutes
    SMALL_GAIN = enum.auto()
    RARE_GAIN = enum.auto()


class Need(NamedTuple):
    operation: str  # its record in measure/ops
    keys: "tuple[kernels.tuning.AnyKey, ...]"  # of variants that must round alike
    rival: str | None  # in a table. None if only building the host's layer tells.
    chosen: str  # which of its kernels the host runs, as the record understands it
    turn: Turn

    def __str__(self) -> str:
        return " and ".join(key.kernel for key in self.keys)


def known_entries(key: "kernels.tuning.AnyKey") -> "list[kernels.tuning.Entry]":
    """Without a calibration's."""
    return [t[key] for t in (kernels.tuning.users(), kernels.tuning.shipped()) if key in t]


def unless_known(
    operation: str,
    variants: "Sequence[kernels.schedule.Variant[Any, Any]]",
    shape: Hashable,
    gpu: Gpu,
    rival: str | None,
    turn: Turn,
    chosen: str = "",
) -> list[Need]:
    keys = tuple(variant.key(shape, gpu) for variant in variants)
    is_known = all(any(rival in entry.hosts for entry in known_entries(key)) for key in keys)
    return [] if is_known else [Need(operation, keys, rival, chosen, turn)]
