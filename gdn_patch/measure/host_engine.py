"""As much of a vLLM engine as it takes to build its layers, so that vLLM picks their kernels."""

import contextlib
import copy
import functools
import importlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..hosts.vllm import names

_FP8_BLOCK = 128


def from_vllm(module: str, name: str) -> Any:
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
    # Left to itself, vLLM would inspect this class in a new process, which imports all again.
    model = from_vllm("model_executor.models.qwen3_next", names.QWEN3_NEXT)
    from_vllm("model_executor.models", "ModelRegistry").register_model(names.QWEN3_NEXT, model)
    arguments = from_vllm("engine.arg_utils", "EngineArgs")(
        model=folder, dtype=name, skip_tokenizer_init=True, max_model_len=256
    )
    config = arguments.create_engine_config()
    with from_vllm("config", "set_current_vllm_config")(config):
        join = from_vllm("distributed", "init_distributed_environment")
        join(1, 0, f"file://{folder}/group", torch.cuda.current_device(), "gloo")
        from_vllm("distributed", "ensure_model_parallel_initialized")(1, 1)
    if not from_vllm("v1.worker.workspace", "is_workspace_manager_initialized")():
        from_vllm("v1.worker.workspace", "init_workspace_manager")(torch.device("cuda"))
    return config


def new_config(dtype: torch.dtype, fp8: bool) -> Any:
    """Its model's, kernels' and compilation settings are the caller's to change."""
    config = copy.copy(_engine_config(dtype))
    config.model_config = copy.deepcopy(config.model_config)
    config.kernel_config = copy.copy(config.kernel_config)
    config.compilation_config = copy.copy(config.compilation_config)
    if fp8:
        quantised = from_vllm("model_executor.layers.quantization.fp8", "Fp8Config")
        config.quant_config = quantised(True, weight_block_size=[_FP8_BLOCK] * 2)
    return config


@contextlib.contextmanager
def building(config: Any) -> Iterator[None]:
    as_model = from_vllm("utils.torch_utils", "set_default_torch_dtype")(config.model_config.dtype)
    current = from_vllm("config", "set_current_vllm_config")(config)
    with current, as_model, config.device_config.device:
        yield


def _draw(name: str, weight: torch.Tensor) -> None:
    if "scale" in name:
        weight.uniform_(0.01, 0.03)
    elif weight.itemsize > 1:
        weight.normal_(std=weight.shape[-1] ** -0.5)
    else:
        for part in weight.chunk(8):
            part.copy_(torch.randn_like(part, dtype=torch.bfloat16))


def load_random_weights(built: torch.nn.Module) -> None:
    """While `building`."""
    for name, weight in built.named_parameters():
        _draw(name, weight.data)
    modules: list[Any] = list(built.modules())
    for module in modules:
        if hasattr(module, "quant_method"):
            module.quant_method.process_weights_after_loading(module)


def stepping(config: Any) -> contextlib.AbstractContextManager[None]:
    return from_vllm("forward_context", "set_forward_context")(None, config)
