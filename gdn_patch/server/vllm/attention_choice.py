"""Which steps paged attention takes from vLLM, and what the start-up block says of it."""

import os
from typing import Any, NamedTuple

import torch

from ... import settings
from ...board import NO_FIGURES, UNDECIDED, UNMEASURED, Verdict
from ...hosts import vllm
from ..routing import Gpu, kernels, wants_invariance
from .served import gdn_layers

_schedules = kernels.attention.schedules


class Site(NamedTuple):
    """A kind of attention layer, and the host's function for it."""

    shape: "kernels.attention.schedules.Shape"
    rival: str


Choice = dict["kernels.attention.schedules.AttentionVariant", "kernels.tuning.Ranges[bool]"]

made: dict[Site, Choice] = {}  # for the sites that were called
in_graphs: dict[int, bool] = {}  # by requests: whether ours took every call that was captured


def choose(site: Site, gpu: Gpu, is_served: bool) -> Choice:
    is_asked = settings.is_on(os.environ, settings.ATTENTION)

    def ranges(variant: "kernels.attention.schedules.AttentionVariant") -> Any:
        if wants_invariance(vllm.VLLM) or not (is_asked or is_served):
            return kernels.tuning.always(False)
        is_tuned = variant.key(site.shape, gpu) in kernels.tuning.users()
        if is_asked and not is_tuned:
            return kernels.tuning.always(True)
        return variant.ours_runs(site.shape, gpu, site.rival)

    return {variant: ranges(variant) for variant in _schedules.VARIANTS}


def takers(choice: Choice) -> set[bool]:
    return {ours for ranges in choice.values() for ours in ranges.values}


def _likely_site(config: Any, gpu: Gpu) -> Site | None:
    """For `status MODEL`, which builds no attention layer. None for any other backend."""
    model, parallel = config.model_config, config.parallel_config
    is_fp8 = config.cache_config.cache_dtype.startswith("fp8")
    heads = model.get_num_attention_heads(parallel), model.get_num_kv_heads(parallel)
    dtype = torch.float8_e4m3fn if is_fp8 else model.dtype
    shape = _schedules.Shape(*heads, model.get_head_size(), dtype)
    prefers_flash = gpu.arch == 90 or not (is_fp8 or gpu.arch in range(100, 120))
    usual = "TRITON_ATTN" if gpu.backend != "cuda" else "FLASH_ATTN" if prefers_flash else None
    backend = getattr(config.attention_config.backend, "name", usual)
    version = config.attention_config.flash_attn_version or (3 if gpu.arch == 90 else 2)
    versions = {"TRITON_ATTN": None, "FLASH_ATTN": version}
    return Site(shape, vllm.attention_rival(versions[backend])) if backend in versions else None


def verdict(layer: Any, gpu: Gpu | None) -> Verdict:
    switch = settings.ATTENTION
    if wants_invariance(vllm.VLLM):
        return Verdict("off", "VLLM_BATCH_INVARIANT needs the host's own")
    if gpu is None:
        return UNDECIDED
    if layer in gdn_layers:
        choices = made
    else:
        site = _likely_site(layer.vllm_config, gpu)
        choices = {site: choose(site, gpu, is_served=True)} if site else {}
    if not choices:
        return Verdict("off", "it stands behind only the backends FLASH_ATTN and TRITON_ATTN")
    if taken := [site for site, choice in choices.items() if True in takers(choice)]:
        steps = "the steps in which it measured faster"
        if False not in takers(choices[taken[0]]):
            steps = "all steps"
        return Verdict("on", f"takes {steps} from {taken[0].rival}", f"off: {switch}=0")
    if any(_schedules.ONE.origin(site.shape, gpu) for site in choices):
        return Verdict("off", UNMEASURED, f"on: {switch}=1")
    return Verdict("off", f"{NO_FIGURES} and these heads", f"on: `tune`, or {switch}=1")
