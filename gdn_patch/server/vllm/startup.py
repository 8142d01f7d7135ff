"""The three moments of a worker's start at which several features act."""

import functools
import os
from types import ModuleType
from typing import Any

from ... import features, verdicts
from ...hosts.vllm import names
from .. import patching
from ..checks import CHECKS
from ..fallback import attempt
from ..patching import Function
from ..states import STATES
from . import deferring, host, report, workers
from .engine import graph_sizes
from .head import building


def _after_loading(
    stock: Function, vllm_config: Any, model: Any, encoder_cache: Any, device: Any
) -> Any:
    """The runner makes its model state once the weights are loaded, and before any cache."""
    wanted = map(STATES.has, (features.DEFERRED_WRITES, features.REPEATED_STEPS))
    if not (any(wanted) and host.layers_in(vllm_config)):
        return stock(vllm_config, model, encoder_cache, device)
    from . import model_state

    kind = host.module("model states").resolve_model_state_cls(vllm_config, model)
    obstacle = None if kind is model_state.Stock else f"the model has a {kind.__name__}"
    deferral = None
    if STATES.has(features.DEFERRED_WRITES):
        deferral = deferring.settle(vllm_config, model, device, obstacle)
    if obstacle or not host.is_served(vllm_config):
        return stock(vllm_config, model, encoder_cache, device)
    vars(model)["get_model_state_cls"] = lambda: model_state.GdnModelState
    try:
        state = stock(vllm_config, model, encoder_cache, device)
    finally:
        del vars(model)["get_model_state_cls"]
    state.start(deferral)
    return state


def _measure_memory(stock: Function, worker: Any, *arguments: Any, **named: Any) -> int:
    """Gives the bytes for the cache."""
    for_cache = graph_sizes.settle(worker, functools.partial(stock, worker, *arguments, **named))
    state: Any = getattr(worker.model_runner, "model_state", None)
    if taken := hasattr(state, "most_ring_bytes") and state.most_ring_bytes(for_cache):
        for_cache = workers.cache_without(worker.vllm_config, for_cache, taken)
    return building.settle(worker, for_cache)


def _warm_up(stock: Function, worker: Any, *arguments: Any, **named: Any) -> Any:
    STATES.warming_up = True
    try:
        result = stock(worker, *arguments, **named)
    finally:
        STATES.warming_up = STATES.gathering = False
        CHECKS.release_memory()
    if STATES.has(features.REPORT) and STATES.has_gdn_layers:
        attempt(features.REPORT, report.log_block, worker)
        verdicts.refuse_if_strict(os.environ, STATES.warnings)
    return result


def install_in_runner(runner: ModuleType) -> None:
    patching.replace(runner, "init_model_state", _after_loading)


def install_around_memory(worker: ModuleType) -> None:
    patching.replace(patching.class_with(worker, names.MEMORY), names.MEMORY, _measure_memory)


def install_in_worker(worker: ModuleType) -> None:
    patching.replace(patching.class_with(worker, names.WARM_UP), names.WARM_UP, _warm_up)
