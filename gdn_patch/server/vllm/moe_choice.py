"""Which batches our experts take from vLLM, and what the start-up block says of it."""

import math
import os
from typing import Any, NamedTuple

import torch

from ... import settings
from ...board import NO_FIGURES, UNDECIDED, UNMEASURED, Verdict
from ...hosts import vllm
from ..routing import Gpu, kernels, wants_invariance
from .moe_layer import Site
from .served import gdn_layers

ASKED_TOKENS = 16  # a batch of up to so many is ours if the user asks, whatever the figures

_schedules = kernels.moe.schedules
_ASK = f"{settings.MOE}=1"


class Decision(NamedTuple):
    batches: "kernels.tuning.Ranges[bool]"  # true where ours runs
    site: Site | None = None
    why_not: str = "it failed on its first call"  # where there is no site


DECISION = "_gdn_decode_decision"  # on a runner, from its first call
NEVER = Decision(kernels.tuning.always(False))


def choose(site: Site, gpu: Gpu, is_served: bool) -> "kernels.tuning.Ranges[bool]":
    is_asked = settings.is_on(os.environ, settings.MOE)
    if wants_invariance(vllm.VLLM) or not (is_asked or is_served):
        return kernels.tuning.always(False)
    wins = _schedules.EXPERTS.ours_runs(site.shape, gpu, site.rival)
    if wins.at(math.inf):  # as in the interpreter. No figures show that.
        return kernels.tuning.Ranges([(ASKED_TOKENS, True), (math.inf, False)])
    if not is_asked:
        return wins
    larger = [(limit, ours) for limit, ours in wins if limit > ASKED_TOKENS]
    return kernels.tuning.Ranges([(ASKED_TOKENS, True), *larger])


def has_experts(config: Any) -> bool:
    return bool(getattr(config.model_config.hf_text_config, vllm.EXPERT_SIZES[0], 0))


def _taken(batches: "kernels.tuning.Ranges[bool]") -> str:
    most = max(limit for limit, ours in batches if ours)
    has_gaps = any(limit < most and not ours for limit, ours in batches)
    return f"{'some ' * has_gaps}steps of up to {most} tokens"


def _rivals(shape: "kernels.moe.schedules.Shape", gpu: Gpu) -> list[str]:
    """Those beside which it was timed."""
    key = _schedules.EXPERTS.key(shape, gpu)
    tables = kernels.tuning.users(), kernels.tuning.shipped()
    return [rival for table in tables if key in table for rival in table[key].hosts]


def _forecast(config: Any, gpu: Gpu) -> Verdict:
    """For `status MODEL`. vLLM picks its backend only when it builds a layer."""
    model, parallel = config.model_config, config.parallel_config
    quantised = getattr(model.hf_config, "quantization_config", None)
    if model.quantization and not vllm.is_block_fp8(quantised):
        return Verdict("off", "of quantised weights, it reads only FP8 with block scales")
    if parallel.enable_expert_parallel or parallel.data_parallel_size > 1 or config.lora_config:
        return Verdict("off", "it serves neither expert or data parallelism nor LoRA")
    E, top, C, *inner = (getattr(model.hf_text_config, name, 0) for name in vllm.EXPERT_SIZES)
    routed, shared = (size // parallel.tensor_parallel_size for size in inner)
    weights = torch.float8_e4m3fn if model.quantization else model.dtype
    shape = _schedules.Shape(E, top, C, routed, shared, weights)
    for rival in (*_rivals(shape, gpu), "a backend whose layout it reads"):
        if True in (batches := choose(Site(shape, rival), gpu, is_served=True)).values:
            return Verdict("undecided", f"takes {_taken(batches)} if the layers get {rival}")
    why = UNMEASURED if _rivals(shape, gpu) else f"{NO_FIGURES} and these sizes"
    return Verdict("off", why, f"on: `tune`, or {_ASK}")


def verdict(layer: Any, gpu: Gpu | None) -> Verdict:
    if wants_invariance(vllm.VLLM):
        return Verdict("off", "VLLM_BATCH_INVARIANT needs the host's own")
    if gpu is None:
        return UNDECIDED
    if layer not in gdn_layers:
        return _forecast(layer.vllm_config, gpu)
    built = layer.vllm_config.compilation_config.static_forward_context.values()
    made: list[Decision] = [vars(each)[DECISION] for each in built if DECISION in vars(each)]
    for batches, site, _ in made:
        if site and True in batches.values:
            taken = f"takes {_taken(batches)} from {site.rival}"
            return Verdict("on", taken, f"off: {settings.MOE}=0")
    if not made or not (site := made[0].site):
        why = made[0].why_not if made else "vLLM runs these layers another way"
        return Verdict("off", why, warns=settings.is_on(os.environ, settings.MOE))
    if site.rival in _rivals(site.shape, gpu):
        return Verdict("off", UNMEASURED, f"on: {_ASK}")
    return Verdict("off", f"{NO_FIGURES} and {site.rival}", f"on: `tune`, or {_ASK}")
