"""Seeded inputs, laid out as vLLM passes them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gdn_decode.layout import Shape
from gdn_decode.replay import HALF_READS_NEEDS

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_PAGE_PADDING = 1024  # elements of each slot's page that are not recurrent state


@dataclass(frozen=True)
class Layer:
    H: int = 16
    HV: int = 32
    K: int = 128
    V: int = 128
    state_dtype: torch.dtype = torch.float32
    dtype: torch.dtype = torch.bfloat16
    hidden: int = 2048  # the width of the projections on either side

    @property
    def shape(self) -> Shape:
        return Shape(self.H, self.HV, self.K, self.V, self.state_dtype)

    @property
    def allows_half_reads(self) -> bool:
        return (self.dtype, self.state_dtype, self.K) == HALF_READS_NEEDS

    @property
    def qkv_width(self) -> int:
        return 2 * self.H * self.K + self.HV * self.V

    @property
    def state_bytes(self) -> int:
        return self.HV * self.V * self.K * self.state_dtype.itemsize

    def __str__(self) -> str:
        sizes = "" if self.K == self.V == 128 else f", K={self.K}, V={self.V}"
        inputs = "" if self.dtype == torch.bfloat16 else f", {short_name(self.dtype)} inputs"
        return f"({self.H}, {self.HV}){sizes}, {short_name(self.state_dtype)} state{inputs}"


def short_name(dtype: torch.dtype) -> str:
    return next(name for name in DTYPES if DTYPES[name] == dtype)


class Inputs:
    def __init__(self, layer: Layer, device: str, seed: int = 0):
        self.layer, self.device = layer, device
        self.generator = torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.layer.dtype
        return torch.randn(shape, generator=self.generator, device=self.device, dtype=dtype)

    def uniform(self, count: int, low: float, high: float) -> Tensor:
        return torch.rand(count, generator=self.generator, device=self.device) * (high - low) + low

    def token(self, batch: int) -> dict[str, Any]:
        """As in Qwen3.5, qkv is a view of the qkvz projection, and b and a halves of another."""
        HV, V, width = self.layer.HV, self.layer.V, self.layer.qkv_width
        b, a = self.normal(batch, 2 * HV).chunk(2, dim=1)
        return {
            "mixed_qkv": self.normal(batch, width + HV * V)[:, :width],
            "a": a,
            "b": b,
            "out": self.normal(batch, 1, HV, V),
        }

    def weights_and_state(self, batch: int) -> dict[str, Any]:
        """Decays from 0.001 to 0.4 a token, and a shuffled pool whose slot 0 no row names."""
        HV, V, K = self.layer.HV, self.layer.V, self.layer.K
        pages = self.normal(batch + 1, _PAGE_PADDING + HV * V * K, dtype=self.layer.state_dtype)
        step = self.uniform(HV, math.log(1e-3), math.log(1e-1)).exp()
        return {
            "A_log": self.uniform(HV, 1, 4).log(),
            "dt_bias": step.expm1().log().to(self.layer.dtype),
            "scale": K**-0.5,
            "initial_state": pages[:, _PAGE_PADDING:].unflatten(1, (HV, V, K)),
            "ssm_state_indices": self.uniform(batch, 0, 1).argsort().int() + 1,
            "use_qk_l2norm_in_kernel": True,
        }

    def packed(self, batch: int) -> dict[str, Any]:
        return self.token(batch) | self.weights_and_state(batch)

    def step(self, batch: int, width: int = 4) -> dict[str, Any]:
        """With the norm, and the conv state in vLLM's default layout: channels innermost."""
        layer, x = self.layer, self.packed(batch)
        del x["use_qk_l2norm_in_kernel"]
        x["state"], x["indices"] = x.pop("initial_state"), x.pop("ssm_state_indices")
        return x | {
            "conv_state": self.normal(batch + 1, width - 1, layer.qkv_width).mT,
            "conv_weight": self.normal(layer.qkv_width, width) * 0.4,
            "z": self.normal(batch, 2, layer.HV, layer.V)[:, 1],
            "norm_weight": self.normal(layer.V) * 0.1 + 1,
            "workspace": torch.zeros(batch, layer.H, dtype=torch.int32, device=self.device),
        }

    def rings(self, batch: int, length: int = 16) -> dict[str, Any]:
        H, HV, K, V = self.layer.H, self.layer.HV, self.layer.K, self.layer.V
        dtype = torch.float32 if self.layer.dtype == torch.float32 else torch.float16
        return {
            "d_cache": self.normal(batch + 1, HV, length, V, dtype=dtype),
            "k_cache": self.normal(batch + 1, H, length, K, dtype=dtype) * K**-0.5,
            "g_cache": -0.1 * self.normal(batch + 1, HV, length, dtype=torch.float32).abs(),
        }

    def replay(self, batch: int, length: int = 16) -> dict[str, Any]:
        """Every row at the start of a cycle."""
        zeros = torch.zeros(batch, dtype=torch.int32, device=self.device)
        positions = {"write_pos": zeros, "is_flush": zeros.to(torch.int8)}
        return self.packed(batch) | self.rings(batch, length) | positions

    def tokens(self, lengths: Sequence[int], width: int) -> dict[str, Any]:
        """Requests with `width` slots each. q, k and v are views of the packed rows."""
        H, HV, K, V = self.layer.H, self.layer.HV, self.layer.K, self.layer.V
        x = self.token(sum(lengths)) | self.weights_and_state(len(lengths) * width)
        del x["out"]
        q, k, v = x.pop("mixed_qkv")[None].split([H * K, H * K, HV * V], dim=-1)
        starts = [0, *itertools.accumulate(lengths)]
        return x | {
            "q": q.unflatten(2, (H, K)),
            "k": k.unflatten(2, (H, K)),
            "v": v.unflatten(2, (HV, V)),
            "ssm_state_indices": x["ssm_state_indices"].view(len(lengths), width),
            "cu_seqlens": torch.tensor(starts, dtype=torch.int32, device=self.device),
            "num_accepted_tokens": self.uniform(len(lengths), 0, width - 0.01).int() + 1,
        }

    def recurrent(self, batch: int, length: int = 1) -> dict[str, Any]:
        """As transformers passes them: q, k and v are views of the conv's output, [B, D, T]."""
        H, HV, K, V = self.layer.H, self.layer.HV, self.layer.K, self.layer.V
        rows = self.normal(batch, self.layer.qkv_width, length).mT
        q, k, v = rows.split([H * K, H * K, HV * V], dim=-1)
        return {
            "query": q.unflatten(2, (H, K)),
            "key": k.unflatten(2, (H, K)),
            "value": v.unflatten(2, (HV, V)),
            "g": -0.1 * self.normal(batch, length, HV, dtype=torch.float32).abs(),
            "beta": self.normal(batch, length, HV).sigmoid(),
            "initial_state": self.normal(batch, HV, K, V, dtype=torch.float32),
            "output_final_state": True,
            "use_qk_l2norm_in_kernel": True,
        }


def in_float64(arguments: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value.double() if torch.is_tensor(value) and value.is_floating_point() else value
        for name, value in arguments.items()
    }
