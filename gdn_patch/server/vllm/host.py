"""Finds things in the installed vLLM."""

import functools
import importlib
from typing import TYPE_CHECKING, Any, cast

from ...hosts.vllm import names
from ...hosts.vllm.release import Release
from .. import patching
from ..states import STATES

if TYPE_CHECKING:
    from .releases.base import Binding


def release() -> Release:
    return cast(Release, STATES.row)


def module(role: str) -> Any:
    return importlib.import_module(STATES.row.modules[role].removesuffix(".__init__"))


def platform() -> Any:
    return importlib.import_module("vllm.platforms").current_platform


def caches_prefixes(config: Any) -> bool:
    return bool(config.cache_config.enable_prefix_caching)


def class_with(role: str, method: str) -> Any:
    return patching.class_with(module(role), method)


def layer_class() -> Any:
    return class_with("layer", names.DECODE)


@functools.cache
def _binding(name: str) -> "Binding":
    return importlib.import_module(f".releases.{name}", __package__).Binding()


def binding() -> "Binding":
    return _binding(release().binding)


def model_type(config: Any) -> str:
    return config.model_config.hf_text_config.model_type


def is_served(config: Any) -> bool:
    """Other models have the same layer, or the same fields, but no feature was checked on them."""
    return model_type(config) in names.SERVED_MODELS


def layers_in(config: Any) -> list[Any]:
    """This worker's GDN layers."""
    layers = config.compilation_config.static_forward_context.values()
    return [layer for layer in layers if hasattr(layer, names.DECODE)]
