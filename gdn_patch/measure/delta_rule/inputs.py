"""Seeded inputs, laid out as vLLM passes them."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .layer import Layer

_PAGE_PADDING = 1024  # elements of each slot's page that are not recurrent state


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

    def weights_and_pool(self, slots: int) -> dict[str, Any]:
        """The same, under the names of our own functions."""
        x = self.weights_and_state(slots)
        del x["use_qk_l2norm_in_kernel"]
        x["state"], x["indices"] = x.pop("initial_state"), x.pop("ssm_state_indices")
        return x

    def cu_seqlens(self, lengths: Sequence[int]) -> Tensor:
        starts = [0, *itertools.accumulate(lengths)]
        return torch.tensor(starts, dtype=torch.int32, device=self.device)

    def with_conv(self, rows: int, slots: int, width: int) -> dict[str, Any]:
        """For the steps. By default, vLLM's conv state has its channels innermost."""
        x = self.token(rows) | self.weights_and_pool(slots)
        history = self.normal(slots + 1, width - 1, self.layer.qkv_width).mT
        return x | {
            "conv_state": history.contiguous() if self.layer.channels_first else history,
            "conv_weight": self.normal(self.layer.qkv_width, width) * 0.4,
        }

    def packed(self, batch: int) -> dict[str, Any]:
        return self.token(batch) | self.weights_and_state(batch)
