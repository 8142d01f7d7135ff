"""Lets vLLM's flag for rings pass for Qwen3-Next, whose layer is Qwen3.5's."""

import dataclasses
from types import ModuleType
from typing import Any

from ...features import NEXT_REPLAY
from ...hosts.vllm import names
from .. import patching
from ..patching import Function
from ..states import STATES


def admit(model_config: Any) -> None:
    """Past the config's check of the architecture. Its layers still decide."""
    if model_config.architecture == names.QWEN3_NEXT:
        facts = dataclasses.replace(model_config._model_info, supports_replayssm=True)
        model_config._model_info = facts


def _update_config(stock: Function, owner: type, config: Any) -> None:
    stock(owner, config)
    if config.cache_config.use_replayssm and STATES.has(NEXT_REPLAY):
        admit(config.model_config)


def install(defaults: ModuleType) -> None:
    owner = getattr(defaults, names.HYBRID_DEFAULTS)
    patching.replace(owner, "verify_and_update_config", _update_config)
