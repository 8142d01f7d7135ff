"""The deferred step's variants. Its schedules are of the verifying kernel's kind."""

from ..tuning import Ranges
from ..verify.schedules import VerifyVariant, rule_of_thumb

FULL_READS = VerifyVariant("deferred", rule_of_thumb)
HALF_READS = VerifyVariant("deferred, half reads", rule_of_thumb)


def fewest_deferred_rows(ours_runs: Ranges[bool], HV: int) -> int | None:
    """The batch from which on deferring always measured faster than plain steps, if any."""
    if not ours_runs.values[-1]:
        return None
    return int(max((limit for limit, wins in ours_runs if not wins), default=0) // HV) + 1
