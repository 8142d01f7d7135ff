"""The fused step's variants, and its schedules for GPUs that nobody tuned."""

from ..delta_rule.schedule import DeltaRuleVariant, Schedule, Shape
from ..schedule import Gpu, power_of_2
from ..tuning import Ranges, always

MOST_FUSED_ROWS = 16  # beyond, saving two launches no longer counts

_INTERPRETED = Schedule(64, 1, 4, lanes=64)


def _with_norm(shape: Shape, gpu: Gpu) -> Ranges[Schedule]:
    rows = power_of_2(shape.V)
    whole_head = Schedule(rows, 1, 8 if rows * shape.K > 128 * 128 else 4, lanes=4)
    return always(_INTERPRETED if gpu.interpreted else whole_head)


def _without_norm(shape: Shape, gpu: Gpu) -> Ranges[Schedule]:
    return always(_INTERPRETED if gpu.interpreted else Schedule(32, 1, 4, lanes=8))


WITH_NORM = DeltaRuleVariant("step, norm", _with_norm)
WITHOUT_NORM = DeltaRuleVariant("step", _without_norm)


def most_fused_rows(ours_runs: Ranges[bool], HV: int) -> int:
    """The largest batch that `decode_step` takes over from separate kernels."""
    (limit, fuses), *_ = ours_runs
    return int(min(limit / HV, MOST_FUSED_ROWS)) if fuses else 0
