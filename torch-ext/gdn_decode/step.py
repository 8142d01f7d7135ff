"""A layer's whole decode step in one launch: the kernel and its launcher."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import layout, reference
from .conv import convolve, load_weights, load_window, shift_history
from .launch import OP_NAMESPACE, Launch, Launcher, Plan
from .layout import UnsupportedError
from .recurrence import (
    await_previous_kernel,
    delta_update,
    gates,
    is_live,
    load_chunks,
    locate,
    scalar_qk_factors,
    store_chunks,
)
from .schedule import Gpu, Schedule, chunk_width, step_schedule

CONV_WIDTHS = (2, 3, 4)
GATES = ("silu", "sigmoid")


@triton.jit
def _columns_of(x: tl.tensor) -> tl.tuple:
    """[CHUNK, N] -> its N columns in order, each as [1, CHUNK]. N is a power of two."""
    CHUNK: tl.constexpr = x.shape[0]
    N: tl.constexpr = x.shape[1]
    columns: tl.tuple = ()
    if N == 2:
        left, right = tl.split(x)
        columns += (left[None, :], right[None, :])
    else:
        even, odd = tl.split(tl.reshape(x, (CHUNK, N // 2, 2)))
        evens, odds = _columns_of(even), _columns_of(odd)
        for i in tl.static_range(N // 2):
            columns += (evens[i], odds[i])
    return columns


@triton.jit
def _as_chunks(q: tl.tensor, k: tl.tensor, K: tl.constexpr, CHUNK: tl.constexpr) -> tl.tuple:
    """Flat vectors -> (q's chunks, k's chunks). Joined, they cross between threads only once."""
    N: tl.constexpr = q.shape[0] // CHUNK
    both = tl.permute(tl.reshape(tl.join(q, k), (N, CHUNK, 2)), (1, 2, 0))
    chunks = _columns_of(tl.reshape(both, (CHUNK, 2 * N)))
    q_chunks: tl.tuple = ()
    k_chunks: tl.tuple = ()
    for i in tl.static_range((K + CHUNK - 1) // CHUNK):
        q_chunks += (chunks[i],)
        k_chunks += (chunks[N + i],)
    return q_chunks, k_chunks


@triton.jit(
    do_not_specialize=[
        *("a_ptr", "b_ptr", "A_log_ptr", "dt_bias_ptr", "out_ptr", "indices_ptr", "z_ptr"),
        *("norm_weight_ptr", "arrivals_ptr", "a_stride", "b_stride", "out_stride", "z_stride"),
        *("indices_stride", "first_slot", "slots"),
    ]
)
def gdn_decode_step_kernel(
    qkv_ptr: tl.tensor,
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    A_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    state_ptr: tl.tensor,
    out_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    history_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor | None,
    z_ptr: tl.tensor | None,
    norm_weight_ptr: tl.tensor | None,
    arrivals_ptr: tl.tensor | None,
    scale: tl.float32,
    norm_eps: tl.float32,
    qkv_stride: tl.int64,
    a_stride: tl.int64,
    b_stride: tl.int64,
    state_stride: tl.int64,
    out_stride: tl.int64,
    indices_stride: tl.int64,
    history_stride: tl.int64,
    z_stride: tl.int64,
    first_slot: tl.int64,
    slots: tl.int64,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    WIDTH: tl.constexpr,
    HISTORY: tl.constexpr,  # strides: (channel, tap)
    WEIGHTS: tl.constexpr,
    SILU_GATE: tl.constexpr,
    CHUNK: tl.constexpr,
    PADDED_K: tl.constexpr,
    ROWS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> None:
    """q, k, v = SiLU(conv(history, qkv));  history <- its newer entries, then qkv
    S <- decay S + beta (v - decay S k) k^T;  o = S q;  out = o / rms(o) * norm_weight * gate(z)

    qkv [B, D]    history [slots, D, >= WIDTH - 1]    weight [D, WIDTH]    bias [D]
    a, b [B, HV]  A_log, dt_bias [HV]    indices [B]  state [slots, HV, V, K]
    z, out [B, HV, V]    norm_weight [V]    arrivals [B, H]

    A program takes ROWS rows of a value head: all of them, if there is a norm. The programs of a
    key head all read its q and k history, so they count themselves in `arrivals`, and the last
    one shifts it. Nobody waits.
    """
    token, head, first_row = locate(HV, V, ROWS)
    SHARERS: tl.constexpr = HV // H * ((V + ROWS - 1) // ROWS)
    key_head = head // (HV // H)
    lanes, rows = tl.arange(0, PADDED_K), first_row + tl.arange(0, ROWS)
    columns = tl.arange(0, CHUNK)[None, :]
    # Each of these has an entry for q, k and v.
    channels = key_head * K + lanes, (H + key_head) * K + lanes, 2 * H * K + head * V + rows
    masks = lanes < K, lanes < K, rows < V
    inputs: tl.tuple = ()
    weights: tl.tuple = ()
    windows: tl.tuple = ()

    if DEPENDENT_LAUNCH and not PREFETCH:
        await_previous_kernel()
    slot = tl.load(indices_ptr + token * indices_stride).to(tl.int64)
    live = is_live(slot, first_slot, slots)
    state_ptr += slot * state_stride + (head * V + rows[:, None]) * K
    history_ptr += slot * history_stride
    if PREFETCH:
        state = load_chunks(state_ptr, live & (rows[:, None] < V), columns, K)
        await_previous_kernel()

    # First what does not wait for the slot's number.
    for i in tl.static_range(3):
        inputs += (tl.load(qkv_ptr + token * qkv_stride + channels[i], masks[i], other=0.0),)
        weights += (load_weights(weight_ptr, bias_ptr, channels[i], masks[i], WEIGHTS, WIDTH),)
    a = tl.load(a_ptr + token * a_stride + head)
    b = tl.load(b_ptr + token * b_stride + head)
    A_log, dt_bias = tl.load(A_log_ptr + head), tl.load(dt_bias_ptr + head)
    if z_ptr is not None:
        z = tl.load(z_ptr + token * z_stride + head * V + rows, rows < V)
        norm_weight = tl.load(norm_weight_ptr + rows, rows < V)
    for i in tl.static_range(3):
        windows += (
            load_window(history_ptr, channels[i], live & masks[i], inputs[i], HISTORY, WIDTH),
        )
    if not PREFETCH:
        state = load_chunks(state_ptr, live & (rows[:, None] < V), columns, K)

    out_ptr += token * out_stride + head * V + rows
    if live:
        g, beta = gates(a, b, A_log, dt_bias)
        q, k = convolve(windows[0], weights[0]), convolve(windows[1], weights[1])
        v = convolve(windows[2], weights[2])[:, None]
        factors = scalar_qk_factors(q, k, scale, True)
        # Past this barrier the q and k history has been used, not only asked for, by every
        # thread. So the count needs no fence.
        tl.debug_barrier()
        if SHARERS > 1:
            arrivals_ptr += token * H + key_head
            # One lane of a vector, as a scalar's result would be waited for at once.
            earlier = tl.atomic_add(arrivals_ptr + 0 * lanes, 1, lanes == 0, sem="relaxed")
        shift_history(history_ptr, channels[2], masks[2], windows[2], HISTORY)

        q_chunks, k_chunks = _as_chunks(q, k, K, CHUNK)
        updated, column = delta_update(state, q_chunks, k_chunks, v, factors, g, beta)
        store_chunks(state_ptr, rows[:, None] < V, columns, K, updated)
        out = tl.sum(column, axis=1)
        if z_ptr is not None:
            gate = tl.sigmoid(z.to(tl.float32))
            if SILU_GATE:
                gate *= z.to(tl.float32)
            gate *= norm_weight.to(tl.float32)
            out *= tl.rsqrt(tl.sum(out * out) / V + norm_eps) * gate
        tl.store(out_ptr, out, rows < V)

        last = True
        if SHARERS > 1:
            last = tl.sum(tl.where(lanes == 0, earlier, 0)) == SHARERS - 1
            tl.store(arrivals_ptr, 0, last)
        if last:
            for i in tl.static_range(2):
                shift_history(history_ptr, channels[i], masks[i], windows[i], HISTORY)
    else:
        tl.store(out_ptr, 0.0, rows < V)


def _check_conv(
    conv_state: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, channels: int
) -> int:
    """Return the conv's width."""
    device = state.device
    layout.expect("conv_weight", weight, {"D": channels, "width": None}, device, dense_from=2)
    if (width := weight.shape[1]) not in CONV_WIDTHS:
        raise UnsupportedError(f"`conv_weight`: expected a width of 2, 3 or 4, got {width}")
    sizes = {"slots": len(state), "D": channels, "history": None}
    layout.expect("conv_state", conv_state, sizes, device, dense_from=3)
    layout.expect_no_overlap("conv_state", conv_state)
    if conv_state.shape[2] < width - 1:
        raise ValueError(
            f"`conv_state`: expected a history of at least {width - 1} for width {width}, "
            f"got {conv_state.shape[2]}"
        )
    for name, strides in (
        ("conv_state", conv_state.stride()[1:]),
        ("conv_weight", weight.stride()),
    ):
        if (channels - 1) * strides[0] + (width - 1) * strides[1] >= 2**31:
            raise UnsupportedError(
                f"`{name}`: expected its channels within 2^31 elements, got strides {strides}"
            )
    if bias is not None:
        layout.expect("conv_bias", bias, {"D": channels}, device, dense_from=0)
    return width


