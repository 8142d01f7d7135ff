"""Turns deferred writes on in a worker: after the weights are loaded, before the cache is laid out.

Only workers read vLLM's flag; the other processes go by the cache that the workers describe. So a
worker can try our kernels and count its memory first, and a no leaves the start as it would be.
"""

import importlib
import logging
from collections.abc import Sequence
from typing import Any

import torch

from ...hosts import vllm
from .. import rebind
from ..fallback import say_once, withdraw
from ..rebind import Function
from ..routing import kernels
from ..seam import Loaded
from . import choice, deferred, half_reads, qwen3_next, speculation, wishes, workers
from .layer import layers_in
from .ledger import Ledger

_LOADED = "_gdn_decode_loaded"  # on a layer that was built while we were in


def _try_kernels(layer: Any, loaded: Loaded, halved: bool) -> None:
    if qwen3_next.is_model_of(layer.vllm_config):
        qwen3_next.count_rings_in_pages(loaded.row)
    core = speculation if layer.vllm_config.num_speculative_tokens else deferred
    core.try_kernels(layer, loaded, halved)


def _cannot_run(error: Exception) -> str:
    return f"their kernels cannot run ({type(error).__name__}: {error})"


def _lacks_memory(layer: Any, model: torch.nn.Module, device: torch.device) -> str | None:
    expected = workers.expected_cache_bytes(layer.vllm_config, model, device)
    if expected < workers.least_cache_bytes(layer):
        return (
            "with larger states, the cache might not hold --max-model-len or --max-num-seqs. "
            f"Lower those, or pass {choice.FLAG}"
        )
    return None


def _turns_on(layer: Any, loaded: Loaded, model: torch.nn.Module, device: torch.device) -> bool:
    """Unasked. Whatever happens, this worker votes."""
    config, wanted, why, level = layer.vllm_config, False, None, logging.INFO
    try:
        if wanted := choice.by_gpu(layer, kernels.launch.gpu_of(device)).is_on:
            config.cache_config.use_replayssm = True  # from which the layer takes its shapes
            _try_kernels(layer, loaded, half_reads.run_if_deferring(layer, loaded))
            why = _lacks_memory(layer, model, device)
    except Exception as error:
        why, level = _cannot_run(error), logging.WARNING
    config.cache_config.use_replayssm = agreed = workers.all_agree(wanted and not why, "tp")
    if agreed:
        qwen3_next.admit(config.model_config)  # for vLLM's later copies of the config
    elif wanted or why:
        withdraw(vllm.VLLM, vllm.DEFERRED_WRITES, why or "another worker cannot run them", level)
    return agreed


def _serve_request(layer: Any, loaded: Loaded) -> None:
    """While the layer is built, so that a refusal comes before the weights are loaded."""
    verdict = choice.verdict(layer, loaded, None)
    if not verdict.is_on:
        return withdraw(vllm.VLLM, vllm.DEFERRED_WRITES, verdict.why, logging.WARNING)
    try:
        _try_kernels(layer, loaded, halved := half_reads.run_if_deferring(layer, loaded))
    except Exception as error:
        why = choice.when_asked_in_vain(layer, _cannot_run(error)).why
        return withdraw(vllm.VLLM, vllm.DEFERRED_WRITES, why, logging.WARNING)
    if layer.vllm_config.num_speculative_tokens:
        return speculation.take_over(layer, loaded, halved)
    vars(layer)[_LOADED] = loaded
    return None


def _settle(layers: Sequence[Any], model: torch.nn.Module, device: torch.device) -> Any:
    """The layers' new core, if it needs a ledger."""
    layer, config = layers[0], layers[0].vllm_config
    loaded = vars(layer)[_LOADED]
    if wishes.of(config) != "yes" and (
        choice.by_config(layer, loaded) or not _turns_on(layer, loaded, model, device)
    ):
        return None
    halved = half_reads.run_if_deferring(layer, loaded)
    say_once(vllm.VLLM, f"defers writes{', with half reads' * halved}")
    if config.num_speculative_tokens:
        for layer in layers:
            speculation.take_over(layer, loaded, halved)
        return None
    rows = choice.fewest_rows(layer, kernels.launch.gpu_of(device)) or 1
    deferred.take_over(layers, core := deferred.Core(loaded, rows, halved))
    return core


def _settling(stock: Function) -> Function:
    def init(state: Any, vllm_config: Any, model: Any, encoder_cache: Any, device: Any) -> None:
        layers = layers_in(vllm_config)
        all_ours = layers and all(_LOADED in vars(layer) for layer in layers)
        core = all_ours and _settle(layers, model, device)
        stock(state, vllm_config, model, encoder_cache, device)
        if core:
            Ledger(state, layers, core).watch(state)

    return init


def layer_init(loaded: Loaded, stock: Function) -> Function:
    def init(layer: Any, *arguments: Any, **named: Any) -> None:
        # Its refusal of speculation is lifted here, and choice.py brings it back where it holds.
        vars(layer)[vllm.REPLAY_REFUSAL] = lambda *x: choice.refusal_besides_speculation(layer, *x)
        stock(layer, *arguments, **named)
        del vars(layer)[vllm.REPLAY_REFUSAL]
        state = importlib.import_module(loaded.row.modules["model state"]).MambaHybridModelState
        rebind.for_good(state, "__init__", _settling)
        if wishes.of(layer.vllm_config) == "yes":
            _serve_request(layer, loaded)
        else:
            vars(layer)[_LOADED] = loaded

    return init
