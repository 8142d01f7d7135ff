"""The policy for our experts: which batches they take from the host."""

import math
import os

from ... import settings
from ...calibration.needs import Need, Turn, unless_known
from ...own_kernels import Gpu, Ranges, always, kernels
from ...verdicts import NO_FIGURES, UNMEASURED, Verdict
from ..routing import wants_invariance

SWITCH = settings.MOE
ASKED_TOKENS = 16  # a batch of up to so many is ours if the user asks, whatever the figures

_EXPERTS = kernels.moe.schedules.EXPERTS


def is_asked() -> bool:
    return settings.is_on(os.environ, SWITCH)


def why_the_users_backend_stays(chosen: str) -> str | None:
    """The Triton backend keeps weights as they came, so users choose it for our sake."""
    if chosen in ("auto", "triton") or is_asked():
        return None
    return f"you chose the {chosen} backend. {SWITCH}=1 overrides that"


def wins_at(
    shape: "kernels.moe.schedules.Shape", rival: str, gpu: Gpu, is_gdn_model: bool
) -> Ranges[bool]:
    """By tokens."""
    if wants_invariance() or not (is_asked() or is_gdn_model):
        return always(False)
    wins = _EXPERTS.ours_runs(shape, gpu, rival)
    if wins.at(math.inf):  # as in the interpreter. No figures show that.
        return Ranges([(ASKED_TOKENS, True), (math.inf, False)])
    if not is_asked():
        return wins
    return Ranges([(ASKED_TOKENS, True), *(part for part in wins if part[0] > ASKED_TOKENS)])


def _taken(wins: Ranges[bool]) -> str:
    most = max(limit for limit, ours in wins if ours)
    has_gaps = any(limit < most and not ours for limit, ours in wins)
    return f"{'some ' * has_gaps}steps of up to {most} tokens"


def verdict(
    shape: "kernels.moe.schedules.Shape", rival: str, wins: Ranges[bool], gpu: Gpu
) -> Verdict:
    if True in wins.values:
        return Verdict("on", f"takes {_taken(wins)} from {rival}", f"off: {SWITCH}=0")
    if _EXPERTS.compared_with(shape, gpu, rival):
        return Verdict("off", UNMEASURED, f"on: {SWITCH}=1")
    return Verdict("off", f"{NO_FIGURES} and {rival}", f"on: `tune`, or {SWITCH}=1")


def forecast(shape: "kernels.moe.schedules.Shape", gpu: Gpu) -> Verdict:
    """The host picks its backend only when it builds a layer."""
    rivals = [rival for entry in _EXPERTS.figures(shape, gpu) for rival in entry.hosts]
    for rival in (*rivals, "a backend whose layout it reads"):
        if True in (wins := wins_at(shape, rival, gpu, is_gdn_model=True)).values:
            return Verdict("undecided", f"takes {_taken(wins)} if the layers get {rival}")
    why = UNMEASURED if rivals else f"{NO_FIGURES} and these sizes"
    return Verdict("off", why, f"on: `tune`, or {SWITCH}=1")


def needs(
    shape: "kernels.moe.schedules.Shape", gpu: Gpu, backend: str, rival: str | None
) -> list[Need]:
    """Without a `rival` the host has yet to choose, with the default flags that `tune` has too."""
    is_tuned = not rival and _EXPERTS.key(shape, gpu) in kernels.tuning.users()
    if is_tuned or (shape.weights.itemsize == 1 and not gpu.reads_fp8):
        return []
    return unless_known("moe", [_EXPERTS], shape, gpu, rival, Turn.SLOW_PEER, backend)
