"""Whether an engine defers its writes. It goes by the config, a layer's sizes and the GPU's name.

So `status MODEL` can ask too. switching.py adds what needs a running worker.
"""

import copy
import os
from types import SimpleNamespace
from typing import Any

from ... import settings
from ...board import BOARD, NO_FIGURES, UNDECIDED, UNMEASURED, Verdict, switched_off
from ...hosts import vllm
from .. import plugins
from ..routing import Gpu, kernels, ours_runs, wants_invariance
from ..seam import Loaded
from . import qwen3_next, wishes, workers
from .layer import methods, shape_of_layer

FLAG = "--use-replayssm"
TURN_ON, _TURN_OFF = f"on: {FLAG}", "off: --no-use-replayssm"
_METHODS = ("mtp", "ngram")
_MODELS = ("qwen3_5_text", "qwen3_5_moe_text", vllm.QWEN3_NEXT_TYPE)


def refusal_besides_speculation(layer: Any, config: Any, beta_scale: float) -> str | None:
    parts = {name: getattr(config, name) for name in ("mamba_config", "cache_config")}
    refusal = getattr(type(layer), vllm.REPLAY_REFUSAL)
    return refusal(SimpleNamespace(num_speculative_tokens=0, **parts), beta_scale)


def _why_vllm_refuses(layer: Any) -> str | None:
    config = copy.copy(layer.vllm_config)
    config.cache_config, config.model_config = map(
        copy.copy, (config.cache_config, config.model_config)
    )
    config.cache_config.use_replayssm = True
    qwen3_next.admit(config.model_config)
    try:
        config.validate_mamba_cached_kernel()
    except ValueError as error:
        return f"vLLM would refuse: {error}"
    why = refusal_besides_speculation(layer, config, layer.beta_scale)
    return why and f"vLLM would refuse: {FLAG} {why}"


def _why_unserved(layer: Any, loaded: Loaded) -> str | None:
    """By our cores, whoever asks."""
    config = layer.vllm_config
    parallel, speculation = config.parallel_config, config.speculative_config
    ours = vllm.SPECULATION if config.num_speculative_tokens else vllm.DEFERRED_WRITES
    if (kind := config.model_config.hf_text_config.model_type) not in _MODELS:
        return f"they do not cover the model type {kind}"
    for needed in (ours, *[vllm.NEXT_REPLAY] * qwen3_next.is_model_of(config)):
        if needed.name not in loaded.accepted:
            return BOARD.refused.get(needed.name, f"they need {needed.name}")
    if config.model_config.runner_type != "generate":
        return "they are for models that generate"
    if max(parallel.pipeline_parallel_size, parallel.prefill_context_parallel_size) > 1:
        return "they do not cover pipeline or prefill context parallelism"
    if config.device_config.device.type != "cuda" and not kernels.launch.INTERPRETED:
        return "they need a CUDA or ROCm GPU"
    if ours is vllm.SPECULATION:
        if speculation.method not in _METHODS or speculation.enable_adaptive_verification:
            return f"they cover only the methods {' and '.join(_METHODS)}, and no adaptive one"
    elif vllm.AITER.is_set(os.environ) or parallel.use_ubatching:
        return "they do not cover AITER or microbatching"
    elif layer.activation not in ("silu", "swish") or config.cache_config.replayssm_buffer_len < 2:
        return "they need a conv with SiLU, and a --replayssm-buffer-len of 2 or more"
    readers = methods(layer, vllm.CORE, "forward_cuda", "get_state_shape", "get_state_dtype")
    if plugins.changed(vllm.VLLM, ours, readers):
        return "other code has changed the layer"
    return None


