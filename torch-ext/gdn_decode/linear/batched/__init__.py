"""The projection for more tokens than a warp can hold beside its weights."""

from torch import Tensor

from ...launch import Launch, Launcher, Plan
from ...layout import check_workspace
from ...schedule import Gpu, power_of_2, size_for
from ..call import BLOCK, FP8, MOST_BATCHED, Call, check, kernel_arguments
from ..reference import on_cpu
from .ends import gdn_decode_batched_norm_kernel, gdn_decode_batched_sum_kernel
from .product import Tile, gdn_decode_batched_product_kernel
from .schedules import BATCHED, MOST_PROGRAMS, MOST_ROWS, TOKENS, Schedule

_MOST_PARTS = 16
_NORMED, _SUMMED = 8192, 512  # columns at a time
_LEAST_STAGES = 3
_RESERVED_BYTES = 2048  # of shared memory, that a program takes beside its stages


def workspace_size(x: Tensor, weight: Tensor) -> int:
    """For any schedule. Shapes that make no sense pass, so that the checks can name the fault."""
    if (x.ndim, weight.ndim) != (2, 2):
        return 0
    parts = min(_MOST_PARTS * len(weight), MOST_PROGRAMS * MOST_ROWS)
    return min(len(x), MOST_BATCHED) * max(parts, (x.shape[1] + 1) // 2)


def _is_prepared(call: Call) -> bool:
    """By a launch of its own. Else each program would work it out, between its products."""
    return call.norm_weight is not None or call.x_addend is not None


def _tile(schedule: Schedule, tokens: int, call: Call, gpu: Gpu) -> Tile:
    weight, side, rows = call.weight, call.side_weight, schedule.rows
    tiles, K = -(-len(weight) // rows), weight.shape[1]
    depth = min(schedule.depth, BLOCK) if weight.dtype == FP8 else schedule.depth
    may_cut = not (_is_prepared(call) or call.activation) and side is None
    parts = min(max(schedule.programs // tiles, 1), _MOST_PARTS) if may_cut else 1
    span = -(-K // (parts * depth)) * depth
    # All programs should run at once: the last few alone could not keep the memory busy.
    room = gpu.shared_bytes // -(-tiles * parts // gpu.processors) - _RESERVED_BYTES
    stage = depth * (rows * (weight if side is None else side).itemsize + tokens * call.x.itemsize)
    stages = min(schedule.stages, max(room // stage, _LEAST_STAGES))
    return Tile(rows, tokens, depth, stages, -(-K // span), span)


def _plan(gpu: Gpu, call: Call) -> Plan:
    check(call, gpu, MOST_BATCHED)
    assert call.workspace is not None, "`fused_linear` allocates one"
    size = workspace_size(call.x, call.weight)
    check_workspace(call.workspace, size, call.x.device, "linear.new_workspace")
    known = kernel_arguments(call) | dict(IS_PREPARED=_is_prepared(call), COLUMNS=_SUMMED)
    T, N, K, rows = known["T"], known["N"], known["K"], len(call.weight)
    known["AT_ONCE"] = max(min(power_of_2(K), _NORMED), 64)
    ladder = BATCHED.for_matrix(rows, K, call.weight.dtype, gpu)

    def launches(tokens: int) -> list[Launch]:
        tile = _tile(schedule := ladder.at(tokens), tokens, call, gpu)
        tiles = -(-rows // tile.rows) - (-known["side_rows"] // tile.rows)
        light = schedule._replace(warps=4)
        steps = [(gdn_decode_batched_norm_kernel, light, T)] if _is_prepared(call) else []
        steps.append((gdn_decode_batched_product_kernel, schedule, tiles * tile.parts if T else 0))
        if tile.parts > 1:
            steps.append((gdn_decode_batched_sum_kernel, light, T * -(-N // _SUMMED)))
        own = dict(TILE=tile, PARTS=tile.parts, DEPENDENT_LAUNCH=schedule.dependent_launch)
        return [Launch.of(*step, known | own) for step in steps]

    *before, chosen = launches(size_for(T, TOKENS))
    every = [launch for tokens in TOKENS for launch in launches(tokens)]
    return Plan(chosen, every, before, compiles_slowly=True)


launcher = Launcher(
    "batched_fused_linear",
    gdn_decode_batched_product_kernel,
    Call,
    _plan,
    on_cpu,
    written=("out", "side_out", "workspace"),
    before=(gdn_decode_batched_norm_kernel,),
)
