"""Lifts vLLM's refusal of `--use-replayssm` with `--speculative-config`, where we can serve it.

No kernel of vLLM's could take over from ours, so a layer is tried when it is built, and refuses
as stock does if that fails. `unpatch` leaves built layers as they are.
"""

import dataclasses
import logging
from types import SimpleNamespace
from typing import Any

import torch

from ...hosts import vllm
from .. import plugins, rebind
from ..fallback import say_once
from ..rebind import Function
from ..routing import kernels
from ..seam import Loaded
from . import drafts, half_reads, trackers
from .layer import methods, replace_method, trial_arguments

_METHODS = ("mtp", "ngram")
_NEXT = "qwen3_next"
_MODELS = ("qwen3_5_text", "qwen3_5_moe_text", _NEXT)


def _why_not(layer: Any, loaded: Loaded) -> str | None:
    config = layer.vllm_config
    speculation, kind = config.speculative_config, config.model_config.hf_text_config.model_type
    if kind not in _MODELS or (kind == _NEXT and vllm.NEXT_SPECULATION.name not in loaded.accepted):
        return f"it does not cover the model type {kind}"
    if speculation.method not in _METHODS or speculation.enable_adaptive_verification:
        return f"it covers only the methods {' and '.join(_METHODS)}, without adaptive verification"
    if config.parallel_config.prefill_context_parallel_size > 1:
        return "it does not cover prefill context parallelism"
    if config.device_config.device.type != "cuda" and not kernels.launch.INTERPRETED:
        return "it needs a CUDA or ROCm GPU"
    readers = methods(layer, vllm.CORE, "forward_cuda", "get_state_shape", "get_state_dtype")
    if plugins.changed(vllm.VLLM, vllm.SPECULATION, readers):
        return "other code has changed the layer"
    return None


def _try_kernels(layer: Any, halved: bool) -> None:
    """On a padded row."""
    token, pools, out = trial_arguments(layer)
    one, starts = (out.new_zeros(length, dtype=torch.int32) for length in (1, 2))
    arguments: tuple = (*token, *pools, out, one, starts, one, one)
    kernels.verify_tokens(*arguments, window=layer.replayssm_buffer_len, half_reads=halved)
    slots = one.expand(2, 1)
    kernels.RingFolder([pools, pools]).fold(slots, slots, one, one, half_reads=halved)


def _take_over(layer: Any, loaded: Loaded) -> str | None:
    """Or give the reason for refusing."""
    if why := _why_not(layer, loaded):
        return why
    config, halved = layer.vllm_config, vllm.HALF_READS.name in loaded.accepted
    if halved and (why := half_reads.why_unfit(config)):
        halved = False
        say_once(vllm.VLLM, f"runs without half reads: {why}", logging.WARNING)
    try:
        trackers.install(
            loaded.row, qwen3_next=config.model_config.hf_text_config.model_type == _NEXT
        )
        _try_kernels(layer, halved)
    except Exception as error:
        return f"its kernels cannot run ({type(error).__name__}: {error})"
    # Both lead to vLLM's CUDA kernel. `A` is only asked for its dtype and address.
    layer.enable_fused_gdn_spec_decode, layer.gdn_decode_kernel = False, "triton"
    layer.use_replayssm_trackers, vars(layer)["A"] = True, layer.A_log
    vars(layer)[drafts.CORE] = core = drafts.Core(loaded, halved)
    rebind.on_instance(layer, vllm.CORE, lambda _: lambda *a, **named: core.run(*a, **named))
    say_once(vllm.VLLM, "verifies drafts on one checkpoint, with one slot a request")
    if halved:
        say_once(vllm.VLLM, "runs with half reads")
    return None


def layer_init(loaded: Loaded, stock: Function) -> Function:
    def init(layer: Any, *arguments: Any, **named: Any) -> None:
        refusal = getattr(layer, vllm.REPLAY_REFUSAL)

        def other_refusals(config: Any, beta_scale: float) -> Any:
            parts = {name: getattr(config, name) for name in ("mamba_config", "cache_config")}
            return refusal(SimpleNamespace(num_speculative_tokens=0, **parts), beta_scale)

        vars(layer)[vllm.REPLAY_REFUSAL] = other_refusals
        stock(layer, *arguments, **named)
        del vars(layer)[vllm.REPLAY_REFUSAL]
        config = layer.vllm_config
        wanted = layer.use_replayssm and config.num_speculative_tokens
        if wanted and (why := _take_over(layer, loaded)):
            raise ValueError(
                f"GDN ReplaySSM {refusal(config)}, and gdn-decode cannot stand in: {why}. "
                "Start the server without --use-replayssm."
            )

    return init


def attach(layer: Loaded) -> None:
    def wrap(stock: Function) -> Function:
        if vllm.HALF_READS.name in layer.accepted:  # a method has only one replacement
            stock = half_reads.layer_init(layer.namespace, layer.row, stock)
        return layer_init(layer, stock)

    replace_method(layer, "__init__", wrap)


def admit_qwen3_next(defaults: Loaded) -> None:
    """Past the config's check of the architecture. Its layers still decide."""

    def wrap(stock: Function) -> Function:
        def update(owner: type, config: Any) -> None:
            stock(owner, config)
            model = config.model_config
            wanted = config.cache_config.use_replayssm and config.num_speculative_tokens
            if wanted and model.architecture == vllm.QWEN3_NEXT:
                model._model_info = dataclasses.replace(model._model_info, supports_replayssm=True)

        return update

    owner = defaults.namespace[vllm.HYBRID_DEFAULTS]
    rebind.method(defaults.namespace, owner, "verify_and_update_config", wrap)
