"""Reads the core's facts from vLLM's config, and from a built layer where there is one."""

import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from ... import features, vllm_config
from ...hosts import vllm
from ...hosts.vllm import names
from ...own_kernels import Shape
from .. import patching, plugins
from ..core.views import EngineFacts, Flags, LayerFacts
from ..routing import runs_triton
from ..states import STATES
from . import host, qwen3_next, replay_flag, workers

FLAGS = Flags("--use-replayssm", "--no-use-replayssm", "--replayssm-buffer-len", "--max-num-seqs")


@dataclass(frozen=True, kw_only=True)
class Start:
    """What attention and the experts go by, which also serve models without GDN layers."""

    config: Any
    is_running: bool  # else this is `status MODEL`


@dataclass(frozen=True, kw_only=True)
class Engine(EngineFacts, Start):
    pass


def _prefill_backends(config: Any) -> dict[str, Any]:
    if config is None or not STATES.has(features.LEAN_STEP):
        return {}
    chosen, running = getattr(host.module("layer"), names.BACKEND_CHOICE)(config)
    return {"chosen_prefill": chosen, "prefill": running}


def of_layer(layer: Any, config: Any) -> LayerFacts:
    H, HV = layer.num_k_heads // layer.tp_size, layer.num_v_heads // layer.tp_size
    return LayerFacts(
        shape=Shape(H, HV, layer.head_k_dim, layer.head_v_dim, layer.get_state_dtype()[1]),
        hidden_size=layer.hidden_size,
        dtype=layer.model_config.dtype,
        activation=layer.activation,
        scales_beta=getattr(layer, "beta_scale", 1) != 1,
        decodes_packed=bool(layer.enable_packed_recurrent_decode),
        **_prefill_backends(config),
    )


def of_unbuilt_layer(config: Any) -> LayerFacts:
    text, home = config.model_config.hf_text_config, host.module("layer")
    ranks, dtype = config.parallel_config.tensor_parallel_size, config.model_config.dtype
    heads = text.linear_num_key_heads // ranks, text.linear_num_value_heads // ranks
    state_dtype = vllm_config.state_dtype(config)
    scales_beta = bool(getattr(text, "linear_allow_neg_eigval", False))
    return LayerFacts(
        shape=Shape(*heads, text.linear_key_head_dim, text.linear_value_head_dim, state_dtype),
        hidden_size=text.hidden_size,
        dtype=dtype,
        activation=text.hidden_act,
        scales_beta=scales_beta,
        decodes_packed=getattr(home.envs, vllm.PACKED_SWITCH) and not scales_beta,
        **_prefill_backends(config),
    )


def layers_refusal(config: Any, beta_scale: float) -> str | None:
    """Of the flag for rings, whatever the number of drafts."""
    parts = {name: getattr(config, name) for name in ("mamba_config", "cache_config")}
    refusal = patching.stock_of(host.layer_class(), names.REPLAY_REFUSAL)
    return refusal(SimpleNamespace(num_speculative_tokens=0, **parts), beta_scale)


def _refusal(config: Any, layer: LayerFacts) -> str | None:
    config = copy.copy(config)
    config.cache_config = copy.copy(config.cache_config)
    config.model_config = copy.copy(config.model_config)
    config.cache_config.use_replayssm, config.kv_transfer_config = True, None
    qwen3_next.admit(config.model_config)
    try:
        config.validate_mamba_cached_kernel()
    except ValueError as error:
        return str(error)
    why = layers_refusal(config, 2.0 if layer.scales_beta else 1.0)
    return why and f"{FLAGS.rings} {why}"


def lifted_refusal(config: Any) -> str | None:
    """In which way the flag for rings goes beyond what vLLM itself can run."""
    most = host.release().replayed_drafts
    if config.num_speculative_tokens > most:
        return f"with more than {most} drafts" if most else "with speculative decoding"
    return "for Qwen3-Next" if host.model_type(config) == names.QWEN3_NEXT_TYPE else None


