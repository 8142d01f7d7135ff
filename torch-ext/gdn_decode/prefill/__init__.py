"""A layer's whole prefill in three launches."""

from typing import Any, NamedTuple

from torch import Tensor

from .. import layout
from ..delta_rule.layout import check_conv, check_packed_row, check_state
from ..launch import Launch, Launcher, Plan, plan_from
from ..layout import INTEGERS, UnsupportedError
from ..schedule import Gpu, power_of_2
from . import reference, schedules
from .chunks import most_chunks, scratch_for
from .conv import gdn_decode_prefill_conv_kernel
from .scan import gdn_decode_prefill_scan_kernel
from .schedules import Schedule
from .solve import gdn_decode_prefill_solve_kernel

MOST_TOKENS = 2**24

_PER_CHUNK = Schedule(64, 4, 1)  # for the first two launches
# One long prompt that would leave half of the GPU idle is split in two: see scan.py.
_LEAD_PERCENT, _FEWEST_SPLIT_TOKENS = 70, 512


class _Call(NamedTuple):
    mixed_qkv: Tensor
    a: Tensor
    b: Tensor
    A_log: Tensor
    dt_bias: Tensor
    state: Tensor
    out: Tensor
    indices: Tensor
    cu_seqlens: Tensor
    has_initial_state: Tensor
    conv_state: Tensor
    conv_weight: Tensor
    conv_bias: Tensor | None
    checkpoint_offsets: Tensor
    checkpoint_indices: Tensor
    workspace: Tensor
    scale: float
    first_slot: int
    has_checkpoints: bool


def _check_sequences(call: _Call) -> int:
    """Return their number."""
    device = call.state.device
    N = layout.check_starts(call.cu_seqlens, device)
    for name in ("indices", "has_initial_state", "checkpoint_offsets", "checkpoint_indices"):
        dtypes = layout.FLAGS if name == "has_initial_state" else INTEGERS
        layout.expect(name, getattr(call, name), {"N": N}, device, dense_from=1, dtypes=dtypes)
    return N


def _check_workspace(workspace: Tensor, like: Tensor, size: int) -> None:
    sizes: dict[str, int | None] = {"size": None}
    layout.expect("workspace", workspace, sizes, like.device, dense_from=0, dtypes=(like.dtype,))
    if len(workspace) < size or workspace.data_ptr() % 4:
        raise ValueError(
            f"`workspace`: expected at least {size} elements, on a 4-byte boundary, got "
            f"{len(workspace)}. `gdn_decode.prefill.new_workspace` makes one"
        )