def _plan(
    gpu: Gpu,
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    out: Tensor,
    indices: Tensor,
    conv_state: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    z: Tensor | None,
    norm_weight: Tensor | None,
    workspace: Tensor,
    gate: str,
    first_slot: int,
    prefetch_state: bool,
    schedule: Schedule | None = None,
) -> Plan:
    HV, V, K = layout.check_state("state", state, first_slot)
    shape = layout.check_packed_row(mixed_qkv, a, b, A_log, dt_bias, state)
    (B, channels), device = mixed_qkv.shape, state.device
    one = {"1": 1} if out.ndim == 4 else {}
    layout.check_out(out, {"B": B, **one, "HV": HV, "V": V}, device)
    layout.check_per_row("indices", indices, B, device)
    width = _check_conv(conv_state, conv_weight, conv_bias, state, channels)
    if gate not in GATES:
        raise UnsupportedError(f"`gate`: expected 'silu' or 'sigmoid', got {gate!r}")
    if z is not None and norm_weight is not None:
        layout.expect("z", z, {"B": B, "HV": HV, "V": V}, device, dense_from=1)
        layout.expect("norm_weight", norm_weight, {"V": V}, device, dense_from=0)
    elif z is not None or norm_weight is not None:
        raise ValueError("`z` and `norm_weight`: expected both or neither, got one of them")
    used = workspace[:B] if workspace.ndim else workspace
    sizes: dict[str, int | None] = {"B": B, "H": shape.H}
    layout.expect("workspace", used, sizes, device, dense_from=0, dtypes=(torch.int32,))

    schedule = schedule or step_schedule(shape, gpu, with_norm=z is not None)
    arguments = dict(
        qkv_stride=mixed_qkv.stride(0),
        a_stride=a.stride(0),
        b_stride=b.stride(0),
        state_stride=state.stride(0),
        out_stride=out.stride(0),
        indices_stride=indices.stride(0),
        history_stride=conv_state.stride(0),
        z_stride=0 if z is None else z.stride(0),
        first_slot=first_slot,
        slots=len(state),
        H=shape.H,
        HV=HV,
        K=K,
        V=V,
        WIDTH=width,
        HISTORY=conv_state.stride()[1:],
        WEIGHTS=conv_weight.stride(),
        SILU_GATE=gate == "silu",
        CHUNK=chunk_width(K, state.dtype, schedule),
        PADDED_K=triton.next_power_of_2(K),
        ROWS=schedule.rows,
        DEPENDENT_LAUNCH=schedule.dependent_launch,
        PREFETCH=schedule.prefetches(prefetch_state),
    )
    launch = Launch(schedule, B * HV * triton.cdiv(V, schedule.rows), arguments)
    return Plan(launch, [launch])


