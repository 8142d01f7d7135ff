"""The policy for steps that hold a prompt: the lean step. docs/lean-step.md has the figures."""

import os

import torch

from ... import settings
from ...calibration.needs import Need, Turn, unless_known
from ...own_kernels import Gpu, Ranges, always, kernels
from ...verdicts import UNDECIDED, UNMEASURED, Verdict
from ..routing import ours_runs, why_invariance_forbids
from ..states import STATES
from .decoding import step_needs
from .views import EngineFacts, LayerFacts, Prompts

SWITCH = settings.LEAN_STEP
# A step of 8,192 tokens also holds the decoding rows, and a prompt is then cut to whole blocks.
_LONG_CHUNK = 7168


def is_forced() -> bool:
    return settings.is_on(os.environ, SWITCH)


def why_not(layer: LayerFacts) -> str | None:
    if why := why_invariance_forbids():
        return why
    if not layer.has_silu or layer.scales_beta:
        return "this model's conv or beta is of another kind"
    if not layer.decodes_packed:
        return f"{STATES.host.title}'s own packed decode is off"
    if layer.chosen_prefill not in ("auto", "triton") and not is_forced():
        return f"you chose the {layer.chosen_prefill} backend. {SWITCH}=1 overrides that"
    return None


def wins(layer: LayerFacts, device: torch.device | Gpu) -> Ranges[bool]:
    """By prompts times value heads."""
    if is_forced():
        return always(True)
    return ours_runs(kernels.prefill.schedules.PREFILL, layer.shape, device)


def host_is_faster(layer: LayerFacts, prompts: Prompts, others_wait: bool) -> bool:
    """By FlashInfer's times in docs/performance.md. Others wait if the step has decoding rows."""
    heads, length = prompts.rows * layer.shape.HV, prompts.tokens / prompts.rows
    # It wins once the heads fill the GPU, and where it splits a long prompt among few heads. At 32
    # ours is a little faster, but lengthens the other users' longest gap: docs/lean-step.md.
    has_few_heads = heads < 32 or (heads == 32 and others_wait)
    wins = heads >= 96 or (has_few_heads and length >= _LONG_CHUNK)
    # Only then is the GPU busy for longer than the host's Python, which is four times ours.
    is_large = prompts.tokens >= max(4096, 5e8 / (layer.hidden_size * layer.shape.HV))
    # Short prompts stay, as the host may copy a whole state for each.
    return layer.prefill == "flashinfer" and wins and is_large and length >= 256


def decide(engine: EngineFacts, gpu: Gpu | None) -> Verdict:
    if why := why_not(engine.layer):
        return Verdict("off", why)
    if gpu is None and not is_forced():
        return UNDECIDED
    if gpu and not any(wins(engine.layer, gpu).values):
        return Verdict("off", UNMEASURED, f"on: `tune`, or {SWITCH}=1")
    return Verdict("on", "steps that hold a prompt take four launches a layer", f"off: {SWITCH}=0")


def prefill_needs(layer: LayerFacts, gpu: Gpu) -> list[Need]:
    if layer.prefill not in ("flashinfer", "triton"):  # the only ones that we can call
        return []
    variants, host = [kernels.prefill.schedules.PREFILL], STATES.host.package
    return unless_known("prefill", variants, layer.shape, gpu, host, Turn.SLOW_PEER, layer.prefill)


def needs(engine: EngineFacts, gpu: Gpu) -> list[Need]:
    if why_not(layer := engine.layer):
        return []
    return step_needs(layer, gpu, with_norm=False) + prefill_needs(layer, gpu)
