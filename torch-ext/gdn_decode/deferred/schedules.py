"""The deferred step's variants, and its schedules for GPUs that nobody tuned."""

from ..delta_rule.schedule import SMALLEST_DOT, DeltaRuleVariant, Schedule, Shape
from ..schedule import Gpu
from ..tuning import Ranges, always


def _rule_of_thumb(shape: Shape, gpu: Gpu) -> Ranges[Schedule]:
    """A head's rows come in tiles, of which the first is asked for before the conv."""
    return always(Schedule(128, 1, 4, lanes=64) if gpu.interpreted else Schedule(64, 1, 4, lanes=8))


FULL_READS = DeltaRuleVariant("deferred", _rule_of_thumb, fewest_rows=SMALLEST_DOT)
HALF_READS = DeltaRuleVariant("deferred, half reads", _rule_of_thumb, fewest_rows=SMALLEST_DOT)


def fewest_deferred_rows(ours_runs: Ranges[bool], HV: int) -> int | None:
    """The batch from which on deferring always measured faster than plain steps, if any."""
    if not ours_runs.values[-1]:
        return None
    return int(max((limit for limit, wins in ours_runs if not wins), default=0) // HV) + 1
