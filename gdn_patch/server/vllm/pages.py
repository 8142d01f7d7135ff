"""What one slot of a layer's cache holds, once it has rings."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...hosts.vllm import names
from .. import patching
from ..patching import Function
from . import host
from .layer import rings_of


class Page(NamedTuple):
    """Of the conv's history, the state, the rings d, k and g, and whatever else vLLM keeps."""

    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[torch.dtype, ...]

    @property
    def size(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in zip(*self, strict=True))


def with_rings(layer: Any) -> Page:
    """As vLLM would lay it out under its flag."""
    cache = layer.cache_config
    was_on, cache.use_replayssm = cache.use_replayssm, True
    try:
        return Page(tuple(layer.get_state_shape()), tuple(layer.get_state_dtype()))
    finally:
        cache.use_replayssm = was_on


def _asking_layers(method: str) -> patching.Hook:
    def ask(stock: Function, model: type, vllm_config: Any) -> Any:
        ours = [layer for layer in host.layers_in(vllm_config) if rings_of(layer)]
        return getattr(ours[0], method)() if ours else stock(model, vllm_config)

    return ask


_OF_THE_MODEL = {name: _asking_layers(method) for name, method in names.PAGE_LAYOUT.items()}


def lay_out(model: Any, layers: Sequence[Any], page: Page) -> None:
    """vLLM asks the layers when it splits a page, and the model's class when it sizes one."""
    for layer in layers:
        patching.replace_on(layer, "get_state_shape", lambda _: page.shapes)
        patching.replace_on(layer, "get_state_dtype", lambda _: page.dtypes)
    for name, hook in _OF_THE_MODEL.items():
        owner = next(base for base in type(model).__mro__ if name in vars(base))
        patching.replace(owner, name, hook, lasting=True)
