"""The `check` command: the kernels against the reference in float64."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import gdn_decode
from gdn_decode.launch import INTERPRETED

from .inputs import Inputs, Layer, in_float64

_LAYERS = (
    Layer(16, 16),
    Layer(16, 32),
    Layer(16, 32, state_dtype=torch.bfloat16),
    Layer(2, 6),
    Layer(2, 8, state_dtype=torch.float16, dtype=torch.float16),
    Layer(2, 4, K=96, V=192, dtype=torch.float32),
)


@dataclass(frozen=True)
class Error:
    value: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.value <= self.limit  # false for NaN


@dataclass(frozen=True)
class Result:
    kernel: str
    layer: Layer
    batch: int
    output: Error
    state: Error

    @property
    def passed(self) -> bool:
        return self.output.passed and self.state.passed


def error_limit(dtype: torch.dtype) -> float:
    """One rounding to `dtype`, after arithmetic that is good to a few ulps of fp32."""
    truncates = INTERPRETED and dtype == torch.bfloat16
    return torch.finfo(dtype).eps * (1 if truncates else 0.5) + 1e-6


def worst_head_error(got: Tensor, exact: Tensor, head_dims: int) -> Error:
    """The largest |got - exact| / |exact| of a head, which spans the last `head_dims` axes."""
    difference = (got.double() - exact).flatten(-head_dims).norm(dim=-1)
    size = exact.flatten(-head_dims).norm(dim=-1).clamp_min(1e-30)
    return Error((difference / size).max().item(), error_limit(got.dtype))


def _packed(layer: Layer, batch: int, device: str) -> Result:
    arguments = Inputs(layer, device).packed(batch)
    arguments["ssm_state_indices"][1:2] = 0  # a padded row
    exact = gdn_decode.reference.fused_recurrent_gated_delta_rule_packed_decode(
        **in_float64(arguments)
    )
    out, state = gdn_decode.fused_recurrent_gated_delta_rule_packed_decode(**arguments)
    errors = worst_head_error(out, exact[0], 1), worst_head_error(state, exact[1], 2)
    return Result("packed", layer, batch, *errors)


def cases(device: str) -> list[Callable[[], Result]]:
    batches = (2,) if INTERPRETED else (1, 67)  # on a GPU, both ends of each shape's schedules
    return [partial(_packed, layer, batch, device) for layer in _LAYERS for batch in batches]
