"""Compares our experts with vLLM's, on made-up tokens and each layer's own weights."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import expert_layer
from ...features import EXPERTS
from ...hosts.vllm import names
from ...own_kernels import Ranges
from ..checks import comparison
from ..checks.comparison import Draw, Results
from ..patching import Function
from ..states import STATES
from . import host

_FEWEST_TOKENS = 8
_PARTS = ("the shared part", "the routed part")


class Call(NamedTuple):
    runner: Any
    x: Tensor
    logits: Tensor  # or x again, where the runner holds the router
    has_shared_input: bool


def compare(call: Call, stock: Function, ours: Function, wins: Ranges[bool]) -> None:
    """The first layer takes every size."""
    layer = expert_layer.read(call.runner, host.release(), is_compared=True)
    context = vars(host.module(names.MOE_RUNNER).get_forward_context())

    def run_once(tokens: int, draw: Draw, is_ours: bool) -> list[Tensor]:
        x = draw.rows(call.x, tokens)
        logits = x if call.logits is call.x else draw.rows(call.logits, tokens)
        context["is_padding"] = torch.zeros(tokens, dtype=torch.bool, device=x.device)
        if is_ours:
            found = ours(layer, x, logits, apart=True)
        else:
            found = stock(call.runner, x, logits, x if call.has_shared_input else None)
        return [part.clone() for part in (found if isinstance(found, tuple) else [found])]

    def run(tokens: int, draw: Draw, is_ours: bool) -> Results:
        found = [run_once(tokens, draw, is_ours) for _ in range(math.ceil(_FEWEST_TOKENS / tokens))]
        parts = [torch.cat(pieces) for pieces in zip(*found, strict=True)]
        return dict(zip(_PARTS[-len(parts) :], parts, strict=True))

    most = int(max(limit for limit, is_ours in wins if is_ours))
    sizes = [most] if EXPERTS.name in STATES.passed else filter(wins.at, range(1, most + 1))
    tolerance = comparison.tolerance_for(layer.site.shape.weights)
    mask = context.get("is_padding")
    try:  # rounding may break a tie between two experts either way, so the median token counts
        comparison.compare(run, sizes, call.x.device, tolerance=tolerance, quantile=0.5)
    finally:
        context["is_padding"] = mask
