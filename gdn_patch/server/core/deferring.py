"""The policy for deferred writes, with drafts or without, and for their half reads."""

import os

from ... import features, settings
from ...calibration.needs import Need, Turn, known_entries, unless_known
from ...own_kernels import HALF_READS_NEEDS, Gpu, kernels
from ...verdicts import NO_FIGURES, UNDECIDED, UNMEASURED, Verdict, refused, switched_off
from ..routing import ours_runs, why_invariance_forbids
from ..states import STATES
from .views import EngineFacts, LayerFacts

SWITCH = settings.DEFERRED_WRITES


def _why_unserved(engine: EngineFacts) -> str | None:
    """By our kernels, whoever asks."""
    if engine.unknown_model:
        return f"they do not cover the model type {engine.unknown_model}"
    own = features.SPECULATION if engine.drafts else features.DEFERRED_WRITES
    for needed in (own, *engine.also_needs):
        if not STATES.has(needed):
            return STATES.refused.get(needed.name, f"they need {needed.name}")
    if not engine.generates:
        return "they are for models that generate"
    if engine.has_stages:
        return "they do not cover pipeline or prefill context parallelism"
    if not engine.runs_triton:
        return "they need a CUDA or ROCm GPU"
    if engine.connector:
        return f"{engine.connector} could read a state that lacks its last tokens"
    if engine.drafts:
        if engine.unknown_drafter:
            return f"they do not cover {engine.unknown_drafter}"
        if not engine.verifies_all_drafts:
            return "they need all drafts verified"
        if engine.drafts >= kernels.rings.schedule.MAX_TOKENS:
            return f"they cover at most {kernels.rings.schedule.MAX_TOKENS - 1} drafts"
    elif engine.other_decode_library or engine.microbatches:
        return f"they do not cover {engine.other_decode_library or 'microbatching'}"
    elif not engine.layer.has_silu or engine.window < 2:
        return f"they need a conv with SiLU, and a {engine.flags.window} of 2 or more"
    return engine.replaced_code and f"other code has replaced {engine.replaced_code}"


def _why_not_unasked(engine: EngineFacts) -> str | None:
    """What would go against a setting of the user's, or might not start as stock does."""
    title = STATES.host.title
    if not engine.is_plainly_deployed:
        return f"by default they need one node, with {title}'s own workers and scheduler"
    if engine.splits_contexts:
        return "by default they do not cover decode context parallelism"
    if why := why_invariance_forbids():
        return why
    if engine.chooses_a_kernel or not engine.layer.decodes_packed:
        return f"your environment chooses one of {title}'s decode kernels"
    return None


def when_asked_in_vain(engine: EngineFacts, why: str) -> Verdict:
    """Raises ValueError where stock refuses the flag."""
    title, flag = STATES.host.title, engine.flags.rings
    if engine.lifted_refusal:
        raise ValueError(
            f"{title} does not support {flag} {engine.lifted_refusal}, and gdn-decode's deferred "
            f"writes cannot stand in: {why}. Start the server without {flag}."
        )
    said = f"{title}'s own replay runs instead, which can drop tokens: {why}"
    return Verdict("off", said, f"leave out {flag}", warns=True)


def by_config(engine: EngineFacts) -> Verdict | None:
    """None leaves it to each worker's GPU."""
    flags, why = engine.flags, _why_unserved(engine)
    if engine.wish == "yes":
        if why:
            return when_asked_in_vain(engine, why)
        if not engine.drafts_rival:
            return Verdict("on", f"you passed {flags.rings}")
    if engine.wish == "no":
        return Verdict("off", f"you passed {flags.no_rings}", "on: leave it out")
    if settings.is_off(os.environ, SWITCH):
        return switched_off(SWITCH)
    if engine.wish == "yes":
        return None
    if not STATES.has(features.BY_DEFAULT):
        locked_out = STATES.refused.get(features.BY_DEFAULT.name)
        return refused(locked_out) if locked_out else Verdict("off", "nobody asked")
    if why or engine.refusal:
        said = why or f"{STATES.host.title} would refuse: {engine.refusal}"
        return Verdict("off", said, warns=bool(engine.replaced_code))
    if engine.wish == "unknown" and not settings.is_on(os.environ, SWITCH):
        return Verdict("off", "a plugin cannot tell whether `LLM(...)` said no", f"on: {SWITCH}=1")
    if why := _why_not_unasked(engine):
        return Verdict("off", why, f"on: {flags.rings}")
    return None


