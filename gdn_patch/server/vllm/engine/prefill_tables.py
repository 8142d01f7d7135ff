"""Late tables: the conv's and the chunks', which only vLLM's own prefill reads, wait until it runs.

The conv's loop over every request in Python, which takes up to 0.7 ms of a step.
"""

import functools
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from ....features import LATE_TABLES
from ....hosts.vllm import names
from ... import patching, plugins
from ...patching import Function, Hook
from ...states import STATES
from .. import host
from ..layer import view_of
from ..steps import Later

_postponing: ContextVar[bool] = ContextVar("postponing", default=False)


def _postponed(fields: tuple[str, ...]) -> Hook:
    def build(stock: Function, *arguments: Any, **named: Any) -> Any:
        if not _postponing.get():
            return stock(*arguments, **named)
        return Later(functools.partial(stock, *arguments, **named)), *[None] * (len(fields) - 1)

    return build


def _all_readers_fill_in(builder: Any) -> bool:
    """Our core does, before it hands rows back. A lean plan shows that it gets the steps."""
    layers = builder.vllm_config.compilation_config.static_forward_context
    own = [layers[name] for name in builder.layer_names]
    is_lean = all(hasattr(layer, names.DECODE) and view_of(layer).core.lean for layer in own)
    return is_lean and not plugins.changed(LATE_TABLES, plugins.methods(own[0], names.CORE))


def install(_: ModuleType) -> None:
    """Once the layer's module has imported the builder's."""
    builder_class = host.class_with("metadata", names.CHUNK_TABLES)

    def build(stock: Function, builder: Any, *arguments: Any, **named: Any) -> Any:
        is_ours = STATES.has(LATE_TABLES) and type(builder) is builder_class
        token = _postponing.set(is_ours and _all_readers_fill_in(builder))
        try:
            return stock(builder, *arguments, **named)
        finally:
            _postponing.reset(token)

    patching.replace(
        host.module("metadata"), names.CONV_TABLES, _postponed(names.CONV_TABLE_FIELDS)
    )
    patching.replace(builder_class, names.CHUNK_TABLES, _postponed(names.CHUNK_TABLE_FIELDS))
    patching.replace(builder_class, "build", build)
