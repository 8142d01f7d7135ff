"""The policy for our projections: which steps they take from the host."""

import math
import os
from typing import NamedTuple

from ... import settings
from ...calibration.needs import Need, Turn, unless_known
from ...own_kernels import Gpu, kernels
from ...verdicts import NO_FIGURES, UNMEASURED, Verdict
from ..states import STATES

SWITCH = settings.PROJECTIONS
_FEW, _MANY = kernels.linear.schedules.TOKENS, kernels.linear.batched.schedules.TOKENS
TOKENS = tuple(sorted({*_FEW, *_MANY}))
# Figures are for a layer that is not compiled. A compiled one is harder to beat, so there we take
# only the sizes at which our lead is wide.
MOST_IF_COMPILED = 4

_PROJECTIONS = kernels.linear.schedules.PROJECTIONS
_BATCHED = kernels.linear.batched.schedules.BATCHED
_HOW_ON = f"on: `tune`, or {SWITCH}=1"


class Wins(NamedTuple):
    """Among TOKENS. A step goes by the smallest that holds it, whose kernel it would run."""

    sizes: tuple[int, ...] = ()
    batched: tuple[int, ...] = ()  # of those

    def takes(self, tokens: int) -> bool:
        return _size_for(tokens) in self.sizes

    def batches(self, tokens: int) -> bool:
        return _size_for(tokens) in self.batched

    def __str__(self) -> str:
        has_gaps = self.sizes != TOKENS[: len(self.sizes)]
        return f"{'some ' * has_gaps}steps of up to {self.sizes[-1]} tokens"


def _size_for(tokens: int) -> int | None:
    return kernels.schedule.size_for(tokens, TOKENS) if 0 < tokens <= TOKENS[-1] else None


def is_asked() -> bool:
    return settings.is_on(os.environ, SWITCH)


def wins_at(
    shape: "kernels.linear.schedules.Shape", rival: str, gpu: Gpu, is_compiled: bool = False
) -> Wins:
    """Where both kinds of kernel won, the batched one has beaten the other too."""
    trusted = MOST_IF_COMPILED if is_compiled else math.inf

    def won(variant: "kernels.schedule.Variant", sizes: tuple[int, ...]) -> set[int]:
        timed = variant.compared_with(shape, gpu, rival)
        return {size for size in sizes if size <= trusted and timed and timed.at(size)}

    few, batched = won(_PROJECTIONS, _FEW), won(_BATCHED, _MANY)
    if is_asked():
        few, batched = {*_FEW}, batched | {*_MANY}.difference(_FEW)
    return Wins(tuple(sorted(few | batched)), tuple(sorted(batched)))


def verdict(
    shape: "kernels.linear.schedules.Shape", rival: str, gpu: Gpu, is_compiled: bool = False
) -> Verdict:
    if (wins := wins_at(shape, rival, gpu, is_compiled)).sizes:
        return Verdict("on", f"they take {wins}", f"off: {SWITCH}=0")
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
        if (wins := wins_at(shape, rival, gpu, is_compiled)).sizes:
            return Verdict("undecided", f"they take {wins} if the layers get {rival}")
    return Verdict("off", UNMEASURED if rivals else f"{NO_FIGURES} and these sizes", _HOW_ON)


def needs(shape: "kernels.linear.schedules.Shape", gpu: Gpu, is_compiled: bool) -> list[Need]:
    rival = _rival(shape)

    def need(operation: str, variant: "kernels.schedule.Variant", turn: Turn) -> list[Need]:
        if not rival and (variant.key(shape, gpu) in kernels.tuning.users() or not gpu.reads_fp8):
            return []
        return unless_known(operation, [variant], shape, gpu, rival, turn)

    few = need("linear", _PROJECTIONS, Turn.LARGE_GAIN if rival else Turn.SLOW_PEER)
    return few if is_compiled else few + need("batched", _BATCHED, Turn.SMALL_GAIN)
