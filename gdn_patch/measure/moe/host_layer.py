"""Builds vLLM's own expert layer outside an engine, so that vLLM picks its backend and layout."""

import copy
import functools
import importlib
import itertools
import json
import tempfile
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch

from ...hosts.vllm import names
from .layer import BLOCK, Layer

_names = (f"model.layers.{number}.mlp" for number in itertools.count())


def _from(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"vllm.{module}"), name)


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory()
    model = {"model_type": names.QWEN3_NEXT_TYPE, "architectures": [names.QWEN3_NEXT]}
    Path(folder.name, "config.json").write_text(json.dumps(model))
    return folder


@functools.cache
def _engine_config(dtype: torch.dtype) -> Any:
    """Also makes this process a worker without peers."""
    folder, name = _folder().name, str(dtype).removeprefix("torch.")
    arguments = _from("engine.arg_utils", "EngineArgs")(
        model=folder, dtype=name, skip_tokenizer_init=True, max_model_len=256
    )
    config = arguments.create_engine_config()
    with _from("config", "set_current_vllm_config")(config):
        join = _from("distributed", "init_distributed_environment")
        join(1, 0, f"file://{folder}/group", torch.cuda.current_device(), "gloo")
        _from("distributed", "ensure_model_parallel_initialized")(1, 1)
    if not _from("v1.worker.workspace", "is_workspace_manager_initialized")():
        _from("v1.worker.workspace", "init_workspace_manager")(torch.device("cuda"))
    return config


def config_for(layer: Layer) -> Any:
    config = copy.copy(_engine_config(layer.dtype))
    config.model_config = copy.deepcopy(config.model_config)
    config.kernel_config = copy.copy(config.kernel_config)
    config.kernel_config.moe_backend = layer.backend
    sizes = layer.E, layer.top, layer.C, layer.inner, layer.shared or layer.inner
    fields = zip(names.EXPERT_SIZES, sizes, strict=True)
    vars(config.model_config.hf_text_config).update(fields, model_type=layer.model_type)
    if layer.fp8:
        quantised = _from("model_executor.layers.quantization.fp8", "Fp8Config")
        config.quant_config = quantised(True, weight_block_size=[BLOCK, BLOCK])
    return config


def _draw(name: str, weight: torch.Tensor) -> None:
    if "scale" in name:
        weight.uniform_(0.01, 0.03)
    elif weight.itemsize > 1:
        weight.normal_(std=weight.shape[-1] ** -0.5)
    else:
        for part in weight.chunk(8):
            part.copy_(torch.randn_like(part, dtype=torch.bfloat16))


def build(config: Any, layer: Layer, sharing: Any) -> Any:
    """A runner with random weights. Its routed experts may be those of another."""
    block_type = _from("model_executor.models.qwen3_next", "Qwen3NextSparseMoeBlock")
    as_model = _from("utils.torch_utils", "set_default_torch_dtype")(config.model_config.dtype)
    with _from("config", "set_current_vllm_config")(config), as_model, config.device_config.device:
        block = block_type(config, prefix=(name := next(_names)))
        del config.compilation_config.static_forward_context[f"{name}.experts"]  # frees it later
        runner = block.experts
        if not layer.shared:
            runner._shared_experts = None
        if sharing:
            runner.routed_experts = None
        for name, weight in block.named_parameters():
            _draw(name, weight.data)
        for module in list(block.modules()):
            if hasattr(module, "quant_method"):
                module.quant_method.process_weights_after_loading(module)
    if sharing:
        runner.routed_experts = sharing.routed_experts
    return runner


def stepping(config: Any) -> AbstractContextManager[None]:
    return _from("forward_context", "set_forward_context")(None, config)


def autotuning(rival: str) -> AbstractContextManager[None]:
    """A server lets FlashInfer choose its kernels while it warms up."""
    return _from("utils.flashinfer", "autotune")() if "FLASHINFER" in rival else nullcontext()


def forward(runner: Any, x: torch.Tensor) -> None:
    with torch.no_grad():
        getattr(runner, names.MOE_FORWARD)(x, x, x if runner._shared_experts else None)
