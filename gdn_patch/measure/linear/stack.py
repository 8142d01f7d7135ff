"""A stack of layers to time: vLLM's own modules where it has them, and ours on the same weights.

A plain kernel stands for each layer's core. It overlaps with nothing, which ours would. The small
projection is left out of vLLM's side, which hides it on a second stream.
"""

import importlib
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gdn_decode import fused_linear
from gdn_decode.linear.call import MOST_TOKENS

from ... import linear_layer
from ...hosts.vllm import names
from .. import host_engine
from ..peers import Stock
from ..timing import Arguments, Workload, layer_count
from .layer import Inputs, Layer

_MOST_LAYERS = 12


def _build(model: Any, config: Any, layer: Layer) -> Any:
    built = torch.nn.Module()
    linear = partial(host_engine.from_vllm, "model_executor.layers.linear")
    plain = {"bias": False, "quant_config": config.quant_config}
    with host_engine.building(config):
        built.norms = torch.nn.ModuleList(getattr(model, names.RMS_NORM)(layer.C) for _ in range(2))
        built.inward = linear("MergedColumnParallelLinear")(layer.C, [layer.wide], **plain)
        built.outward = linear("RowParallelLinear")(layer.core, layer.C, **plain)
        if layer.inner:
            built.mlp = model.Qwen3NextMLP(layer.C, layer.inner, "silu", config.quant_config)
        host_engine.load_random_weights(built)
    return built


class Stack:
    def __init__(self, layer: Layer, stock: Stock | None, room: int):
        self.layer, self.rival = layer, ""
        self.built: list[Any] = []
        self.matrices: list[list[Arguments]] = []
        count = min(layer_count(layer.bytes, 2 * room), _MOST_LAYERS)
        if stock and names.MODEL in stock.modules:
            try:
                self._build_hosts(stock, count)
                return
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # the other kernels' figures are still worth having
                log = logging.getLogger("gdn_decode")
                log.warning("%s is not timed beside %s: %s", layer, stock.name, error)
                self.built.clear()
        inputs = Inputs(layer, "cuda")
        self.matrices = [[inputs.matrix(*sides) for sides in layer.matrices] for _ in range(count)]

    def _build_hosts(self, stock: Stock, count: int) -> None:
        self.config = host_engine.new_config(self.layer.dtype, self.layer.fp8)
        self.config.compilation_config.custom_ops = ["all"]  # as in a model that is not compiled
        model = importlib.import_module(stock.modules[names.MODEL])
        self.built = [_build(model, self.config, self.layer) for _ in range(count)]
        for built in self.built:
            mlp = (built.mlp.gate_up_proj, built.mlp.down_proj) if self.layer.inner else ()
            linears = built.inward, built.outward, *mlp
            self.matrices.append([linear_layer.read(x, stock.row.fp8_linears) for x in linears])
        self.rival = linear_layer.rival_of(self.built[0].inward)

    def workload(self, batch: int, is_batched: bool) -> Workload:
        layer, inputs = self.layer, Inputs(self.layer, "cuda")
        calls = [inputs.beside_the_weights(number, batch) for number in range(len(layer.matrices))]
        hidden, residual, core = (inputs.normal(batch, n) for n in (layer.C, layer.C, layer.core))

        def mix(projected: Tensor) -> Tensor:
            return torch.neg(projected[:, : layer.core], out=core)

        def ours(batched: bool) -> None:
            for place, matrices in enumerate(self.matrices):
                x = hidden
                for number, (call, matrix) in enumerate(zip(calls, matrices, strict=True)):
                    if self.built and layer.ranks > 1 and number in (0, 2):
                        x, _ = self.built[place].norms[number // 2](x, residual)
                    given: Arguments = {**call, **matrix, "x": x, "batched": batched}
                    x = fused_linear(**given)
                    x = x if number else mix(x)

        def stock() -> None:
            with host_engine.stepping(self.config), torch.no_grad():
                for built in self.built:
                    x = built.outward(mix(built.inward(_normed(built, 0, hidden, residual))[0]))[0]
                    if layer.inner:
                        built.mlp(_normed(built, 1, x, residual))

        runs: dict[str, Callable[[], object]] = {"ours": partial(ours, is_batched)}
        if is_batched and batch <= MOST_TOKENS:
            runs["unbatched"] = partial(ours, False)
        return Workload(runs | ({"stock": stock} if self.built else {}), len(self.matrices))


def _normed(built: Any, half: int, x: Tensor, residual: Tensor) -> Any:
    reader = built.mlp.gate_up_proj if half else built.inward
    quantised, plain, _ = built.norms[half].forward_fused(x, residual, reader)
    return plain if quantised is None else quantised


_latest: dict[tuple[Layer, Stock | None], Stack] = {}


def stack_of(layer: Layer, stock: Stock | None, room: int) -> Stack:
    """One is kept, as it takes a gigabyte."""
    if (key := (layer, stock)) not in _latest:
        _latest.clear()
        _latest[key] = Stack(layer, stock, room)
    return _latest[key]
