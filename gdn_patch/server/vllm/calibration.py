"""Calibrates when a worker builds its first GDN layer: before the weights and any kernel."""

import hashlib
import importlib
import logging
import os
import sys
import time
from types import ModuleType
from typing import Any

import torch

from ... import settings, vllm_config
from ...calibration import results
from ...calibration.course import SECONDS, Course, in_words
from ...calibration.needs import Need
from ...features import CALIBRATION, Feature, Tier
from ...hosts.vllm import names
from ...own_kernels import Gpu, kernels
from ...verdicts import NO_FIGURES, UNMEASURED, Verdict
from .. import function_named, routing
from ..checks import peers
from ..fallback import turn_off
from ..states import STATES
from . import facts, host

_SHARE_OF_A_TIMEOUT = 0.1
_LONGEST_WAIT = 2 * SECONDS + 40  # for another server, then for our child, and for that to end
_CLIENT = "vllm.v1.engine.core_client"


def _is_forced() -> bool:
    return settings.is_on(os.environ, settings.CALIBRATE)


def _needs(engine: facts.Engine, gpu: Gpu) -> dict[Need, list[Feature]]:
    if _is_forced() and STATES.has(CALIBRATION):
        kernels.tuning.shipped().clear()
    found: dict[Need, list[Feature]] = {}
    for feature in STATES.host.features if not gpu.interpreted else ():
        if feature.needs and STATES.has(feature):
            for need in function_named(feature.needs)(engine, gpu):
                found.setdefault(need, []).append(feature)
    return found


def _course(config: Any, needs: list[Need]) -> Course:
    model = vllm_config.checkpoint(config, names.MODEL_SIZES)
    return Course(needs, STATES.installed, model, config.parallel_config.tensor_parallel_size)


def _adopt(course: Course, needs: dict[Need, list[Feature]], level: int) -> None:
    STATES.calibration = course
    kernels.tuning.CALIBRATED.update(course.table())
    routing.ours_runs.cache_clear()
    for need in course.needs:
        if (result := course.result(need)) and result.is_unsafe:
            for feature in needs[need]:
                if STATES.has(feature) and feature.tier is not Tier.SETTING:
                    turn_off(feature, f"its calibration failed: {need} {in_words(result)}", level)
                    STATES.count_fallback(feature)


def _seconds(config: Any) -> float:
    variables = importlib.import_module("vllm.envs")
    parallel = config.parallel_config
    timeouts = [getattr(variables, names.START_TIMEOUT, None)]
    timeouts += [getattr(parallel, name, None) for name in names.GROUP_TIMEOUTS]
    return min([SECONDS, *(_SHARE_OF_A_TIMEOUT * each for each in timeouts if each)])


def _run_once_for_all(course: Course, config: Any) -> bool:
    """Whether this worker did. The first of those with the same needs does, and tells the others.

    Nobody waits for a worker that may be unpatched, or have no such layer.
    """
    work = torch.cuda.current_device(), _is_forced(), _seconds(config), STATES.log
    if peers.count() == 1:
        course.run(*work)
        return True
    store = peers.store()
    key = hashlib.sha256("".join(map(course.name_of, course.needs)).encode()).hexdigest()
    if is_first := store.add(f"{key}/workers", 1) == 1:
        try:
            course.run(*work)
        finally:
            store.set(key, results.encode(course.found))
    deadline = time.monotonic() + _LONGEST_WAIT
    while not store.check([key]) and time.monotonic() < deadline:
        time.sleep(0.1)
    if store.check([key]):
        course.found = results.decode(store.get(key))
    return is_first


def before_loading(config: Any, layer: Any) -> None:
    if host.layers_in(config) != [layer] or not routing.runs_triton(config.device_config.device):
        return
    gpu = kernels.launch.gpu_of(config.device_config.device)
    if needs := _needs(facts.of_engine(config, [layer]), gpu):
        course = _course(config, [*needs])
        is_first = _run_once_for_all(course, config)
        _adopt(course, needs, logging.WARNING if is_first else logging.INFO)


def recall(engine: facts.Engine, gpu: Gpu | None) -> set[str]:
    """For `status MODEL`. Gives the features whose figures the next start will measure."""
    if not (gpu and (needs := _needs(engine, gpu))):
        return set()
    STATES.calibration = course = _course(engine.config, [*needs])
    if not STATES.has(CALIBRATION):
        return set()
    course.recall()
    todo = course.todo
    _adopt(course, {need: [] if need in todo else needs[need] for need in needs}, logging.WARNING)
    return {feature.name for need in todo for feature in needs[need]}


def until_calibrated(verdict: Verdict) -> Verdict:
    lacks_figures = verdict.why.startswith((NO_FIGURES, UNMEASURED))
    return Verdict("undecided", "the calibration decides") if lacks_figures else verdict


def allow_for_it(_: ModuleType) -> None:
    """vLLM waits only so long for an engine. A user's own limit stays."""
    usual = getattr(importlib.import_module("vllm.envs"), names.START_TIMEOUT, None)
    if usual and names.START_TIMEOUT not in os.environ:
        os.environ[names.START_TIMEOUT] = str(usual + _LONGEST_WAIT)
        if hasattr(client := sys.modules.get(_CLIENT), names.START_TIMEOUT):  # it has its own copy
            vars(client)[names.START_TIMEOUT] = usual + _LONGEST_WAIT


def decide(engine: facts.Engine, gpu: Gpu | None) -> Verdict | None:
    """None where there are figures for all that runs."""
    if not (course := STATES.calibration):
        return None
    how, todo = f"off: {settings.CALIBRATE}=0", course.todo
    if not course.found and not engine.is_running:
        return Verdict("on", f"runs at the next start, for at most {SECONDS} s", how)
    found = "; ".join(f"{need}: {in_words(course.result(need))}" for need in course.needs)
    return Verdict("on", f"{'goes on at the next start' if todo else 'done'}: {found}", how)
