"""The policy for our projections: which steps they take from the host."""

import math
import os

from ... import settings
from ...calibration.needs import Need, Turn, unless_known
from ...own_kernels import Gpu, Ranges, kernels
from ...verdicts import NO_FIGURES, UNMEASURED, Verdict
from ..states import STATES

SWITCH = settings.PROJECTIONS
TOKENS = kernels.linear.schedules.TOKENS
# Figures are for a layer that is not compiled. A compiled one is harder to beat, so there we take
# only the sizes at which our lead is wide.
MOST_IF_COMPILED = 4

_PROJECTIONS = kernels.linear.schedules.PROJECTIONS
_HOW_ON = f"on: `tune`, or {SWITCH}=1"


def is_asked() -> bool:
    return settings.is_on(os.environ, SWITCH)


def wins_at(
    shape: "kernels.linear.schedules.Shape", rival: str, gpu: Gpu, is_compiled: bool = False
) -> Ranges[bool]:
    """By tokens. A step is ours only if the kernel that it would run has won."""
    timed = _PROJECTIONS.compared_with(shape, gpu, rival)
    trusted = MOST_IF_COMPILED if is_compiled else math.inf
    wins = [(n, is_asked() or bool(timed and timed.at(n) and n <= trusted)) for n in TOKENS]
    return Ranges([*wins, (math.inf, False)])


def _taken(wins: Ranges[bool]) -> str:
    most = max(limit for limit, ours in wins if ours)
    has_gaps = any(limit < most and not ours for limit, ours in wins)
    return f"{'some ' * has_gaps}steps of up to {most} tokens"


def verdict(
    shape: "kernels.linear.schedules.Shape", rival: str, gpu: Gpu, is_compiled: bool = False
) -> Verdict:
    if True in (wins := wins_at(shape, rival, gpu, is_compiled)).values:
        return Verdict("on", f"they take {_taken(wins)}", f"off: {SWITCH}=0")
    if _PROJECTIONS.compared_with(shape, gpu, rival):
        return Verdict("off", UNMEASURED, f"on: {SWITCH}=1")
    return Verdict("off", f"{NO_FIGURES} and these sizes", _HOW_ON)


def _rival(shape: "kernels.linear.schedules.Shape") -> str | None:
    """The host picks its kernel for FP8 only when it builds a layer."""
    return None if shape.weights.itemsize == 1 else STATES.host.package


def forecast(
    shape: "kernels.linear.schedules.Shape", gpu: Gpu, is_compiled: bool = False
) -> Verdict:
    if rival := _rival(shape):
        return verdict(shape, rival, gpu, is_compiled)
    rivals = [rival for entry in _PROJECTIONS.figures(shape, gpu) for rival in entry.hosts]
    for rival in (*rivals, "a kernel whose layout they read"):
        if True in (wins := wins_at(shape, rival, gpu, is_compiled)).values:
            return Verdict("undecided", f"they take {_taken(wins)} if the layers get {rival}")
    return Verdict("off", UNMEASURED if rivals else f"{NO_FIGURES} and these sizes", _HOW_ON)


def needs(shape: "kernels.linear.schedules.Shape", gpu: Gpu) -> list[Need]:
    if rival := _rival(shape):
        return unless_known("linear", [_PROJECTIONS], shape, gpu, rival, Turn.LARGE_GAIN)
    if _PROJECTIONS.key(shape, gpu) in kernels.tuning.users() or not gpu.reads_fp8:
        return []
    return unless_known("linear", [_PROJECTIONS], shape, gpu, None, Turn.SLOW_PEER)
