"""The `check` command: the kernels against the reference in float64."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import gdn_decode
from gdn_decode import reference
from gdn_decode.launch import INTERPRETED

from .inputs import Inputs, Layer, in_float64

_VLLM_NAMES = ("initial_state", "ssm_state_indices")
_LAYERS = (
    Layer(16, 32),
    Layer(16, 32, state_dtype=torch.bfloat16),
    Layer(2, 6),
    Layer(2, 4, K=96, V=192, state_dtype=torch.float16, dtype=torch.float16),
)
_FEW_LAYERS = (Layer(1, 2), Layer(1, 3, state_dtype=torch.bfloat16))  # the interpreter is slow

# What deferred writes add to a state's error: fp16 rings, and reading only the high halves.
RING_ERROR, HALF_READS_ERROR = 1e-3, 2e-3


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


def worst_head_error(got: Tensor, exact: Tensor, head_dims: int, extra: float = 0) -> Error:
    """The largest |got - exact| / |exact| of a head, which spans the last `head_dims` axes."""
    difference = (got.double() - exact).flatten(-head_dims).norm(dim=-1)
    size = exact.flatten(-head_dims).norm(dim=-1).clamp_min(1e-30)
    return Error((difference / size).max().item(), error_limit(got.dtype) + extra)


def _one_call(
    name: str, build: Callable[[Inputs, int], dict[str, Any]], layer: Layer, batch: int, device: str
) -> tuple[Error, Error]:
    ours = build(Inputs(layer, device), batch)
    state, indices = ("state", "indices") if "state" in ours else _VLLM_NAMES
    ours[indices][1:2] = 0  # a padded row
    exact = in_float64(ours)
    outputs = [getattr(m, name)(**x) for m, x in ((gdn_decode, ours), (reference, exact))]
    out, exact_out = (x[0] if isinstance(x, tuple) else x for x in outputs)
    # The output is a small sum of large terms, which magnifies the arithmetic's own error.
    return worst_head_error(out, exact_out, 1, 4e-6), worst_head_error(ours[state], exact[state], 2)


def _cycle(half_reads: bool, layer: Layer, batch: int, device: str) -> tuple[Error, Error]:
    """A whole cycle and two more steps, then a flush, against plain steps."""
    inputs, ring_length = Inputs(layer, device), 3 if INTERPRETED else 16
    fixed = inputs.weights_and_state(batch)
    exact = in_float64(fixed)
    pool, indices = (fixed.pop(name) for name in _VLLM_NAMES)
    decoder = gdn_decode.ReplayDecoder(
        pool, layer.H, dtype=layer.dtype, ring_length=ring_length, half_reads=half_reads
    )
    outputs, exact_outputs = [], []
    for _ in range(ring_length + 2):
        token = inputs.token(batch)
        plain_step = reference.fused_recurrent_gated_delta_rule_packed_decode
        exact_outputs.append(plain_step(**exact, **in_float64(token))[0])
        outputs.append(decoder.step(**fixed, **token, indices=indices))
    extra = HALF_READS_ERROR if half_reads else RING_ERROR
    stored = error_limit(pool.dtype)  # once more, by the flush in between
    return (
        worst_head_error(torch.cat(outputs), torch.cat(exact_outputs), 1, extra + stored),
        worst_head_error(decoder.flush(), exact["initial_state"], 2, extra + stored),
    )


_KERNELS = {
    "packed": partial(_one_call, "fused_recurrent_gated_delta_rule_packed_decode", Inputs.packed),
    "step": partial(_one_call, "decode_step", Inputs.step),
    "tokens": partial(
        _one_call,
        "fused_sigmoid_gating_delta_rule_update",
        lambda inputs, batch: inputs.tokens([3 - row % 3 for row in range(batch)], 3),
    ),
    "replay": partial(_cycle, False),
    "half reads": partial(_cycle, True),
}


def _result(kernel: str, layer: Layer, batch: int, device: str) -> Result:
    return Result(kernel, layer, batch, *_KERNELS[kernel](layer, batch, device))


def cases(device: str) -> list[Callable[[], Result]]:
    batches = (2,) if INTERPRETED else (1, 67)  # on a GPU, both ends of each shape's schedules
    return [
        partial(_result, kernel, layer, batch, device)
        for kernel in _KERNELS
        for layer in (_FEW_LAYERS if INTERPRETED else _LAYERS)
        for batch in batches
        if kernel != "half reads" or layer.allows_half_reads
    ]
