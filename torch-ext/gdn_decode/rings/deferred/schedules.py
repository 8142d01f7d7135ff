"""The deferred step's variants."""

from ...tuning import Ranges
from ..schedule import RingVariant, rule_of_thumb

FULL_READS = RingVariant("deferred", rule_of_thumb)
HALF_READS = RingVariant("deferred, half reads", rule_of_thumb)


def fewest_deferred_rows(ours_runs: Ranges[bool], HV: int) -> int | None:
    """The batch from which on deferring always measured faster than plain steps, if any."""
    if not ours_runs.values[-1]:
        return None
    return int(max((limit for limit, wins in ours_runs if not wins), default=0) // HV) + 1
