"""Gives Qwen3-Next the rings that vLLM gives Qwen3.5, whose layer it shares."""

import dataclasses
import importlib
from typing import Any

from ...hosts import vllm
from ...hosts.table import Row
from .. import rebind
from ..rebind import Function
from ..seam import Loaded
from .layer import layers_in


def is_model_of(config: Any) -> bool:
    return config.model_config.hf_text_config.model_type == vllm.QWEN3_NEXT_TYPE


def admit(model_config: Any) -> None:
    """Past the config's check of the architecture. Its layers still decide."""
    if model_config.architecture == vllm.QWEN3_NEXT:
        facts = dataclasses.replace(model_config._model_info, supports_replayssm=True)
        model_config._model_info = facts


def attach(defaults: Loaded) -> None:
    def wrap(stock: Function) -> Function:
        def update(owner: type, config: Any) -> None:
            stock(owner, config)
            if config.cache_config.use_replayssm:
                admit(config.model_config)

        return update

    owner = defaults.namespace[vllm.HYBRID_DEFAULTS]
    rebind.method(defaults.namespace, owner, "verify_and_update_config", wrap)


def _from_layers(method: str, stock: Function) -> Function:
    def ask(model: type, vllm_config: Any) -> Any:
        layers = vllm_config.cache_config.use_replayssm and layers_in(vllm_config)
        return getattr(layers[0], method)() if layers else stock(model, vllm_config)

    return ask


def _shapes(stock: Function) -> Function:
    return _from_layers("get_state_shape", stock)


def _dtypes(stock: Function) -> Function:
    return _from_layers("get_state_dtype", stock)


def count_rings_in_pages(row: Row) -> None:
    model = getattr(importlib.import_module(row.modules["next model"]), vllm.QWEN3_NEXT)
    rebind.for_good(model, "get_mamba_state_shape_from_config", _shapes)
    rebind.for_good(model, "get_mamba_state_dtype_from_config", _dtypes)
