"""How far a result lies from float64, and how far it may."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gdn_decode.launch import INTERPRETED

FEW_ROWS = 3
_PARTS = 8  # compared at once, a pool of states would need two more copies in float64


class Error(NamedTuple):
    value: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.value <= self.limit  # false for NaN


class Outcome(NamedTuple):
    errors: Sequence[Error]  # of the output, then of the state if there is one
    first_rows: Sequence[Tensor]  # the outputs and states of the first FEW_ROWS

    @property
    def passed(self) -> bool:
        return all(error.passed for error in self.errors)


def worst_of(errors: Sequence[Error]) -> Error:
    """One that fails comes first, as a NaN is no larger than any value."""
    return max(errors, key=lambda error: (not error.passed, error.value))


def error_limit(dtype: torch.dtype) -> float:
    """One rounding to `dtype`, after arithmetic that is good to a few ulps of fp32."""
    truncates = INTERPRETED and dtype == torch.bfloat16
    return torch.finfo(dtype).eps * (1 if truncates else 0.5) + 1e-6


def worst_head_error(got: Tensor, exact: Tensor, head_dims: int, extra: float = 0) -> Error:
    """The largest |got - exact| / |exact| of a head, which spans the last `head_dims` axes."""
    parts = zip(got.chunk(_PARTS), exact.chunk(_PARTS), strict=True)
    difference = torch.cat([(x.double() - y).flatten(-head_dims).norm(dim=-1) for x, y in parts])
    size = exact.flatten(-head_dims).norm(dim=-1).clamp_min(1e-30)
    return Error((difference / size).max().item(), error_limit(got.dtype) + extra)


def in_float64(arguments: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value.double() if torch.is_tensor(value) and value.is_floating_point() else value
        for name, value in arguments.items()
    }