def _unsafe_connector(config: Any) -> str | None:
    """vLLM's own offloading reads only states that prefix caching has kept, and a step later.

    With drafts, a state that it loads would come with another request's trackers.
    """
    if not (transfer := config.kv_transfer_config) or not transfer.is_kv_transfer_instance:
        return None
    is_own = transfer.kv_connector == names.OFFLOADING and not transfer.kv_connector_module_path
    if is_own and config.num_speculative_tokens:
        return f"with drafts, {names.OFFLOADING}"
    return None if is_own and host.caches_prefixes(config) else transfer.kv_connector


def _unknown_drafter(speculation: Any) -> str | None:
    if speculation.method not in names.CHAIN_METHODS:
        return f"the method {speculation.method}"
    is_a_model = speculation.method == "draft_model"
    return (
        "a hybrid draft model" if is_a_model and speculation.draft_model_config.is_hybrid else None
    )


def _verifier(config: Any, layer: LayerFacts) -> str:
    fits = layer.dtype == torch.bfloat16 and layer.shape.K == layer.shape.V == 128
    is_interleaved = host.model_type(config) == names.QWEN3_NEXT_TYPE
    chosen = os.environ.get(vllm.VERIFY_SWITCH, "cuda").strip().lower()
    return chosen if fits and not is_interleaved else "triton"


def _draft_facts(config: Any, layer: LayerFacts) -> dict[str, Any]:
    if not (drafts := config.num_speculative_tokens):
        return {}
    speculation = config.speculative_config
    skips = ("enable_adaptive_verification", "prefill_skip_draft_verification")
    return {
        "drafts": drafts,
        "unknown_drafter": _unknown_drafter(speculation),
        "verifies_all_drafts": not any(getattr(speculation, name, False) for name in skips),
        "verifier": _verifier(config, layer),
        "chooses_a_kernel": vllm.VERIFY_SWITCH in os.environ,
        "drafts_rival": None if lifted_refusal(config) else names.VERIFY_RIVAL,
    }


def _ring_facts(config: Any, layer: LayerFacts, built: Any) -> dict[str, Any]:
    """These rest on code that the version check covers only for deferred writes."""
    if not STATES.has(features.DEFERRED_WRITES):
        return {}
    readers = names.CORE, "forward_cuda", *names.PAGE_LAYOUT.values()
    return {
        "replaced_code": plugins.first_replaced(plugins.methods(built, *readers)),
        "wish": replay_flag.wish_in(config),
        "window": config.cache_config.replayssm_buffer_len,
        "connector": _unsafe_connector(config),
        "refusal": _refusal(config, layer),
        "lifted_refusal": lifted_refusal(config),
    }


def of_engine(config: Any, layers: Sequence[Any] = ()) -> Engine:
    """Without layers, for a server that is yet to start."""
    layer = of_layer(layers[0], config) if layers else of_unbuilt_layer(config)
    parallel, scheduler = config.parallel_config, config.scheduler_config
    kind = host.model_type(config)
    return Engine(
        config=config,
        is_running=bool(layers),
        layer=layer,
        flags=FLAGS,
        max_requests=scheduler.max_num_seqs,
        unknown_model=None if host.is_served(config) else kind,
        also_needs=(features.NEXT_REPLAY,) * (kind == names.QWEN3_NEXT_TYPE),
        generates=config.model_config.runner_type == "generate",
        runs_triton=runs_triton(config.device_config.device),
        has_stages=max(parallel.pipeline_parallel_size, parallel.prefill_context_parallel_size) > 1,
        splits_contexts=parallel.decode_context_parallel_size > 1,
        microbatches=parallel.use_ubatching,
        other_decode_library="AITER" if vllm.AITER.is_set(os.environ) else None,
        is_plainly_deployed=workers.are_all_ours(config) and not scheduler.scheduler_cls,
        **_draft_facts(config, layer),
        **_ring_facts(config, layer, layers[0] if layers else host.layer_class()),
    )