def _why_not_unasked(layer: Any) -> str | None:
    """What would go against a setting of the user's, or might not start as stock does."""
    config = layer.vllm_config
    cache = config.cache_config
    if not workers.are_all_ours(config) or config.scheduler_config.scheduler_cls:
        return "by default they need one node, with vLLM's own workers and scheduler"
    counts_on_blocks = cache.num_gpu_blocks_override or cache.prefix_match_unit
    if counts_on_blocks or config.parallel_config.decode_context_parallel_size > 1:
        return "your flags count on the size of a cache block, which they change"
    if wants_invariance(vllm.VLLM):
        return "VLLM_BATCH_INVARIANT needs the same kernels in every batch"
    chose_a_kernel = config.num_speculative_tokens and "VLLM_GDN_DECODE_KERNEL" in os.environ
    if chose_a_kernel or not layer.enable_packed_recurrent_decode:
        return "your environment chooses one of vLLM's decode kernels"
    return None


def when_asked_in_vain(layer: Any, why: str) -> Verdict:
    """Raises ValueError where stock refuses the flag."""
    config = layer.vllm_config
    if config.num_speculative_tokens or qwen3_next.is_model_of(config):
        what = "with speculative decoding" if config.num_speculative_tokens else "for Qwen3-Next"
        raise ValueError(
            f"vLLM does not support {FLAG} {what}, and gdn-decode's deferred writes cannot stand "
            f"in: {why}. Start the server without {FLAG}."
        )
    said = f"vLLM's own replay runs instead, which can drop tokens: {why}"
    return Verdict("off", said, f"leave out {FLAG}", warns=True)


def by_config(layer: Any, loaded: Loaded) -> Verdict | None:
    """All workers find the same. None leaves it to each one's GPU."""
    wish, switch = wishes.of(layer.vllm_config), settings.DEFERRED_WRITES
    if wish == "yes":
        why = _why_unserved(layer, loaded)
        return when_asked_in_vain(layer, why) if why else Verdict("on", f"you passed {FLAG}")
    if wish == "no":
        return Verdict("off", "you passed --no-use-replayssm", "on: leave it out")
    if settings.is_off(os.environ, switch):
        return switched_off(switch)
    if vllm.BY_DEFAULT.name not in loaded.accepted:
        return Verdict("off", BOARD.refused[vllm.BY_DEFAULT.name])
    if why := _why_unserved(layer, loaded) or _why_vllm_refuses(layer):
        return Verdict("off", why)
    if wish == "unknown" and not settings.is_on(os.environ, switch):
        return Verdict("off", "a plugin cannot tell whether `LLM(...)` said no", f"on: {switch}=1")
    if why := _why_not_unasked(layer):
        return Verdict("off", why, TURN_ON)
    return None


def fewest_rows(layer: Any, gpu: Gpu) -> int | None:
    """From which on a step without speculation gains from deferring."""
    schedules, shape = kernels.deferred.schedules, shape_of_layer(layer)
    ranges = ours_runs(vllm.VLLM, schedules.FULL_READS, shape, gpu)
    return schedules.fewest_deferred_rows(ranges, shape.HV)


def by_gpu(layer: Any, gpu: Gpu | None) -> Verdict:
    config, switch = layer.vllm_config, settings.DEFERRED_WRITES
    if settings.is_on(os.environ, switch):
        return Verdict("on", f"{switch} is 1", _TURN_OFF)
    if gpu is None:
        return UNDECIDED
    operation = kernels.rings.verify if config.num_speculative_tokens else kernels.deferred
    if not operation.schedules.FULL_READS.was_timed(shape_of_layer(layer), gpu):
        return Verdict("off", NO_FIGURES, f"on: `tune`, or {switch}=1")
    if config.num_speculative_tokens:
        return Verdict("on", "drafts are verified on one state a request", _TURN_OFF)
    if not (rows := fewest_rows(layer, gpu)):
        return Verdict("off", UNMEASURED, TURN_ON)
    if rows > config.scheduler_config.max_num_seqs:
        return Verdict("off", f"they gain only from batch {rows}, above --max-num-seqs", TURN_ON)
    return Verdict("on", f"faster from batch {rows}; a state takes a tenth more memory", _TURN_OFF)


def verdict(layer: Any, loaded: Loaded, gpu: Gpu | None) -> Verdict:
    return by_config(layer, loaded) or by_gpu(layer, gpu)
