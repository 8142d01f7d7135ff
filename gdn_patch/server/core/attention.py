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


class Wins(NamedTuple):
    """By the most queries of a request, and then by requests."""

    apart: dict["kernels.attention.schedules.AttentionVariant", Ranges[bool]]
    shared: dict["kernels.attention.prefixes.schedules.PrefixVariant", Ranges[bool]]  # if ever

    @property
    def has_any(self) -> bool:
        return bool(self.shared) or any(any(ranges.values) for ranges in self.apart.values())

    @property
    def has_all(self) -> bool:
        return all(all(ranges.values) for ranges in self.apart.values())

    def shares(self, requests: int, queries: int) -> bool:
        if not self.shared or requests < 2 or queries > kernels.attention.schedules.FEW_QUERIES:
            return False
        ranges = self.shared.get(kernels.attention.prefixes.schedules.variant_for(queries))
        return bool(ranges and ranges.at(requests))

    def takes(self, requests: int, queries: int) -> bool:
        ranges = self.apart.get(kernels.attention.schedules.variant_for(queries))
        return bool(ranges and ranges.at(requests)) or self.shares(requests, queries)


NO_WINS = Wins({}, {})


def wins_at(site: Site, gpu: Gpu, is_gdn_model: bool, caches_prefixes: bool) -> Wins:
    is_asked, (shape, rival) = settings.is_on(os.environ, SWITCH), site
    if wants_invariance() or not (is_asked or is_gdn_model):
        return NO_WINS

    def apart(variant: "kernels.attention.schedules.AttentionVariant") -> Ranges[bool]:
        if is_asked and variant.key(shape, gpu) not in kernels.tuning.users():
            return always(True)
        return variant.ours_runs(shape, gpu, rival)

    sharing = kernels.attention.prefixes.schedules.VARIANTS if caches_prefixes else ()
    shared = {variant: variant.compared_with(shape, gpu, rival) for variant in sharing}
    return Wins(
        {variant: apart(variant) for variant in kernels.attention.schedules.VARIANTS},
        {variant: ranges for variant, ranges in shared.items() if ranges and any(ranges.values)},
    )


def verdict(sites: Mapping[Site, Wins], gpu: Gpu) -> Verdict:
    for site, wins in sites.items():
        if wins.has_any:
            steps = "all steps" if wins.has_all else "the steps in which it measured faster"
            sharing = ", and reads shared prefixes once" * bool(wins.shared)
            return Verdict("on", f"takes {steps} from {site.rival}{sharing}", f"off: {SWITCH}=0")
    one_token = kernels.attention.schedules.ONE
    if any(one_token.compared_with(site.shape, gpu, site.rival) for site in sites):
        return Verdict("off", UNMEASURED, f"on: {SWITCH}=1")
    why = f"{NO_FIGURES}, these heads and {next(iter(sites)).rival}"
    return Verdict("off", why, f"on: `tune`, or {SWITCH}=1")


def needs(site: Site, gpu: Gpu, drafts: int, caches_prefixes: bool) -> list[Need]:
    schedules, (shape, rival) = kernels.attention.schedules, site
    if shape.D > kernels.attention.call.MAX_HEAD_SIZE:
        return []
    if shape.cache_dtype.itemsize == 1 and not gpu.reads_fp8:
        return []
    queries = min(1 + drafts, schedules.FEW_QUERIES)
    decodes = list(dict.fromkeys((schedules.ONE, schedules.variant_for(queries))))
    shared = [kernels.attention.prefixes.schedules.variant_for(queries)] * caches_prefixes
    prompts = [schedules.PROMPTS, schedules.LONG_PROMPTS]
    return [
        *unless_known("attention", decodes, shape, gpu, rival, Turn.SMALL_GAIN, rival),
        *unless_known("prefixes", shared, shape, gpu, rival, Turn.SMALL_GAIN, rival),
        *unless_known("attention", prompts, shape, gpu, rival, Turn.RARE_GAIN, rival),
    ]
