"""A mixture-of-experts layer for a few tokens, in three launches."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ..launch import Launch, Launcher, Plan
from ..layout import row_stride
from ..schedule import Gpu, padded
from . import reference
from .call import MOST_CHOSEN, Call, check, scratch_of
from .down import gdn_decode_moe_down_kernel
from .experts import Experts, orders, with_expert_axis
from .matrix import matrix_of
from .router import gdn_decode_moe_router_kernel
from .schedules import EXPERTS, Schedule, Shape, down_chunk, down_rows_in
from .up import gdn_decode_moe_up_kernel

_LOGITS = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
_ROUTER_CHUNK = 4096  # columns, at most
_MOST_FETCHED = 4 << 20  # bytes of a matrix: about what memory delivers while the router runs


def _fetched(weight: Tensor | None, programs: int) -> int:
    """The bytes that each program asks for."""
    if weight is None or not weight.is_contiguous() or weight.data_ptr() % 16:
        return 0
    return min(weight.nbytes, _MOST_FETCHED) // programs // 16 * 16


def _arguments(call: Call, shape: Shape) -> dict[str, Any]:
    """Those that no schedule changes. Each kernel takes the ones that it names."""

    def layouts(prefix: str, experts: Experts) -> dict[str, Any]:
        return {
            f"{prefix}W13": matrix_of(experts.w13, experts.w13_scale, experts.w13_bias),
            f"{prefix}W2": matrix_of(experts.w2, experts.w2_scale, experts.w2_bias),
            f"{prefix}ORDER": orders(experts.w2.shape[2])[experts.gate_up],
        }

    return dict(
        T=len(call.x),
        x_stride=row_stride(call.x),
        logits_stride=row_stride(call.router_logits),
        padding_stride=row_stride(call.is_padding),
        out_stride=row_stride(call.out),
        shared_out_stride=row_stride(call.shared_out),
        E=shape.E,
        C=shape.C,
        TOP=shape.top,
        ROUTER_STRIDE=row_stride(call.router_weight),
        IS_GATED=call.shared_gate is not None,
        SCRATCH=scratch_of(call.experts, call.shared, shape.top),
        LOGIT=_LOGITS[reference.logits_dtype(call.x, call.router_weight, call.router_logits)],
        ACTIVATION=call.activation,
        **layouts("", call.experts),
        **layouts("SHARED_", call.shared or call.experts),
    )


def _plan(gpu: Gpu, call: Call) -> Plan:
    shape = check(call, gpu)
    known, T = _arguments(call, shape), len(call.x)

    def launch(kernel: Any, schedule: Schedule, programs: int, **more: Any) -> Launch:
        every = known | more | dict(DEPENDENT_LAUNCH=schedule.dependent_launch)
        return Launch.of(kernel, schedule, T * programs, every)

    def router(schedule: Schedule) -> Launch:
        rows = 256 if gpu.interpreted else 2
        tiles = -(-shape.E // rows)
        weights = call.router_weight, call.shared_w13, call.shared_w2
        fetched = tuple(_fetched(w, tiles) if schedule.dependent_launch else 0 for w in weights)
        more = dict(ROWS=rows, CHUNK=min(padded(shape.C), _ROUTER_CHUNK), FETCHED=fetched)
        schedule = schedule._replace(warps=4, registers=schedule.registers and 64)
        return launch(gdn_decode_moe_router_kernel, schedule, tiles + known["IS_GATED"], **more)

    def up(schedule: Schedule) -> Launch:
        tiles = -(-shape.inner // schedule.units)
        slots = shape.top - (-shape.shared // (tiles * schedule.units))
        more = dict(SLOTS=slots, UNITS=schedule.units, CHUNK=min(padded(shape.C), schedule.chunk))
        return launch(gdn_decode_moe_up_kernel, schedule, tiles * slots, **more)

    def down(schedule: Schedule) -> Launch:
        # A schedule borrowed from wider experts must still give each thread a load of 16 bytes.
        rows = max(schedule.rows, down_rows_in(schedule.down_warps * gpu.warp_size, shape))
        more = dict(ROWS=rows, CHUNK=down_chunk(shape), EARLY=min(schedule.early, shape.top))
        schedule = schedule._replace(warps=schedule.down_warps, registers=schedule.down_registers)
        return launch(gdn_decode_moe_down_kernel, schedule, -(-shape.C // rows), **more)

    ladder = EXPERTS.schedules(shape, gpu)
    every = [kernel(schedule) for schedule in ladder.values for kernel in (router, up, down)]
    return Plan(down(ladder.at(T)), every, [router(ladder.at(T)), up(ladder.at(T))])


def _on_cpu(call: Call) -> None:
    names = ["top_k", "router_weight", "router_bias", "router_logits", "activation", "shared"]
    names += ["shared_gate", "out", "shared_out", "is_padding"]
    reference.moe_decode(call.x, call.experts, **{name: getattr(call, name) for name in names})


launcher = Launcher(
    "moe_decode",
    gdn_decode_moe_down_kernel,
    Call,
    _plan,
    _on_cpu,
    written=("out", "shared_out", "workspace"),
    before=(gdn_decode_moe_router_kernel, gdn_decode_moe_up_kernel),
)


def moe_decode(
    x: Tensor,
    experts: Experts,
    *,
    top_k: int,
    router_weight: Tensor | None = None,
    router_bias: Tensor | None = None,
    router_logits: Tensor | None = None,
    activation: str = "silu",
    shared: Experts | None = None,
    shared_gate: Tensor | None = None,
    out: Tensor | None = None,
    shared_out: Tensor | None = None,
    workspace: Tensor | None = None,
    is_padding: Tensor | None = None,
) -> Tensor:
    """Each token's `top_k` experts, weighted by the softmax of their logits, and a shared expert.

    Every token reads its experts' weights, so past about 16 tokens a grouped product is faster.
    Activations stay in fp32, also with FP8 weights. The last axis of each tensor must be dense,
    apart from the scales'.

    Args:
        x: [T, C].
        experts: up to 1,024 of them.
        top_k: up to 16. Of equal logits, the lower index wins.
        router_weight: [E, C]. Its logits are rounded to the dtype that `linear` would give them.
        router_bias: [E].
        router_logits: [T, E], in place of those two.
        activation: "silu" is silu(gate) * up. "swiglu_oai" caps gate at 7, clamps up to 7 either
            way, and takes (up + 1) * gate * sigmoid(1.702 * gate).
        shared: one expert that every token gets, with any inner size, dtype and order.
        shared_gate: [C] or [1, C]. The shared expert is weighted by sigmoid(shared_gate . x).
        out: [T, C]. None allocates one like `x`.
        shared_out: [T, C], for the shared expert's part. None adds that to `out`.
        workspace: from `new_workspace`; its contents do not matter. None allocates one.
        is_padding: [T]. Where it is not zero, no expert is chosen, and the outputs are zero.

    Returns:
        `out`.

    Raises:
        ValueError: for a shape, dtype or layout that is not supported, such as MXFP4.
    """
    experts = with_expert_axis(experts)
    shared = None if shared is None else with_expert_axis(shared)
    if shared_gate is not None and shared_gate.ndim == 2:
        shared_gate = shared_gate.squeeze(0)
    out = x.new_empty(x.shape) if out is None else out
    if workspace is None:
        workspace = new_workspace(x, experts, top_k=top_k, shared=shared)
    weights = *experts[:6], *((None,) * 6 if shared is None else shared[:6])
    routing = router_weight, router_bias, router_logits, shared_gate, is_padding
    options = top_k, activation, experts.gate_up, "" if shared is None else shared.gate_up
    fields: tuple[Any, ...] = x, *weights, *routing, out, shared_out, workspace, *options
    launcher(Call(*fields))
    return out


def new_workspace(
    x: Tensor, experts: Experts, *, top_k: int, shared: Experts | None = None
) -> Tensor:
    """For calls with up to as many tokens."""
    size = scratch_of(with_expert_axis(experts), shared, min(top_k, MOST_CHOSEN)).size
    return x.new_empty(x.shape[:-1].numel() * size, dtype=torch.float32)
