"""Where the rings lie: in the room that stock leaves in each slot's page, or beside the cache.

A larger page would make vLLM's blocks longer, and so its prefix hits coarser.
"""

import copy
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ...hosts.vllm import names
from .. import patching
from ..patching import Function
from . import host
from .layer import rings_of, view_of

_RINGS = slice(2, 5)
_SHORTEST_RING = 10  # entries: its folds add 4% to a step's bytes


class Page(NamedTuple):
    """Of the conv's history, the state, the rings d, k and g, and whatever else vLLM keeps."""

    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[torch.dtype, ...]

    @property
    def size(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in zip(*self, strict=True))

    def with_rings(self, shapes: Sequence[tuple[int, ...]]) -> "Page":
        return self._replace(shapes=(*self.shapes[:2], *shapes, *self.shapes[_RINGS.stop :]))

    @property
    def rings(self) -> "Page":
        return Page(self.shapes[_RINGS], self.dtypes[_RINGS])


class Layout(NamedTuple):
    whole: Page  # a slot with its rings
    page: Page | None  # what vLLM is told. None leaves stock's.

    @property
    def apart(self) -> Page | None:
        return None if self.page == self.whole else self.whole.rings


class Block(NamedTuple):
    tokens: int
    page_bytes: int


def _page_of(layer: Any, has_rings: bool) -> Page:
    cache = layer.cache_config
    was_on, cache.use_replayssm = cache.use_replayssm, has_rings
    try:
        return Page(tuple(layer.get_state_shape()), tuple(layer.get_state_dtype()))
    finally:
        cache.use_replayssm = was_on


def stocks_block(layer: Any, config: Any) -> Block:
    """vLLM works it out only later, so it does that once more, on a copy and in silence."""
    config, home = copy.copy(config), host.module("pages")
    config.cache_config = cache = copy.copy(config.cache_config)
    log = logging.getLogger(home.__name__)
    was_silent, log.disabled = log.disabled, True
    try:
        host.platform().update_block_size_for_backend(config)
    finally:
        log.disabled = was_silent
    return Block(cache.block_size, cache.mamba_page_size_padded or _page_of(layer, False).size)


def _layouts(whole: Page, config: Any) -> Iterator[Layout]:
    """The cheapest first."""
    yield Layout(whole, whole)
    cache, (_, length, *_) = config.cache_config, whole.rings.shapes[0]
    if config.num_speculative_tokens:  # vLLM's trackers read the length from the page
        yield Layout(whole, whole.with_rings([(1, length, 4), (1, length, 4), (2, length)]))
        return
    is_default = length == type(cache).replayssm_buffer_len
    for shorter in range(length - 1, _SHORTEST_RING - 1, -1) if is_default else ():
        page = whole.with_rings([(n, shorter, *rest) for n, _, *rest in whole.rings.shapes])
        yield Layout(page, page)
    yield Layout(whole, None)


def choose(layer: Any, config: Any, block: Block | None) -> Layout | None:
    """Without a `block`, the page may grow: the user's flag has asked for that."""
    layouts = _layouts(host.binding().page(_page_of(layer, True), config), config)
    fitting = (x for x in layouts if not (block and x.page) or x.page.size <= block.page_bytes)
    return next(fitting, None)


def most_bytes_apart(layout: Layout, layers: int, max_requests: int, for_cache: float) -> int:
    """A running request holds a page in each layer."""
    if not layout.apart:
        return 0
    pages = for_cache / (layout.whole.size - layout.apart.size)
    return int(min(layers * max_requests, pages) * layout.apart.size)


def allocate_apart(layers: Sequence[Any], rings: Page, count: int, device: torch.device) -> None:
    views = [view_of(layer) for layer in layers]
    for view in views:
        view.rings_apart = ()  # those of a profiling run
    pools = [
        torch.zeros(len(views), count, *shape, dtype=dtype, device=device)
        for shape, dtype in zip(*rings, strict=True)
    ]
    for view, *own in zip(views, *pools, strict=True):
        view.rings_apart = own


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
