"""Whether a schedule is right, and which others round as it does."""

import hashlib
from collections.abc import Hashable

import torch

from gdn_decode.launch import INTERPRETED
from gdn_decode.schedule import Variant
from gdn_decode.tuning import AnySchedule

from ..measure.accuracy import FEW_ROWS, Outcome
from ..measure.record import AnyLayer, Operation

_MANY_ROWS = 6 if INTERPRETED else 35  # past the 32 that the replay kernel balances together
WRONG = "gave wrong results"


class DroppedError(Exception):
    """Its text says why, in words that can follow a number of schedules."""


def _digest(outcome: Outcome) -> bytes:
    bits = torch.cat([x.contiguous().flatten().view(torch.uint8) for x in outcome.first_rows])
    return hashlib.sha256(bits.cpu().numpy().data).digest()


def family_of(
    operation: Operation, variant: Variant, layer: AnyLayer, schedule: AnySchedule, device: str
) -> Hashable:
    """Equal for schedules that give the same bits, and so may share a table's entry."""
    batch = min(_MANY_ROWS, operation.most_rows)
    try:
        with operation.held_to(schedule):
            many, few = (
                operation.check(variant, layer, batch, rows, device) for rows in (batch, FEW_ROWS)
            )
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception as error:  # Triton's errors have no common base
        raise DroppedError(f"could not run ({type(error).__name__})") from error
    if not (many.passed and few.passed):
        raise DroppedError(WRONG)
    if operation.invariant_from != 1:
        return variant.family(schedule), None
    if (digest := _digest(many)) != _digest(few):
        raise DroppedError("broke batch invariance")
    return variant.family(schedule), digest
