"""Compares our decoder layer with vLLM's, on made-up tokens and each layer's own weights."""

import itertools
from typing import Any

from torch import Tensor

from ...features import PROJECTIONS
from ..checks import comparison
from ..checks.comparison import Draw, Results
from ..core.projections import Wins
from ..patching import Function
from ..states import STATES
from . import decoder_layer, host
from .decoder_layer import Overlay, Parts


class _OnlyLinears(Overlay):
    """A mixer with its own projections, and `mix` between them."""

    def forward_cuda(self, hidden_states: Any, qkvz_input: Any = None) -> Tensor:
        inward, small, outward = decoder_layer.linears_of(self)
        projected = inward(hidden_states if qkvz_input is None else qkvz_input)[0]
        return outward(self.mix(projected, small and small(hidden_states)[0]))[0]

    def __call__(self, hidden_states: Any, positions: Tensor) -> Tensor:
        return self.forward_cuda(hidden_states)


def rehearse(mix: Function, parts: Parts, like: Tensor, positions: Tensor) -> None:
    """As in a dummy run, so that no cache changes. It raises if the stand-ins do not suit."""
    context = vars(host.module("layer").get_forward_context())
    projected = like.new_zeros(1, len(parts.inward["weight"]))
    gates = None if parts.gates is None else like.new_zeros(1, len(parts.gates))
    metadata, context["attn_metadata"] = context["attn_metadata"], None
    try:
        work = parts.mixer, positions[..., :1], projected, gates
        mixed = mix(*work, attn=lambda q, *_: q.contiguous())
    finally:
        context["attn_metadata"] = metadata
    if (mixed.shape[1:], mixed.dtype) != (parts.outward["weight"].shape[1:], like.dtype):
        raise TypeError("the mixer gives its output projection something else")


def compare(
    stock: Function, layer: Any, parts: Parts, like: Tensor, positions: Tensor, wins: Wins
) -> None:
    """The first layer takes every size."""
    rehearse(decoder_layer.between_projections, parts, like, positions)
    alone = layer if parts.mlp else Overlay(layer, mlp=lambda x: x)

    def run(size: tuple[int, bool], draw: Draw, is_ours: bool) -> Results:
        (tokens, is_first), found = size, {}
        hidden, residual = draw.rows(like, tokens), None if is_first else draw.rows(like, tokens)
        core = draw.normal(like.dtype, tokens, parts.outward["weight"].shape[1])

        def mix(projected: Tensor, gates: Tensor | None) -> Tensor:
            found.update({"the input projection": projected})
            found.update({} if gates is None else {"the gates": gates})
            return core

        if is_ours:
            sized = parts._replace(is_batched=wins.batches(tokens))
            terms = decoder_layer.run(alone, sized, mix, hidden, residual)
        else:
            mixer = _OnlyLinears(parts.mixer, mix=mix)
            overlay = Overlay(alone, linear_attn=mixer, self_attn=mixer)
            terms = stock(overlay, hidden_states=hidden, residual=residual, positions=positions)
        return found | dict(zip(("the MLP", "the residual"), terms, strict=True))

    won = wins.sizes[:1] if PROJECTIONS.name in STATES.passed else wins.sizes
    sizes = itertools.product(won, (True, False))
    matrices = parts.inward, parts.outward, *parts.mlp
    tolerance = max(comparison.tolerance_for(matrix["weight"].dtype) for matrix in matrices)
    comparison.compare(run, sizes, like.device, tolerance=tolerance)
