"""A projection for a few tokens, with the norm before it and what follows it, in one launch."""

import torch
from torch import Tensor

from ..launch import Launch, Launcher, Plan
from ..schedule import SMALLEST_DOT, Gpu, size_for
from . import batched as batching
from .call import FP8, MOST_TOKENS, Call, check, check_addresses, kernel_arguments
from .kernel import gdn_decode_linear_kernel
from .reference import on_cpu
from .schedules import PROJECTIONS, TOKENS, Schedule
from .tiles import Tile

_FEWEST_LANES = 8
_MOST_FOLD = 4  # with more, a program is so short that its start and end take much of its time
_FEWEST_PROGRAMS, _FEWEST_ROWS = 1.5, 8  # for each multiprocessor, and of the weights for each
_FP8_DEPTH = 64  # what 4 threads load at once, so that a strand's product has one scale
# Steps. In a loop ptxas issues the loads late, but each unrolled step takes 0.1 s to compile.
_MOST_UNROLLED = 36


def _is_aligned(tensor: Tensor | None) -> bool:
    return tensor is None or not (
        tensor.data_ptr() % 16 or tensor.stride(0) % 16 * (tensor.ndim > 1)
    )


def _fold(schedule: Schedule, tokens: int) -> int:
    return max(min(_FEWEST_LANES // tokens, _MOST_FOLD), schedule.least_fold)


def _spread(schedule: Schedule, tokens: int, N: int, gpu: Gpu) -> Schedule:
    """A matrix whose few rows would leave multiprocessors idle gets twice the programs."""
    rows = schedule.rows // _fold(schedule, tokens)
    may_halve = schedule.rows > SMALLEST_DOT and rows > _FEWEST_ROWS and not gpu.interpreted
    if may_halve and N / rows < _FEWEST_PROGRAMS * gpu.processors:
        return schedule._replace(rows=schedule.rows // 2, depth=max(schedule.depth, 64))
    return schedule


def _tile(schedule: Schedule, tokens: int, weight: Tensor, is_aligned: bool) -> Tile:
    fold = _fold(schedule, tokens)
    depth = _FP8_DEPTH if weight.dtype == FP8 else schedule.depth
    columns = schedule.warps * depth * fold
    steps = -(-weight.shape[1] // columns)
    # Unaligned numbers are loaded one by one, into a register each.
    ahead = min(schedule.ahead, steps) if is_aligned else 1
    looped = steps // ahead * ahead if steps > (_MOST_UNROLLED if is_aligned else 1) else 0
    lanes = max(tokens * fold, _FEWEST_LANES)
    shape = schedule.rows, lanes, fold, schedule.warps, depth, 16 // weight.itemsize
    return Tile(*shape, columns, ahead, looped)


def _when_to_divide(call: Call) -> str:
    """After the product is faster. But x * (1 + norm_weight) must then fit x's dtype."""
    if call.norm_weight is None:
        return ""
    return "after" if call.x.dtype == call.norm_weight.dtype == torch.bfloat16 else "before"


def _plan(gpu: Gpu, call: Call) -> Plan:
    check(call, gpu, MOST_TOKENS)
    known, weight, side = kernel_arguments(call), call.weight, call.side_weight
    is_aligned = all(map(_is_aligned, (call.x, call.x_addend, weight, call.norm_weight, side)))
    ladder = PROJECTIONS.for_matrix(len(weight), known["K"], weight.dtype, gpu)

    def launch(tokens: int) -> Launch:
        schedule = _spread(ladder.at(tokens), tokens, len(weight), gpu)
        tile, side_tile = _tile(schedule, tokens, weight, is_aligned), None
        if side is not None:
            # As many bytes in a step as the main weight has, so that it needs no more registers
            narrow = schedule._replace(depth=32) if weight.dtype == FP8 else schedule
            side_tile = _tile(narrow, tokens, side, is_aligned)
        overlap = "load" if call.prefetch_weights else "prefetch"
        every = known | dict(NORM=_when_to_divide(call), TILE=tile, SIDE_TILE=side_tile)
        every["OVERLAP"] = overlap if schedule.dependent_launch else ""
        rows = tile.rows // tile.fold
        programs = -(-len(weight) // rows) - (-known["side_rows"] // rows)
        return Launch.of(gdn_decode_linear_kernel, schedule, programs if known["T"] else 0, every)

    chosen = launch(size_for(known["T"], TOKENS))
    return Plan(chosen, list(map(launch, TOKENS)), compiles_slowly=True)


launcher = Launcher(
    "fused_linear", gdn_decode_linear_kernel, Call, _plan, on_cpu, written=("out", "side_out")
)


def fused_linear(
    x: Tensor,
    weight: Tensor,
    *,
    weight_scale: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    activation: str | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    x_addend: Tensor | None = None,
    residual_addend: Tensor | None = None,
    side_weight: Tensor | None = None,
    side_out: Tensor | None = None,
    prefetch_weights: bool = False,
    batched: bool = False,
) -> Tensor:
    """activation(norm(x) @ weight.T) + residual, for up to 16 tokens, or 64 if `batched`.

    The normed x is rounded to x's dtype, also beside FP8 weights. The order of summation depends
    on the number of tokens. The last axis of each tensor must be dense, apart from the scales'.

    Args:
        x: [T, K], bf16 or fp16.
        weight: [N, K], of x's dtype or e4m3. It is read where it lies.
        weight_scale: fp32 [ceil(N / 128), K / 128], for e4m3.
        norm_weight: [K]. Turns on Qwen3.5's RMSNorm, which multiplies by 1 + norm_weight.
        activation: "silu_mul" takes the weight's first half for the gate and its second for the
            up projection. The output then has N / 2 columns.
        residual: like the output. It may be `out` itself.
        out: [T, N], which must not overlap x. None allocates one of x's dtype.
        workspace: from `new_workspace`, and used only if `batched`. None allocates one then.
        x_addend: like x, and added to it first. With `residual_addend`, this serves a model that
            hands on its residual stream as two terms.
        residual_addend: like `residual`.
        side_weight: [M, K] of x's dtype: a second, small projection of the normed x.
        side_out: [T, M], for that.
        prefetch_weights: promises that the previous kernel writes neither the weights nor their
            scales. They are then loaded while it still runs, and not only fetched to the L2 cache.
        batched: takes other kernels, which are mostly faster past 8 tokens.

    Returns:
        `out`.

    Raises:
        ValueError: for a shape, dtype, stride or device that is not supported.
    """
    if out is None:  # shapes that make no sense pass here, so that the checks can name the fault
        N = weight.shape[0] // (2 if activation else 1) if weight.ndim else 0
        out = x.new_empty(*x.shape[:1], N)
    inputs = x, x_addend, weight, weight_scale, norm_weight, residual, residual_addend
    is_eager = not torch.compiler.is_compiling()
    options = float(norm_eps), activation, is_eager and bool(prefetch_weights)
    if batched and workspace is None:
        workspace = new_workspace(x, weight)
    call = Call(*inputs, out, side_weight, side_out, workspace if batched else None, *options)
    if is_eager:
        check_addresses(call)
    (batching.launcher if batched else launcher)(call)
    return out


def new_workspace(x: Tensor, weight: Tensor) -> Tensor:
    """For batched calls with up to as many tokens, and a weight that is no larger."""
    return x.new_empty(batching.workspace_size(x, weight), dtype=torch.float32)
