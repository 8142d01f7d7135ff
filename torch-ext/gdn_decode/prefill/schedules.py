"""The prefill's schedule, and its choice for GPUs that nobody tuned."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from ..delta_rule.schedule import Key, Shape, key_of
from ..schedule import Gpu, Variant
from ..tuning import Ranges, always


class Schedule(NamedTuple):
    """Of the scan. A batch's size is its number of value heads, over all sequences."""

    rows: int  # of the state, per program
    warps: int
    stages: int  # chunks whose loads are in flight at once

    @property
    def family(self) -> bool:
        return self.rows >= 16 * self.warps  # else the warps divide a product differently

    @property
    def compiler_options(self) -> dict[str, Any]:
        return {"num_warps": self.warps, "num_stages": 1}


@dataclass(eq=False)
class PrefillVariant(Variant[Shape, Schedule]):
    key_type = Key
    schedule_type = Schedule
    choices: ClassVar[Mapping[str, Container[object]]] = {
        "rows": (16, 32, 64, 128, 256),
        "warps": (1, 2, 4, 8, 16),
        "stages": (1, 2, 3, 4),
    }

    def key(self, shape: Shape, gpu: Gpu) -> Key:
        return key_of(self.name, shape, gpu)


def _rule_of_thumb(shape: Shape, gpu: Gpu) -> Ranges[Schedule]:
    """More rows would spill on most GPUs, and more stages overflow their shared memory."""
    return always(Schedule({"interpreter": 256, "cuda": 32, "hip": 16}[gpu.backend], 4, 1))


PREFILL = PrefillVariant("prefill", _rule_of_thumb)
