"""One rank's share of a mixture-of-experts layer, and seeded weights and tokens for it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gdn_decode import Experts
from gdn_decode.moe.call import MOST_CHOSEN, MOST_EXPERTS
from gdn_decode.moe.experts import FP8
from gdn_decode.moe.schedules import Shape

from ...errors import PatchError
from ...hosts.vllm import names
from ..model import Choice, short_name
from ..timing import Arguments

BLOCK = 128  # FP8 weights have one scale for each square of this side
_MOST_INTERPRETED = 1 << 22  # weights in a matrix. More on a CPU serve only to compile for them.


@dataclass(frozen=True)
class Layer:
    E: int = 256
    top: int = 8
    C: int = 2048
    inner: int = 512
    shared: int = 512
    dtype: torch.dtype = torch.bfloat16
    fp8: bool = False
    gate_up: str = "halves"
    like_gpt_oss: bool = False  # its biases and its activation
    model_type: str = "qwen3_5_moe_text"  # vLLM's choice of backend can depend on it
    backend: str = "auto"  # as in --moe-backend

    row_size = 1

    @property
    def shape(self) -> Shape:
        weights = FP8 if self.fp8 else self.dtype
        return Shape(self.E, self.top, self.C, self.inner, self.shared, weights)

    @property
    def columns(self) -> dict[str, object]:
        weights = "fp8" if self.fp8 else short_name(self.dtype)
        sizes = {"experts": f"{self.top} of {self.E}", "C": self.C, "I": self.inner}
        return sizes | {"shared": self.shared, "weights": weights}

    @property
    def expert_bytes(self) -> int:
        return 3 * self.C * self.inner * self.shape.weights.itemsize

    def bytes_for(self, batch: int) -> int:
        """On average, if tokens choose independently."""
        chosen = self.E * (1 - (1 - self.top / self.E) ** batch) + self.shared / self.inner
        return round(chosen * self.expert_bytes) + self.E * self.C * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.top}/{self.E} of {self.C}x{self.inner}, {self.columns['weights']}"


def chosen_layers(choice: Choice) -> list[Layer]:
    """Empty unless a model is named whose experts the kernel reads."""
    config, weights = choice.checkpoint.sizes, choice.checkpoint.weights
    sizes = [config.get(name) for name in names.EXPERT_SIZES[:4]]
    shared = config.get(names.EXPERT_SIZES[4]) or 0
    if not all(type(size) is int and size > 0 for size in sizes) or type(shared) is not int:
        return []
    E, top, C, inner = (config[name] for name in names.EXPERT_SIZES[:4])
    if E > MOST_EXPERTS or top > min(E, MOST_CHOSEN) or weights == "otherwise quantised":
        return []
    if inner % choice.tp or shared % choice.tp:
        raise PatchError(f"--tp {choice.tp} does not divide the experts of {choice.model}.")
    kind = choice.checkpoint.model_type
    split = inner // choice.tp, shared // choice.tp
    return [Layer(E, top, C, *split, choice.dtype, weights != "plain", model_type=kind)]


class Inputs:
    """Tokens and routers are coarse, so that their logits are exact in any order of summation."""

    def __init__(self, layer: Layer, device: str, seed: int = 0):
        self.layer, self.device = layer, device
        self.generator = torch.Generator(device).manual_seed(seed)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device).to(self.layer.dtype)

    def _matrices(self, count: int, rows: int, columns: int) -> tuple[Tensor, Tensor | None]:
        weights = torch.empty(
            count, rows, columns, dtype=self.layer.shape.weights, device=self.device
        )
        if weights.is_cuda or weights.numel() <= _MOST_INTERPRETED:
            for part in weights.chunk(8):
                part.copy_(self._normal(*part.shape) * (1 if self.layer.fp8 else columns**-0.5))
        if not self.layer.fp8:
            return weights, None
        blocks = self._normal(count, -(-rows // BLOCK), -(-columns // BLOCK))
        return weights, (blocks.float() / 2).exp() * columns**-0.5

    def experts(self, count: int, inner: int, gate_up: str = "halves") -> Experts:
        C = self.layer.C
        w13, w13_scale = self._matrices(count, 2 * inner, C)
        if w13_scale is not None and inner % BLOCK and w13_scale.shape[1] % 2 == 0:  # ambiguous
            w13_scale = w13_scale.repeat_interleave(BLOCK, 1)[:, : 2 * inner]
        w2, w2_scale = self._matrices(count, C, inner)
        experts = Experts(w13, w2, w13_scale, w2_scale, gate_up=gate_up)
        if not self.layer.like_gpt_oss:
            return experts
        w13_bias = 4 * self._normal(count, 2 * inner)  # so that some are clamped
        return experts._replace(w13_bias=w13_bias, w2_bias=self._normal(count, C))

    def weights(self, routed: Experts | None = None) -> Arguments:
        layer = self.layer
        step = 2.0 ** -(2 + layer.C.bit_length() // 2)
        return {
            "experts": routed or self.experts(layer.E, layer.inner, layer.gate_up),
            "top_k": layer.top,
            "router_weight": (4 * self._normal(layer.E, layer.C)).round() * step,
            "router_bias": (4 * self._normal(layer.E)).round() / 8 if layer.like_gpt_oss else None,
            "activation": "swiglu_oai" if layer.like_gpt_oss else "silu",
            "shared": self.experts(1, layer.shared) if layer.shared else None,
            "shared_gate": self._normal(1, layer.C) * layer.C**-0.5 if layer.shared else None,
        }

    def tokens(self, batch: int, correlation: float = 0) -> Arguments:
        common, own = self._normal(1, self.layer.C), self._normal(batch, self.layer.C)
        x = (8 * (correlation**0.5 * common + (1 - correlation) ** 0.5 * own)).round() / 8
        shared_out = torch.full_like(x, torch.nan) if self.layer.shared else None
        return {"x": x, "out": torch.full_like(x, torch.nan), "shared_out": shared_out}
