"""One rank's share of a GDN layer's projections, and seeded calls of them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gdn_decode.linear.call import BLOCK, FP8
from gdn_decode.linear.schedules import Shape

from ... import linear_layer
from ..model import Choice, short_name
from ..timing import Arguments

_MOST_INTERPRETED = 1 << 20  # weights in a matrix. More on a CPU serve only to compile for them.


@dataclass(frozen=True)
class Layer:
    C: int = 2560
    wide: int = 12288
    core: int = 4096
    inner: int = 9216
    ranks: int = 1
    dtype: torch.dtype = torch.bfloat16
    fp8: bool = False
    gates: int = 64  # the rows of the small projection, which is never quantised

    row_size = 1

    @property
    def shape(self) -> Shape:
        weights = FP8 if self.fp8 else self.dtype
        return Shape(self.C, self.wide, self.core, self.inner, self.ranks, weights)

    @property
    def columns(self) -> dict[str, object]:
        weights = "fp8" if self.fp8 else short_name(self.dtype)
        return {"C": self.C, "qkvz": self.wide, "I": self.inner, "weights": weights}

    @property
    def matrices(self) -> list[tuple[int, int]]:
        """In and out, and then the MLP's two, if there is one."""
        mlp = [(2 * self.inner, self.C), (self.C, self.inner)]
        return [(self.wide, self.C), (self.C, self.core), *(mlp if self.inner else ())]

    @property
    def bytes(self) -> int:
        return sum(N * K for N, K in self.matrices) * self.shape.weights.itemsize

    def __str__(self) -> str:
        return f"{self.C} to {self.wide} and {self.inner}, {self.columns['weights']}"


def chosen_layers(choice: Choice) -> list[Layer]:
    """Empty unless a model is named whose weights the kernel reads."""
    shape = linear_layer.shape_of(choice.checkpoint._asdict(), choice.tp)
    if isinstance(shape, str):
        return []
    gates = 2 * choice.checkpoint.sizes["linear_num_value_heads"] // choice.tp
    return [Layer(*shape[:5], choice.dtype, shape.weights == FP8, gates)]


class Inputs:
    def __init__(self, layer: Layer, device: str):
        self.layer, self.device = layer, device
        self.generator = torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device).to(self.layer.dtype)

    def matrix(self, N: int, K: int) -> Arguments:
        layer = self.layer
        weight = torch.empty(N, K, dtype=layer.shape.weights, device=self.device)
        if weight.is_cuda or weight.numel() <= _MOST_INTERPRETED:
            for part in weight.chunk(8):
                part.copy_(self.normal(*part.shape) * (1 if layer.fp8 else K**-0.5))
        if not layer.fp8:
            return {"weight": weight}
        blocks = self.normal(-(-N // BLOCK), K // BLOCK).float()
        return {"weight": weight, "weight_scale": (blocks / 2).exp() * K**-0.5}

    def beside_the_weights(self, number: int, batch: int) -> Arguments:
        """For that one of the layer's matrices: all that a server fuses with it."""
        layer, (N, K) = self.layer, self.layer.matrices[number]
        x: Arguments = dict.fromkeys(("x_addend", "residual", "residual_addend", "side_out"))
        x |= {"x": self.normal(batch, K), "prefetch_weights": True}
        x["out"] = x["x"].new_full((batch, N // 2 if number == 2 else N), torch.nan)
        if number == 0:
            x["side_weight"] = self.normal(layer.gates, K) * K**-0.5
            x["side_out"] = x["x"].new_full((batch, layer.gates), torch.nan)
        if number == 2:
            x["activation"] = "silu_mul"
        if layer.ranks == 1:  # else the norms and the sums are the host's
            x |= {"norm_weight": self.normal(K) / 4} if number in (0, 2) else {}
            added = {0: ["x_addend"], 1: ["residual", "residual_addend"]}.get(number, [])
            x |= {name: self.normal(batch, layer.C) for name in added}
        return x
