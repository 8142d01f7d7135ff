"""The projections in Qwen3-Next, which vLLM runs through torch.compile.

A compiled model has one program for all sizes. So a step that is ours runs its plain Python
instead, with Qwen3.5's kernels where the compiler would have fused. We take all layers or none.
"""

import functools
import sys
import weakref
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...features import PROJECTIONS
from ...hosts.vllm import names
from ...linear_layer import UnreadableError
from .. import checks, patching
from ..core.projections import TOKENS
from ..fallback import attempt
from ..graphs import in_capture
from ..patching import Function
from . import decoder_layer, host, projections, projections_check
from .decoder_layer import Overlay, Parts
from .projections import SITES

# By GDN mixer: the columns of its two projections, in Qwen3.5's order
_ORDERS: "weakref.WeakKeyDictionary[Any, tuple[Tensor, Tensor]]" = weakref.WeakKeyDictionary()
_LAYERS: "weakref.WeakKeyDictionary[Any, list[Any]]" = weakref.WeakKeyDictionary()  # by model


def _orders(parts: Parts, gates: Tensor) -> tuple[Tensor, Tensor]:
    """Qwen3-Next interleaves q, k, v and z by head, and b and a too."""
    columns = [torch.arange(len(x), dtype=torch.int32) for x in (parts.inward["weight"], gates)]
    split = parts.mixer.fix_query_key_value_ordering(*(x[None] for x in columns))
    pieces = [x.flatten() for x in split]
    return torch.cat(pieces[:4]).to(gates.device), torch.cat(pieces[4:]).to(gates.device)


def _mix(
    mixer: Any, positions: Tensor, projected: Tensor, gates: Tensor | None, **replaced: Any
) -> Tensor:
    if gates is None:
        replaced["use_fused_output_gate"] = True
    else:
        wide, small = _ORDERS[mixer]
        projected, gates = projected.index_select(1, wide), gates.index_select(1, small)
        replaced["gqa_interleaved_layout"] = False
        replaced["_fused_gdn_gated_rms_norm"] = getattr(host.module("model"), names.NORM_AND_QUANT)
    return decoder_layer.between_projections(mixer, positions, projected, gates, **replaced)


class _Plain(Overlay):
    """A module that runs its own `forward`, uncompiled."""

    def __call__(self, *given: Any, **named: Any) -> Any:
        return type(self._beneath).forward(self, *given, **named)


class _Layer(Overlay):
    def __call__(self, *, positions: Tensor, hidden_states: Tensor, residual: Tensor | None) -> Any:
        mix = functools.partial(_mix, self.parts.mixer, positions)
        return decoder_layer.run(self, self.parts, mix, hidden_states, residual)


def _quick(norm: Any) -> Function:
    """Uncompiled, Qwen3-Next's own norm would take many launches."""
    decoder_layer.require_untouched(norm, "forward_native")
    forward = getattr(host.module("model"), names.RMS_NORM).forward
    return functools.partial(forward, Overlay(norm, use_flashinfer=False))


def _plain(module: Any, parts: Mapping[Any, Parts | None]) -> Any:
    """The same module, with our layers in it."""
    if type(module).__name__ == names.NEXT_NORM:
        return _quick(module)
    if isinstance(module, torch.nn.ModuleList):
        return [_plain(each, parts) for each in module]
    if module in parts:
        decoder_layer.require_untouched(module)
        norm = _quick(module.post_attention_layernorm)
        return _Layer(module, parts=parts[module], post_attention_layernorm=norm)
    if hasattr(module, "do_not_compile"):
        decoder_layer.require_untouched(module)
        return _Plain(module, **{name: _plain(x, parts) for name, x in module.named_children()})
    return module


def _rehearse(layer: Any, like: Tensor, positions: Tensor) -> None:
    """So that a failure comes before a step, while stock can still take it."""
    parts = projections.read(layer)
    if parts.gates is not None:
        _ORDERS[parts.mixer] = _orders(parts, parts.gates)
    elif not parts.mixer.supports_fused_qk_norm_rope_gate:
        raise UnreadableError("only the compiler fuses this model's RoPE")
    projections_check.rehearse(_mix, parts, like, positions)
    for residual in (None, torch.zeros_like(like[:1])):
        _quick(layer.post_attention_layernorm)(torch.zeros_like(like[:1]), residual)


def _plain_if_ours(model: Any, positions: Tensor) -> Function | None:
    is_captured, tokens = in_capture(positions), positions.shape[-1]
    # Outside a full graph, vLLM replays the compiled pieces or warms them up.
    may_take = (is_captured or model.do_not_compile) and tokens <= TOKENS[-1]
    is_new = model not in _LAYERS
    if (is_new and is_captured) or not (is_new or may_take):
        return None
    if is_new:
        _LAYERS[model] = [layer for layer in model.modules() if layer in SITES]
    layers, config = _LAYERS[model], model.vllm_config.model_config
    like = positions.new_empty(1, config.get_hidden_size(), dtype=config.dtype).expand(tokens, -1)
    try:
        parts = {x: projections.parts_if_ours(type(x).forward, x, like, positions) for x in layers}
        for layer in layers:
            if not (site := SITES[layer]).rival:
                raise UnreadableError(site.why_not)
            if is_new and site.wins.sizes:
                _rehearse(layer, like, positions)
        plain = _plain(model, parts)
    except (UnreadableError, ValueError) as why:
        for layer in layers:
            SITES[layer].leave(why)
        return None
    return plain if may_take and all(parts.values()) else None


def _call(stock: Function, model: Any, *given: Any, **named: Any) -> Any:
    if not torch.compiler.is_compiling() and type(model).__name__ in names.NEXT_MODELS.values():
        positions = given[1] if len(given) > 1 else named["positions"]
        if plain := attempt(PROJECTIONS, _plain_if_ours, model, positions):
            return plain(*given, **named)
    return stock(model, *given, **named)


def _construct(stock: Function, layer: Any, *arguments: Any, **named: Any) -> None:
    projections.construct(stock, layer, *arguments, **named)
    for role, name in names.NEXT_MODELS.items():
        if home := sys.modules.get(host.release().modules[role]):
            patching.replace(getattr(home, name), "__call__", _call)


def install(home: ModuleType) -> None:
    if not checks.is_needed(PROJECTIONS):
        patching.replace(getattr(home, names.NEXT_LAYER), "__init__", _construct)