def _on_cpu(
    tensors: list, scale: float, norm_eps: float, gate: str, first_slot: int, *_: object
) -> None:
    names = ("conv_state", "conv_weight", "conv_bias", "z", "norm_weight")
    mixed_qkv, a, b, A_log, dt_bias, state, out, indices, *others, _workspace = tensors
    reference.decode_step(
        *(mixed_qkv, a, b, A_log, dt_bias, scale, state, out, indices),
        **dict(zip(names, others, strict=True)),
        norm_eps=norm_eps,
        gate=gate,
        first_slot=first_slot,
    )


launcher = Launcher(gdn_decode_step_kernel, _plan, _on_cpu)


@torch.library.custom_op(
    f"{OP_NAMESPACE}::decode_step", mutates_args=("state", "out", "conv_state", "workspace")
)
def _op(
    inputs: list[Tensor],
    state: Tensor,
    out: Tensor,
    indices: Tensor,
    conv_state: Tensor,
    weights: list[Tensor | None],
    workspace: Tensor,
    floats: list[float],
    gate: str,
    first_slot: int,
) -> None:
    tensors = (*inputs, state, out, indices, conv_state, *weights, workspace)
    launcher(tensors, floats, (gate, first_slot, False))


def decode_step(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    state: Tensor,
    out: Tensor,
    indices: Tensor,
    *,
    conv_state: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None = None,
    z: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    gate: str = "silu",
    first_slot: int = 1,
    prefetch_state: bool = False,
    workspace: Tensor | None = None,
) -> Tensor:
    """Run the conv update with SiLU, the recurrence and, given `z`, the gated RMSNorm.

    Nothing is rounded between the three, and q and k are always L2-normalised. The arguments
    that are not listed are the packed function's.

    Args:
        mixed_qkv: [B, D] with D = 2*H*K + HV*V, before the conv. It is not changed.
        out: [B, HV, V] or [B, 1, HV, V].
        conv_state: [slots, D, >= width - 1], with any strides. The first width - 1 entries are
            the history, oldest first, and are shifted in place.
        conv_weight: [D, width], for a width of 2 to 4.
        conv_bias: [D].
        z: [B, HV, V], the input of the norm's gate.
        norm_weight: [V], needed with `z`.
        gate: "silu" or "sigmoid".
        workspace: zeroed int32 [>= B, H], left zeroed. Calls that may run at the same time need
            one each. None allocates one, which costs a second launch.

    Returns:
        `out`.

    Raises:
        ValueError: for a shape, dtype, stride or device that is not supported.
    """
    if workspace is None:
        workspace = _new_workspace(mixed_qkv, state)
    floats = [float(scale), float(norm_eps)]
    if torch.compiler.is_compiling():
        inputs = [mixed_qkv, a, b, A_log, dt_bias]
        weights = [conv_weight, conv_bias, z, norm_weight]
        _op(inputs, state, out, indices, conv_state, weights, workspace, floats, gate, first_slot)
    else:
        tensors = (
            *(mixed_qkv, a, b, A_log, dt_bias, state, out, indices),
            *(conv_state, conv_weight, conv_bias, z, norm_weight, workspace),
        )
        launcher(tensors, floats, (gate, first_slot, prefetch_state))
    return out


def _new_workspace(mixed_qkv: Tensor, state: Tensor) -> Tensor:
    """Shapes that make no sense pass here, so that the checks can name the fault."""
    B, H = 0, 0
    if mixed_qkv.ndim == 2 and state.ndim == 4 and state.shape[3]:
        (B, channels), (_, HV, V, K) = mixed_qkv.shape, state.shape
        H = max(channels - HV * V, 0) // (2 * K)
    return torch.zeros((B, H), dtype=torch.int32, device=state.device)
