"""Builds vLLM's own expert layer outside an engine, so that vLLM picks its backend and layout."""

import itertools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ...hosts.vllm import names
from .. import host_engine
from ..host_engine import from_vllm
from .layer import Layer

_names = (f"model.layers.{number}.mlp" for number in itertools.count())


def config_for(layer: Layer) -> Any:
    config = host_engine.new_config(layer.dtype, layer.fp8)
    config.kernel_config.moe_backend = layer.backend
    sizes = layer.E, layer.top, layer.C, layer.inner, layer.shared or layer.inner
    fields = zip(names.EXPERT_SIZES, sizes, strict=True)
    vars(config.model_config.hf_text_config).update(fields, model_type=layer.model_type)
    return config


def build(config: Any, layer: Layer, sharing: Any) -> Any:
    """A runner with random weights. Its routed experts may be those of another."""
    block_type = from_vllm("model_executor.models.qwen3_next", "Qwen3NextSparseMoeBlock")
    with host_engine.building(config):
        block = block_type(config, prefix=(name := next(_names)))
        del config.compilation_config.static_forward_context[f"{name}.experts"]  # frees it later
        runner = block.experts
        if not layer.shared:
            runner._shared_experts = None
        if sharing:
            runner.routed_experts = None
        host_engine.load_random_weights(block)
    if sharing:
        runner.routed_experts = sharing.routed_experts
    return runner


def autotuning(rival: str) -> AbstractContextManager[None]:
    """A server lets FlashInfer choose its kernels while it warms up."""
    tuned = "FLASHINFER" in rival
    return from_vllm("utils.flashinfer", "autotune")() if tuned else nullcontext()


def forward(runner: Any, x: torch.Tensor) -> None:
    with torch.no_grad():
        getattr(runner, names.MOE_FORWARD)(x, x, x if runner._shared_experts else None)
