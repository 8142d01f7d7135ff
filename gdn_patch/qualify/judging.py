"""From two engines' errors to a verdict on each scenario."""

import math
from statistics import fmean, median
from typing import Literal, NamedTuple

from .runs import Run
from .scenarios import SCENARIOS, seeded_sampling, without_logprobs

# Our errors may be so many times stock's usual ones, or so many steps of the model's dtype: stock
# is scored by its own kernels, whose rounding may then cancel.
_MEAN_FACTOR, _MEAN_STEPS = 2, 2
_WORST_FACTOR, _WORST_STEPS = 4, 10
_OWN_FACTOR = 1.5  # of stock's in the same scenario, which it may get wrong itself
_TOO_NOISY = 0.25
_LEAST_SAME = 0.6  # of stock's answers without logprobs. Its 16-bit logits tip a few close draws.


class Outcome(NamedTuple):
    state: Literal["same", "differs", "untested", "skipped"]
    why: str


def _summary(errors: list[float]) -> tuple[float, float]:
    finite = [error if math.isfinite(error) else math.inf for error in errors] or [math.inf]
    return fmean(finite), max(finite)


def _by_errors(name: str, stock: Run, usual: tuple[float, float]) -> Outcome:
    mean, worst = _summary(stock.scores[name])
    own_mean, own_worst = _summary(stock.scenarios[name]["errors"])
    said = f"error {mean:.4f}, at most {worst:.3f}; stock's {own_mean:.4f} and {own_worst:.3f}"
    if usual[0] > _TOO_NOISY or not math.isfinite(own_mean):
        return Outcome("untested", f"stock disagrees with itself: {said}")
    step = stock.rounding
    is_close = mean <= max(_MEAN_FACTOR * usual[0], _MEAN_STEPS * step, _OWN_FACTOR * own_mean)
    is_close &= worst <= max(_WORST_FACTOR * usual[1], _WORST_STEPS * step, _OWN_FACTOR * own_worst)
    return Outcome("same" if is_close else "differs", said)


def _outcome(name: str, ours: Run, stock: Run, usual: tuple[float, float]) -> Outcome:
    if name not in stock.scenarios:
        why = "stock did not get through it"
        return Outcome("skipped" if SCENARIOS[name].is_optional else "untested", why)
    if name not in ours.scenarios:
        return Outcome("differs" if name == ours.stage else "untested", "only stock got through it")
    if (found := _by_errors(name, stock, usual)).state != "same":
        return found
    count, stocks_count = (run.scenarios[name]["count"] for run in (ours, stock))
    if SCENARIOS[name].run is seeded_sampling:
        return found if count >= stocks_count else Outcome("differs", "a seed gave two answers")
    if SCENARIOS[name].run is without_logprobs and count < _LEAST_SAME * stocks_count:
        return Outcome("differs", "its answers change if it is asked for logprobs")
    return Outcome("untested", "its case did not come about") if count == 0 else found


def outcomes(ours: Run, stock: Run) -> dict[str, Outcome]:
    """Stock's usual errors are the median over the scenarios."""
    summaries = (_summary(found["errors"]) for found in stock.scenarios.values())
    mean, worst = map(median, zip(*summaries, strict=True))
    return {name: _outcome(name, ours, stock, (mean, worst)) for name in stock.todo}
