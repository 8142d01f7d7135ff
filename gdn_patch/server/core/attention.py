"""The policy for paged attention: which steps it takes from the host."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from ... import settings
from ...calibration.needs import Need, Turn, unless_known
from ...own_kernels import Gpu, Ranges, always, kernels
from ...verdicts import NO_FIGURES, UNMEASURED, Verdict
from ..routing import wants_invariance

SWITCH = settings.ATTENTION


class Site(NamedTuple):
    """A kind of attention layer, and the host's function for it."""

    shape: "kernels.attention.schedules.Shape"
    rival: str


Wins = dict["kernels.attention.schedules.AttentionVariant", Ranges[bool]]  # by requests


def wins_at(site: Site, gpu: Gpu, is_gdn_model: bool) -> Wins:
    is_asked = settings.is_on(os.environ, SWITCH)

    def ranges(variant: "kernels.attention.schedules.AttentionVariant") -> Ranges[bool]:
        if wants_invariance() or not (is_asked or is_gdn_model):
            return always(False)
        if is_asked and variant.key(site.shape, gpu) not in kernels.tuning.users():
            return always(True)
        return variant.ours_runs(site.shape, gpu, site.rival)

    return {variant: ranges(variant) for variant in kernels.attention.schedules.VARIANTS}


def takers(wins: Wins) -> set[bool]:
    """True stands for ours, False for the host's."""
    return {ours for ranges in wins.values() for ours in ranges.values}


def verdict(sites: Mapping[Site, Wins], gpu: Gpu) -> Verdict:
    for site, wins in sites.items():
        if True in takers(wins):
            some = False in takers(wins)
            steps = "the steps in which it measured faster" if some else "all steps"
            return Verdict("on", f"takes {steps} from {site.rival}", f"off: {SWITCH}=0")
    one_token = kernels.attention.schedules.ONE
    if any(one_token.compared_with(site.shape, gpu, site.rival) for site in sites):
        return Verdict("off", UNMEASURED, f"on: {SWITCH}=1")
    why = f"{NO_FIGURES}, these heads and {next(iter(sites)).rival}"
    return Verdict("off", why, f"on: `tune`, or {SWITCH}=1")


def needs(site: Site, gpu: Gpu, drafts: int) -> list[Need]:
    schedules, (shape, rival) = kernels.attention.schedules, site
    if shape.D > kernels.attention.call.MAX_HEAD_SIZE:
        return []
    if shape.cache_dtype.itemsize == 1 and not gpu.reads_fp8:
        return []
    step = schedules.variant_for(min(1 + drafts, schedules.FEW_QUERIES))
    decodes = list(dict.fromkeys((schedules.ONE, step)))
    prompts = [schedules.PROMPTS, schedules.LONG_PROMPTS]
    return [
        *unless_known("attention", decodes, shape, gpu, rival, Turn.SMALL_GAIN, rival),
        *unless_known("attention", prompts, shape, gpu, rival, Turn.RARE_GAIN, rival),
    ]