def fewest_rows(layer: LayerFacts, gpu: Gpu) -> int | None:
    """From which on a step without speculation gains from deferring."""
    schedules = kernels.deferred.schedules
    ranges = ours_runs(schedules.FULL_READS, layer.shape, gpu)
    return schedules.fewest_deferred_rows(ranges, layer.shape.HV)


def _with_drafts(engine: EngineFacts, gpu: Gpu, how_off: str) -> Verdict:
    shape, rival, host = engine.layer.shape, engine.drafts_rival, STATES.host.package
    variant = kernels.rings.verify.schedules.FULL_READS
    to_rival, to_usual = (variant.compared_with(shape, gpu, x or "") for x in (rival, host))
    # The two keep their rings differently, so one takes every batch. The fullest weighs most.
    if (wins := to_rival or to_usual) and not wins.at(engine.max_requests * shape.HV):
        why = f"{UNMEASURED} than {rival}" if to_rival else UNMEASURED
        return Verdict("off", why, f"on: {SWITCH}=1")
    return Verdict("on", "drafts are verified on one state a request", how_off)


def by_gpu(engine: EngineFacts, gpu: Gpu | None) -> Verdict:
    flags = engine.flags
    how_on, how_off = f"on: {flags.rings}", f"off: {flags.no_rings}"
    if settings.is_on(os.environ, SWITCH):
        return Verdict("on", f"{SWITCH} is 1", how_off)
    if gpu is None:
        return UNDECIDED
    operation = kernels.rings.verify if engine.drafts else kernels.deferred
    if not operation.schedules.FULL_READS.was_timed(engine.layer.shape, gpu):
        return Verdict("off", NO_FIGURES, f"on: `tune`, or {SWITCH}=1")
    if engine.drafts:
        return _with_drafts(engine, gpu, how_off)
    if not (rows := fewest_rows(engine.layer, gpu)):
        return Verdict("off", UNMEASURED, how_on)
    if rows > engine.max_requests:
        why = f"they gain only from batch {rows}, above {flags.max_requests}"
        return Verdict("off", why, how_on)
    return Verdict("on", f"faster from batch {rows}", how_off)


def decide(engine: EngineFacts, gpu: Gpu | None) -> Verdict:
    """Raises ValueError if the server must refuse to start."""
    return by_config(engine) or by_gpu(engine, gpu)


def _half_reads_fit(layer: LayerFacts) -> bool:
    return (layer.dtype, layer.shape.state_dtype, layer.shape.K) == HALF_READS_NEEDS


def reads_halves(layer: LayerFacts) -> bool:
    """If writes are deferred. That is never the default."""
    return STATES.has(features.HALF_READS) and _half_reads_fit(layer)


def decide_half_reads(engine: EngineFacts, gpu: Gpu | None) -> Verdict:
    if not STATES.has(features.HALF_READS):
        return Verdict("off", "they round more", f"on: {settings.HALF_READS}=1")
    if not _half_reads_fit(engine.layer):
        why = "they need a bfloat16 model with a float32 state and keys of 128"
        return Verdict("off", why, warns=True)
    deferring = STATES.overruled(features.DEFERRED_WRITES, decide(engine, gpu))
    if deferring.state == "off":
        return Verdict("off", "they need deferred writes", warns=True)
    how = f"off: {settings.HALF_READS}=0"
    return Verdict("on", "you asked for them", how) if deferring.is_on else deferring


def _needs(engine: EngineFacts, gpu: Gpu, half_reads: bool) -> list[Need]:
    if _why_unserved(engine) or ((verdict := by_config(engine)) and not verdict.is_on):
        return []
    schedules = (kernels.rings.verify if engine.drafts else kernels.deferred).schedules
    variant = schedules.HALF_READS if half_reads else schedules.FULL_READS
    shape = engine.layer.shape
    if known_entries(variant.key(shape, gpu)):
        return []
    if not engine.drafts:
        return unless_known("deferred", [variant], shape, gpu, STATES.host.package, Turn.LARGE_GAIN)
    replay = engine.drafts_rival if engine.wish == "yes" else None
    rival, chosen = replay or STATES.host.package, replay or engine.verifier
    return unless_known("verify", [variant], shape, gpu, rival, Turn.LARGE_GAIN, chosen)


def needs(engine: EngineFacts, gpu: Gpu) -> list[Need]:
    return _needs(engine, gpu, half_reads=False)


def half_read_needs(engine: EngineFacts, gpu: Gpu) -> list[Need]:
    return _needs(engine, gpu, half_reads=True) * reads_halves(engine.layer)
