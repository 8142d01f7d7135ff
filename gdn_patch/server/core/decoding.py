"""Policies for steps in which each row has one token: packed decode and the fused step."""

import torch

from ... import settings
from ...calibration.needs import Need, Turn, unless_known
from ...features import FUSED_NORM
from ...own_kernels import Gpu, kernels
from ...verdicts import UNDECIDED, UNMEASURED, Verdict
from ..routing import ours_runs, why_invariance_forbids
from ..states import STATES
from .views import EngineFacts, LayerFacts


def decide_packed(engine: EngineFacts, gpu: Gpu | None) -> Verdict:
    how = f"all off: {settings.DISABLE}=1"
    if not engine.layer.decodes_packed:
        return Verdict("off", f"{STATES.host.title}'s own packed decode is off")
    if gpu is None:
        return Verdict("on", "with schedules that depend on the GPU", how)
    plain, shape = kernels.packed.schedules.PLAIN, engine.layer.shape
    if not any(plain.ours_runs(shape, gpu, STATES.host.package).values):
        return Verdict("off", UNMEASURED, "on: `tune`")
    if origin := plain.origin(shape, gpu):
        return Verdict("on", f"schedules for the {gpu.name} from {origin}", how)
    return Verdict("on", f"not timed for this model on the {gpu.name}", "faster: `tune`")


def why_not_fused(layer: LayerFacts) -> str | None:
    if why := why_invariance_forbids():
        return why
    if not layer.decodes_packed:
        return "it needs packed decode"
    return None if layer.has_silu else f"the conv's activation is {layer.activation}"


def most_fused_rows(layer: LayerFacts, device: torch.device | Gpu, with_norm: bool) -> int:
    schedules = kernels.step.schedules
    variant = schedules.WITH_NORM if with_norm else schedules.WITHOUT_NORM
    return schedules.most_fused_rows(ours_runs(variant, layer.shape, device), layer.shape.HV)


def decide_fused(engine: EngineFacts, gpu: Gpu | None) -> Verdict:
    if engine.drafts:
        return Verdict("off", "it is for steps without drafts")
    if why := why_not_fused(engine.layer):
        return Verdict("off", why)
    if gpu is None:
        return UNDECIDED
    if any(most_fused_rows(engine.layer, gpu, with_norm) for with_norm in (True, False)):
        return Verdict("on", "a small batch takes one launch a layer")
    return Verdict("off", UNMEASURED, "on: `tune`")


def packed_needs(engine: EngineFacts, gpu: Gpu) -> list[Need]:
    layer, plain = engine.layer, kernels.packed.schedules.PLAIN
    found = unless_known("packed", [plain], layer.shape, gpu, STATES.host.package, Turn.BASE)
    return found * layer.decodes_packed


def step_needs(layer: LayerFacts, gpu: Gpu, with_norm: bool) -> list[Need]:
    schedules = kernels.step.schedules
    variant = schedules.WITH_NORM if with_norm else schedules.WITHOUT_NORM
    return unless_known("step", [variant], layer.shape, gpu, STATES.host.package, Turn.BASE)


def fused_needs(engine: EngineFacts, gpu: Gpu) -> list[Need]:
    """Only the whole model tells whether the norm can be fused."""
    if engine.drafts or why_not_fused(engine.layer):
        return []
    with_norm = step_needs(engine.layer, gpu, True) * STATES.has(FUSED_NORM)
    return step_needs(engine.layer, gpu, False) + with_norm


def mixed_needs(engine: EngineFacts, gpu: Gpu) -> list[Need]:
    schedules, shape = kernels.tokens.schedules, engine.layer.shape
    is_whole = engine.drafts or why_invariance_forbids()
    variants = [schedules.SEVERAL, schedules.SINGLE] if is_whole else [schedules.SINGLE]
    return unless_known("tokens", variants, shape, gpu, STATES.host.package, Turn.RARE_GAIN)
