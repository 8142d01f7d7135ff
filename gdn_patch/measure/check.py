"""The `check` command: the kernels against the reference in float64."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from gdn_decode import reference
from gdn_decode.launch import INTERPRETED

from ..errors import PatchError
from .inputs import Inputs, Layer, in_float64
from .operations import FEW_ROWS, OPERATIONS, Arguments, applies

_PER_ROW = {
    *("mixed_qkv", "a", "b", "z", "out", "indices", "ssm_state_indices"),
    *("query", "key", "value", "g", "beta"),
}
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
class Outcome:
    output: Error
    state: Error
    first_rows: tuple[Tensor, ...]  # the outputs and states of the first FEW_ROWS

    @property
    def passed(self) -> bool:
        return self.output.passed and self.state.passed


@dataclass(frozen=True)
class Result:
    kernel: str
    layer: Layer
    batch: int
    outcome: Outcome


def error_limit(dtype: torch.dtype) -> float:
    """One rounding to `dtype`, after arithmetic that is good to a few ulps of fp32."""
    truncates = INTERPRETED and dtype == torch.bfloat16
    return torch.finfo(dtype).eps * (1 if truncates else 0.5) + 1e-6


def worst_head_error(got: Tensor, exact: Tensor, head_dims: int, extra: float = 0) -> Error:
    """The largest |got - exact| / |exact| of a head, which spans the last `head_dims` axes."""
    difference = (got.double() - exact).flatten(-head_dims).norm(dim=-1)
    size = exact.flatten(-head_dims).norm(dim=-1).clamp_min(1e-30)
    return Error((difference / size).max().item(), error_limit(got.dtype) + extra)


def _first(rows: int | None, x: Arguments) -> Arguments:
    if "cu_seqlens" in x:
        return x | {"cu_seqlens": x["cu_seqlens"][: rows and rows + 1]}
    names = _PER_ROW | ({"initial_state"} if "query" in x else set())
    return x | {name: x[name][:rows] for name in names if x.get(name) is not None}


def _one_call(kernel: str, inputs: Inputs, batch: int, rows: int | None) -> Outcome:
    operation = OPERATIONS[kernel]
    ours = _first(rows, operation.arguments(inputs, batch))
    indices = ours.get("indices", ours.get("ssm_state_indices"))
    if indices is not None:
        indices[1:2] = 0  # a padded row
    exact = in_float64(ours)
    results = (operation(**ours), ours), (getattr(reference, operation.name)(**exact), exact)
    (out, state), (exact_out, exact_state) = (
        result if isinstance(result, tuple) else (result, x["state"]) for result, x in results
    )
    states = state[:FEW_ROWS] if indices is None else state[indices[:FEW_ROWS]]
    return Outcome(
        # The output is a small sum of large terms, which magnifies the arithmetic's own error.
        worst_head_error(out, exact_out, 1, 4e-6),
        worst_head_error(state, exact_state, 2),
        (out[:FEW_ROWS], states),
    )


def _cycle(kernel: str, inputs: Inputs, batch: int, rows: int | None) -> Outcome:
    """Against plain steps. Each row flushes at a step of its own, and all do at the last."""
    length, half_reads = 3 if INTERPRETED else 16, kernel == "replay, half reads"
    fixed = _first(rows, inputs.weights_and_state(batch))
    rings, exact = inputs.rings(batch, length), in_float64(fixed)
    pool, indices = fixed["initial_state"], fixed["ssm_state_indices"]
    due = length - 1 - torch.arange(len(indices), device=pool.device).int() % (length - 1)
    outputs, exact_outputs = [], []
    for step in range(length + 2):
        token = _first(rows, inputs.token(batch))
        plain_step = reference.fused_recurrent_gated_delta_rule_packed_decode
        exact_outputs.append(plain_step(**exact, **in_float64(token))[0])
        plan = {
            "write_pos": torch.where(step > due, step - due - 1, step),
            "is_flush": ((due == step) | (step > length)).char(),
        }
        outputs.append(OPERATIONS[kernel](**fixed | token | rings | plan, half_reads=half_reads)[0])
    out = torch.cat(outputs, dim=1)
    extra = HALF_READS_ERROR if half_reads else RING_ERROR
    extra += error_limit(pool.dtype)  # once more, by the flush in between
    return Outcome(
        worst_head_error(out, torch.cat(exact_outputs, dim=1), 1, extra),
        worst_head_error(pool, exact["initial_state"], 2, extra),
        (out[:FEW_ROWS], pool[indices[:FEW_ROWS]]),
    )


def run(kernel: str, layer: Layer, batch: int, device: str, rows: int | None = None) -> Outcome:
    """With `rows`, only the first ones of that same batch run."""
    method = _cycle if kernel.startswith("replay") else _one_call
    return method(kernel, Inputs(layer, device), batch, rows)


def _result(kernel: str, layer: Layer, batch: int, device: str) -> Result:
    try:
        outcome = run(kernel, layer, batch, device)
    except torch.OutOfMemoryError as error:
        raise PatchError(
            "The GPU ran out of memory. Stop the server, or pick another GPU with "
            "CUDA_VISIBLE_DEVICES."
        ) from error
    return Result(kernel.removeprefix("replay, "), layer, batch, replace(outcome, first_rows=()))


def cases(device: str) -> list[Callable[[], Result]]:
    batches = (2,) if INTERPRETED else (1, 67)  # on a GPU, both ends of each shape's schedules
    return [
        partial(_result, kernel, layer, batch, device)
        for kernel in (
            "packed",
            "step, norm",
            "tokens",
            "replay",
            "replay, half reads",
            "recurrent",
        )
        for layer in (_FEW_LAYERS if INTERPRETED else _LAYERS)
        for batch in batches
        if applies(kernel, layer)
    ]
