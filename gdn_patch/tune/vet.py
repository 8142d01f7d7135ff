"""Whether a schedule is right, and which others round as it does."""

import hashlib
from collections.abc import Hashable

import torch

from gdn_decode.launch import INTERPRETED
from gdn_decode.tuning import Schedule

from ..measure import check
from ..measure.inputs import Layer
from ..measure.operations import FEW_ROWS, OPERATIONS

_MANY_ROWS = 6 if INTERPRETED else 35  # past the 32 that the replay kernel balances together


class DroppedError(Exception):
    """Its text says why, in words that can follow a number of schedules."""


def _digest(outcome: check.Outcome) -> bytes:
    bits = torch.cat([x.contiguous().flatten().view(torch.uint8) for x in outcome.first_rows])
    return hashlib.sha256(bits.cpu().numpy().data).digest()


def family_of(kernel: str, layer: Layer, schedule: Schedule, device: str) -> Hashable:
    """Equal for schedules that give the same bits, and so may share a ladder."""
    try:
        with OPERATIONS[kernel].launcher.held_to(schedule):
            many, few = (
                check.run(kernel, layer, _MANY_ROWS, device, rows) for rows in (None, FEW_ROWS)
            )
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception as error:  # Triton's errors have no common base
        raise DroppedError(f"could not run ({type(error).__name__})") from error
    if not (many.passed and few.passed):
        raise DroppedError("gave wrong results")
    if (digest := _digest(many)) != _digest(few):
        raise DroppedError("broke batch invariance")
    return schedule.family, digest
