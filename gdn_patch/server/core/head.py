"""The policy for the screened head: which steps it takes, and whether its copies are worth it."""

import os
from typing import NamedTuple

from ... import settings
from ...calibration.needs import Need, Turn, unless_known
from ...own_kernels import Gpu, kernels
from ...verdicts import NO_FIGURES, UNMEASURED, Verdict
from ..states import STATES

SWITCH = settings.HEAD
SIZES = range(1, kernels.head.schedules.MOST_TOKENS + 1)
CACHE_PARTS = 20  # by default the copies may take one of them

_TOPK, _DRAFT = kernels.head.schedules.TOPK, kernels.head.schedules.DRAFT
_HOW_ON, _HOW_OFF = f"on: {SWITCH}=1", f"off: {SWITCH}=0"
_SCRATCH_BYTES = 256 << 20  # while the copies are built, and for a call
_SPARE_BYTES = 4 << 30  # for CUDA graphs, which are captured later


class Taken(NamedTuple):
    """The numbers of tokens for which ours runs."""

    sampled: frozenset[int]
    drafted: frozenset[int]

    @property
    def most_tokens(self) -> int:
        """For which the head is compiled."""
        most = max(self.sampled | self.drafted)
        return kernels.schedule.size_for(most, kernels.head.schedules.TOKENS)


def is_asked() -> bool:
    return settings.is_on(os.environ, SWITCH)


def wins(shape: "kernels.head.schedules.Shape", gpu: Gpu, has_drafts: bool) -> Taken:
    def sizes(variant: "kernels.head.schedules.HeadVariant") -> frozenset[int]:
        timed = variant.compared_with(shape, gpu, STATES.host.package)
        return frozenset(n for n in SIZES if is_asked() or (timed and timed.at(n)))

    sampled = sizes(_TOPK)
    return Taken(sampled, sizes(_DRAFT) if sampled and has_drafts else frozenset())


def copy_bytes(shape: "kernels.head.schedules.Shape", taken: Taken) -> int:
    return shape.vocabulary * kernels.head.copies.width_of(shape.C) * (2 + bool(taken.drafted)) // 2


def cost_bytes(shape: "kernels.head.schedules.Shape", taken: Taken) -> int:
    return copy_bytes(shape, taken) + _SCRATCH_BYTES


def _gib(count: int) -> str:
    return f"{count / (1 << 30):.1f} GiB"


def within_memory(
    shape: "kernels.head.schedules.Shape", taken: Taken, cache_bytes: int, spare_bytes: int
) -> Taken | Verdict:
    """Or why not. The drafts' copy gives way first. `spare_bytes` leaves the longest context."""
    for tried in (taken, taken._replace(drafted=frozenset())):
        needed = cost_bytes(shape, tried) + _SPARE_BYTES * (not is_asked())
        is_small = is_asked() or CACHE_PARTS * copy_bytes(shape, tried) <= cache_bytes
        if is_small and needed <= spare_bytes:
            return tried
    if is_small:
        why = f"there is too little memory to spare: it needs {_gib(needed)}"
        return Verdict("off", why, "" if is_asked() else _HOW_ON, warns=is_asked())
    sizes = f"{_gib(copy_bytes(shape, tried))} beside {_gib(cache_bytes)}"
    return Verdict("off", f"its copy would take over a twentieth of the cache: {sizes}", _HOW_ON)


def _in_words(taken: Taken) -> str:
    most = max(taken.sampled)
    steps = f"{'some ' * (len(taken.sampled) < most)}steps of up to {most} tokens"
    return f"it samples {steps}{', and picks drafts' * bool(taken.drafted)}"


def verdict(shape: "kernels.head.schedules.Shape", gpu: Gpu, taken: Taken) -> Verdict:
    if taken.sampled:
        size = _gib(copy_bytes(shape, taken))
        return Verdict("on", f"{_in_words(taken)}: its copies take {size}", _HOW_OFF)
    if _TOPK.compared_with(shape, gpu, STATES.host.package):
        return Verdict("off", UNMEASURED, _HOW_ON)
    return Verdict("off", f"{NO_FIGURES} and this head", f"on: `tune`, or {SWITCH}=1")


def forecast(shape: "kernels.head.schedules.Shape", gpu: Gpu, has_drafts: bool) -> Verdict:
    if not (taken := wins(shape, gpu, has_drafts)).sampled or is_asked():
        return verdict(shape, gpu, taken)
    least = _gib(CACHE_PARTS * copy_bytes(shape, taken))
    return Verdict("undecided", f"{_in_words(taken)}, if the cache gets {least}")


def needs(shape: "kernels.head.schedules.Shape", gpu: Gpu, has_drafts: bool) -> list[Need]:
    variants, rival = [_TOPK, _DRAFT][: 1 + has_drafts], STATES.host.package
    each = (unless_known("head", [v], shape, gpu, rival, Turn.LARGE_GAIN) for v in variants)
    return [need for found in each for need in found]
