"""A stack of layers to time: vLLM's own where it builds them, and ours on the same weights."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from gdn_decode import moe_decode

from ... import expert_layer
from ...hosts.vllm import names
from .. import host_engine
from ..peers import Stock
from ..timing import Arguments, Workload
from . import host_layer
from .layer import Inputs, Layer

# Each layer has its own router and shared expert. They take turns on a few sets of routed experts,
# of which they choose different ones.
_LAYERS, _MOST_SETS, _ROOMS = 16, 4, 9


class Stack:
    def __init__(self, layer: Layer, stock: Stock | None, room: int):
        self.layer, self.rival = layer, ""
        self.runners: list[Any] = []
        self.weights: list[Arguments] = []
        sets = min(max(_ROOMS * room // (layer.E * layer.expert_bytes), 1), _MOST_SETS)
        if stock and names.MOE_RUNNER in stock.modules:
            try:
                self._build_hosts(stock, sets)
                return
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # the other kernels' figures are still worth having
                log = logging.getLogger("gdn_decode")
                log.warning("%s is not timed beside %s: %s", layer, stock.name, error)
                self.runners.clear()
        inputs = Inputs(layer, "cuda")
        routed = [inputs.experts(layer.E, layer.inner, layer.gate_up) for _ in range(sets)]
        self.weights = [inputs.weights(routed[number % sets]) for number in range(_LAYERS)]

    def _build_hosts(self, stock: Stock, sets: int) -> None:
        self.config = host_layer.config_for(self.layer)
        for number in range(_LAYERS):
            sharing = self.runners[number % sets] if number >= sets else None
            self.runners.append(host_layer.build(self.config, self.layer, sharing))
        found = [expert_layer.read(runner, stock.row) for runner in self.runners]
        self.weights, self.rival = [each.weights for each in found], found[0].site.rival

    def workload(self, batch: int, correlation: float) -> Workload:
        """As in a model, another kernel comes before each layer and gives it its tokens."""
        inputs = Inputs(self.layer, "cuda")
        tokens = [inputs.tokens(batch, correlation) for _ in range(_LAYERS)]
        x = torch.empty_like(tokens[0]["x"])

        def through(layer: Callable[[int], object]) -> None:
            for number, given in enumerate(tokens):
                torch.neg(given["x"], out=x)
                layer(number)

        def ours(number: int) -> None:
            outputs = {name: tokens[number][name] for name in ("out", "shared_out")}
            moe_decode(x, **self.weights[number], **outputs)

        def stock() -> None:
            with host_engine.stepping(self.config):
                through(lambda number: host_layer.forward(self.runners[number], x))

        runs: dict[str, Callable[[], object]] = {"ours": partial(through, ours)}
        if self.runners:
            with host_layer.autotuning(self.rival):
                stock()
            runs["stock"] = stock
        return Workload(runs | {"overhead": partial(through, int)}, _LAYERS)


_latest: dict[tuple[Layer, Stock | None], Stack] = {}


def stack_of(layer: Layer, stock: Stock | None, room: int) -> Stack:
    """One is kept, as it takes gigabytes and seconds."""
    key = replace(layer, gate_up="") if stock else layer, stock  # the host has its own layout
    if key not in _latest:
        _latest.clear()
        _latest[key] = Stack(layer, stock, room)
    return _latest[key]
