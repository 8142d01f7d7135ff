"""The replay kernel's variants, and its schedules for GPUs that nobody tuned."""

from functools import partial

from ..delta_rule.schedule import DeltaRuleVariant, Schedule, Shape
from ..schedule import SMALLEST_DOT, Gpu
from ..tuning import Ranges, always

_INTERPRETED = Schedule(64, 2, 64, lanes=32, spare=2)


def _rule_of_thumb(tiles: int, shape: Shape, gpu: Gpu) -> Ranges[Schedule]:
    if gpu.backend == "hip":  # four tiles would fill all 64 KiB of its shared memory
        tiles = min(tiles, 2)
    return always(_INTERPRETED if gpu.interpreted else Schedule(32, tiles, 4, lanes=8))


_variant = partial(DeltaRuleVariant, fewest_rows=SMALLEST_DOT)
FULL_READS = _variant("replay", partial(_rule_of_thumb, 1))
HALF_READS = _variant("replay, half reads", partial(_rule_of_thumb, 4))