def _plan(gpu: Gpu, call: _Call) -> Plan:
    qkv, state = call.mixed_qkv, call.state
    HV, V, K = check_state("state", state, call.first_slot)
    shape = check_packed_row(qkv, call.a, call.b, call.A_log, call.dt_bias, state)
    (T, D), N = qkv.shape, _check_sequences(call)
    if max(T, N) > MOST_TOKENS:
        raise UnsupportedError(f"`mixed_qkv`: expected at most {MOST_TOKENS} rows, got {T}")
    layout.check_out(call.out, {"T": T, "HV": HV, "V": V}, state.device)
    width = check_conv(call.conv_state, call.conv_weight, call.conv_bias, state, D)
    scratch = scratch_for(shape.H, HV, K, V, qkv.dtype)
    _check_workspace(call.workspace, qkv, T * scratch.row)
    ladder = schedules.PREFILL.schedules(shape, gpu)
    known = dict(
        starts_stride=call.cu_seqlens.stride(0),
        offsets_stride=call.checkpoint_offsets.stride(0),
        checkpoints_stride=call.checkpoint_indices.stride(0),
        has_checkpoints=int(call.has_checkpoints),
        tokens=T,
        sequences=N,
        qkv_stride=qkv.stride(0),
        a_stride=call.a.stride(0),
        b_stride=call.b.stride(0),
        state_stride=state.stride(0),
        out_stride=call.out.stride(0),
        history_stride=call.conv_state.stride(0),
        indices_stride=call.indices.stride(0),
        initial_stride=call.has_initial_state.stride(0),
        first_slot=call.first_slot,
        slots=len(state),
        H=shape.H,
        HV=HV,
        K=K,
        V=V,
        SCRATCH=tuple(scratch),
        WIDTH=width,
        HISTORY=call.conv_state.stride()[1:],
        WEIGHTS=call.conv_weight.stride(),
    )

    def launch(kernel: Any, schedule: Schedule, programs: int, **more: int) -> Launch:
        return Launch.of(kernel, schedule, programs, known | more)

    def scan(schedule: Schedule) -> Launch:
        rows = min(schedule.rows, scratch.V)
        programs = HV * -(-V // rows)  # of a sequence
        # Larger tiles than a 16-bit Qwen's would not fit in shared memory several times.
        stages = schedule.stages if scratch.K * qkv.itemsize <= 256 else 1
        more = {"ROWS": rows, "STAGES": stages, "CHANNELS": power_of_2(-(-D // programs))}
        has_lead = N == 1 and T >= _FEWEST_SPLIT_TOKENS and 2 * programs <= gpu.processors
        more["lead"], programs = _LEAD_PERCENT * has_lead, N * programs * (1 + has_lead)
        return launch(gdn_decode_prefill_scan_kernel, schedule, programs if T else 0, **more)

    chunks, run = most_chunks(T, N), 2 if gpu.interpreted else 8
    before = (
        launch(gdn_decode_prefill_conv_kernel, _PER_CHUNK, chunks * (2 * shape.H + HV), RUN=run),
        launch(gdn_decode_prefill_solve_kernel, _PER_CHUNK, chunks * HV),
    )
    return plan_from(ladder, N * HV, scan)._replace(before=before)


def _on_cpu(call: _Call) -> None:
    named = call._asdict()
    if not named.pop("has_checkpoints"):
        named["checkpoint_offsets"] = None
    reference.prefill_step(**named)


launcher = Launcher(
    "prefill_step",
    gdn_decode_prefill_scan_kernel,
    _Call,
    _plan,
    _on_cpu,
    written=("state", "out", "conv_state", "workspace"),
    before=(gdn_decode_prefill_conv_kernel, gdn_decode_prefill_solve_kernel),
)


def prefill_step(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    state: Tensor,
    out: Tensor,
    indices: Tensor,
    cu_seqlens: Tensor,
    *,
    has_initial_state: Tensor,
    conv_state: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
    first_slot: int = 1,
    workspace: Tensor | None = None,
) -> Tensor:
    """Run the conv with SiLU and the recurrence over N sequences, from and to their slots.

    The operands of matrix products are rounded to the dtype of `mixed_qkv`; the running state
    stays in fp32. The arguments that are not listed are `decode_step`'s.

    Args:
        mixed_qkv: [T, D], before the conv. It is not changed.
        out: [T, HV, V]. Rows outside `cu_seqlens` are left alone.
        indices: [N], each sequence's slot. An empty sequence changes nothing.
        cu_seqlens: [N + 1], ascending. Sequence n is rows cu_seqlens[n] to cu_seqlens[n + 1].
        has_initial_state: [N]. Where false, state and history start from zero, whatever the
            slot holds.
        checkpoint_offsets, checkpoint_indices: [N]. The state and the history after that many
            tokens of the sequence also go to that slot, which no sequence may use. Skipped where
            the offset is 0 or past the end, or the slot is padding.
        workspace: from `new_workspace`; its contents do not matter. None allocates one.

    Returns:
        `out`.

    Raises:
        ValueError: for a shape, dtype, stride or device that is not supported.
    """
    names = "`checkpoint_offsets` and `checkpoint_indices`"
    pair = layout.both_or_neither(names, checkpoint_offsets, checkpoint_indices)
    given = pair is not None
    checkpoints = pair or (indices, indices)  # stand-ins, so that one kernel serves both
    workspace = new_workspace(mixed_qkv, state) if workspace is None else workspace
    tensors = mixed_qkv, a, b, A_log, dt_bias, state, out, indices, cu_seqlens, has_initial_state
    conv = conv_state, conv_weight, conv_bias
    launcher(_Call(*tensors, *conv, *checkpoints, workspace, float(scale), first_slot, given))
    return out


def new_workspace(mixed_qkv: Tensor, state: Tensor) -> Tensor:
    """For calls with up to as many rows: about 1.5 times the size of `mixed_qkv`."""
    size = 0  # shapes that make no sense pass here, so that the checks can name the fault
    if mixed_qkv.ndim == 2 and state.ndim == 4 and state.shape[3]:
        (T, D), (_, HV, V, K) = mixed_qkv.shape, state.shape
        size = T * scratch_for(max(D - HV * V, 0) // (2 * K), HV, K, V, mixed_qkv.dtype).row
    return mixed_qkv.new_empty(size)
