"""The conv's and the chunks' tables, which only vLLM's own prefill reads, are built when it runs.

The conv's loop over every request in Python, which takes up to 0.7 ms of a step.
"""

import functools
import importlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from ...hosts import vllm
from .. import plugins, rebind
from ..rebind import Function
from ..seam import Loaded
from .layer import methods

_FILLS_IN = "_gdn_decode_fills_in"  # on a layer

_postponing: ContextVar[bool] = ContextVar("postponing", default=False)


class _Later:
    """Lies in the first of the fields that `build` fills, in each cache group's metadata."""

    def __init__(self, build: Callable[[], tuple[Any, ...]]):
        self.build = functools.cache(build)


def not_needed_by(layer: Any) -> None:
    """Its core calls `fill_in` before it leaves a step to vLLM."""
    vars(layer)[_FILLS_IN] = True


def fill_in(metadata: Any) -> None:
    for fields in (vllm.CONV_TABLE_FIELDS, vllm.CHUNK_TABLE_FIELDS):
        if isinstance(later := getattr(metadata, fields[0], None), _Later):
            vars(metadata).update(zip(fields, later.build(), strict=True))


def _postponed(fields: tuple[str, ...], stock: Function) -> Function:
    def build(*arguments: Any, **named: Any) -> Any:
        if not _postponing.get():
            return stock(*arguments, **named)
        return _Later(functools.partial(stock, *arguments, **named)), *[None] * (len(fields) - 1)

    return build


def _all_readers_fill_in(builder: Any) -> bool:
    layers = builder.vllm_config.compilation_config.static_forward_context
    own = [layers[name] for name in builder.layer_names]
    return all(_FILLS_IN in vars(layer) for layer in own) and not plugins.changed(
        vllm.VLLM, vllm.LATE_TABLES, methods(own[0], vllm.CORE)
    )


def attach(layer: Loaded) -> None:
    namespace = vars(importlib.import_module(layer.row.modules["metadata"]))
    builder_class = rebind.class_with(namespace, vllm.CHUNK_TABLES)

    def wrap_build(stock: Function) -> Function:
        def build(builder: Any, *arguments: Any, **named: Any) -> Any:
            token = _postponing.set(
                type(builder) is builder_class and _all_readers_fill_in(builder)
            )
            try:
                return stock(builder, *arguments, **named)
            finally:
                _postponing.reset(token)

        return build

    rebind.here(namespace, vllm.CONV_TABLES, functools.partial(_postponed, vllm.CONV_TABLE_FIELDS))
    chunks = functools.partial(_postponed, vllm.CHUNK_TABLE_FIELDS)
    rebind.method(namespace, builder_class, vllm.CHUNK_TABLES, chunks)
    rebind.method(namespace, builder_class, "build", wrap_build)
