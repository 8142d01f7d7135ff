"""Several tokens of each request, with a state kept after each: the kernel and its launcher."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import layout, reference
from .launch import OP_NAMESPACE, Launch, Launcher, Plan
from .layout import Shape, UnsupportedError
from .recurrence import (
    await_previous_kernel,
    delta_update,
    gates,
    is_live,
    load_chunks,
    locate,
    qk_factors,
    store_chunks,
)
from .schedule import Gpu, Ladder, Schedule, climb, tiling, tokens_ladder

MAX_TOKENS = 16  # columns of the slot table


@triton.jit
def _load_token(
    pointers: tl.tuple,
    strides: tl.tuple,
    token: tl.tensor,
    wanted: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    BANDS: tl.constexpr,
) -> tl.tuple:
    """(q, k, v by band, a, b)"""
    BAND: tl.constexpr = rows.shape[0]
    a = tl.load(pointers[3] + token * strides[3], wanted)
    b = tl.load(pointers[4] + token * strides[4], wanted)
    q = load_chunks(pointers[0] + token * strides[0], wanted, columns, K)
    k = load_chunks(pointers[1] + token * strides[1], wanted, columns, K)
    v_ptr = pointers[2] + token * strides[2] + rows
    v: tl.tuple = ()
    for i in tl.static_range(BANDS):
        v += (tl.load(v_ptr + i * BAND, wanted & (rows + i * BAND < V)).to(tl.float32),)
    return q, k, v, a, b


@triton.jit(
    do_not_specialize=[
        *("A_log_ptr", "a_ptr", "b_ptr", "dt_bias_ptr", "v_ptr", "out_ptr", "table_ptr"),
        *("starts_ptr", "accepted_ptr", "a_stride", "b_stride", "v_stride", "table_stride"),
        *("column_stride", "starts_stride", "accepted_stride", "width", "length", "tokens"),
        *("requests", "has_accepted", "first_slot", "slots"),
    ]
)
def gdn_decode_tokens_kernel(
    A_log_ptr: tl.tensor,
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    state_ptr: tl.tensor,
    out_ptr: tl.tensor,
    table_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    accepted_ptr: tl.tensor,
    scale: tl.float32,
    beta_scale: tl.float32,
    a_stride: tl.int64,
    b_stride: tl.int64,
    q_stride: tl.int64,
    k_stride: tl.int64,
    v_stride: tl.int64,
    state_stride: tl.int64,
    table_stride: tl.int64,
    column_stride: tl.int64,
    starts_stride: tl.int64,
    accepted_stride: tl.int64,
    width: tl.int32,
    length: tl.int32,
    tokens: tl.int32,
    requests: tl.int32,
    has_accepted: tl.int32,
    first_slot: tl.int64,
    slots: tl.int64,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    L2_NORM: tl.constexpr,
    MAX_WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    BAND: tl.constexpr,
    BANDS: tl.constexpr,
    OUT_BANDS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """S = state[table[n, accepted[n] - 1]]; then for each token t of request n:
    S <- decay S + beta (v - decay S k) k^T;  out = S q;  state[table[n, t]] = S

    q, k [tokens, H, K]    v, out [tokens, HV, V]    a, b [tokens, HV]    A_log, dt_bias [HV]
    state [slots, HV, V, K]    table [N, width]    starts [N + 1]    accepted [N]

    A program keeps BANDS bands of one head in registers, in fp32, and loads one token ahead.
    Each request has `length` tokens or, if that is 0, those from starts[n] to starts[n + 1].
    The modes are run-time values, so that a host's warm-up compiles them all.
    """
    request, head, first_row = locate(HV, V, BANDS * BAND)
    key_head = head // (HV // H)
    rows = first_row + tl.arange(0, BAND)[:, None]
    columns = tl.broadcast_to(tl.arange(0, CHUNK)[None, :], (BAND, CHUNK))
    out_bands = tl.arange(0, OUT_BANDS)[None, :]
    out_rows = rows + out_bands * BAND
    out_mask = (out_bands < BANDS) & (out_rows < V)
    out_ptr += head * V + out_rows
    state_ptr += (head * V + rows) * K
    table_ptr += request * table_stride
    starts_ptr += request * starts_stride
    pointers: tl.tuple = q_ptr + key_head * K, k_ptr + key_head * K, v_ptr + head * V
    pointers += (a_ptr + head, b_ptr + head)
    strides = q_stride, k_stride, v_stride, a_stride, b_stride

    if DEPENDENT_LAUNCH:
        await_previous_kernel()
    # The whole row of the table comes with the count, not one round trip after it.
    places = tl.arange(0, MAX_WIDTH)
    row = tl.load(table_ptr + places * column_stride, places < width, other=-1).to(tl.int64)
    accepted = tl.load(accepted_ptr + request * accepted_stride, has_accepted != 0, other=1)
    start = tl.load(starts_ptr, length == 0, other=0) + request * length
    end = tl.load(starts_ptr + starts_stride, length == 0, other=0) + (request + 1) * length
    A_log, dt_bias = tl.load(A_log_ptr + head), tl.load(dt_bias_ptr + head)
    start, end = tl.maximum(start, 0), tl.minimum(end, tokens)
    source = tl.max(tl.where(places == accepted - 1, row, -1))
    live = tl.where(is_live(source, first_slot, slots) & (start < end), True, False)

    state: tl.tuple = ()
    for i in tl.static_range(BANDS):
        band_ptr = state_ptr + source * state_stride + i * BAND * K
        band = load_chunks(band_ptr, live & (rows + i * BAND < V), columns, K)
        exact: tl.tuple = ()
        for j in tl.static_range(len(band)):
            exact += (band[j].to(tl.float32),)
        state += (exact,)
    q, k, v, a, b = _load_token(pointers, strides, start, live, rows, columns, K, V, BANDS)
    target = tl.load(table_ptr).to(tl.int64)

    token = start
    while live & (token < end):
        keeps = is_live(target, first_slot, slots)
        target_ptr = state_ptr + target * state_stride
        more = tl.where(token + 1 < end, True, False)
        ahead = _load_token(pointers, strides, token + 1, more, rows, columns, K, V, BANDS)
        column = tl.minimum(token + 1 - start, width - 1)
        target = tl.load(table_ptr + column * column_stride).to(tl.int64)

        g, beta = gates(a, b, A_log, dt_bias)
        factors = qk_factors(q, k, scale, L2_NORM)
        out = tl.zeros((BAND, OUT_BANDS), tl.float32)
        updated: tl.tuple = ()
        next_v: tl.tuple = ()
        for i in tl.static_range(BANDS):
            new, band_out = delta_update(state[i], q, k, v[i], factors, g, beta * beta_scale)
            store_chunks(target_ptr + i * BAND * K, keeps & (rows + i * BAND < V), columns, K, new)
            out = tl.where(out_bands == i, band_out, out)
            updated += (new,)
            # Meeting `band_out` gives v its layout; otherwise Triton converts it in every round.
            next_v += (tl.where(more, ahead[2][i], band_out),)
        tl.store(out_ptr + token * HV * V, out, out_mask)
        state, q, k, v, a, b = updated, ahead[0], ahead[1], next_v, ahead[3], ahead[4]
        token += 1

    # Zeros for a skipped request's tokens, and for any that follow the last request.
    end = tl.where(request == requests - 1, tokens, end)
    while token < end:
        tl.store(out_ptr + token * HV * V, 0.0, out_mask)
        token += 1


def _token_stride(name: str, tensor: Tensor) -> int:
    """Of [B, T, ...] taken as B * T tokens."""
    B, T = tensor.shape[:2]
    if B > 1 and T > 1 and tensor.stride(0) != T * tensor.stride(1):
        raise UnsupportedError(
            f"`{name}`: expected all {B} * {T} tokens evenly spaced, got strides {tensor.stride()}"
        )
    return tensor.stride(0 if T == 1 and B > 1 else 1)


def _check_tokens(
    A_log: Tensor, dt_bias: Tensor, q: Tensor, k: Tensor, v: Tensor, state: Tensor, first_slot: int
) -> Shape:
    device = state.device
    layout.expect("k", k, dict.fromkeys(("B", "T", "H", "K")), device, dense_from=2)
    B, T, H, K = k.shape
    layout.expect("q", q, {"B": B, "T": T, "H": H, "K": K}, device, dense_from=2)
    layout.expect("v", v, {"B": B, "T": T, "HV": None, "V": None}, device, dense_from=2)
    HV, V = v.shape[2:]
    if H < 1 or HV % H:
        raise ValueError(f"`k`: expected a number of heads that divides `v`'s {HV}, got {H}")
    pool = reference.as_pool(state, HV, V, K)
    layout.expect(
        "initial_state", pool, {"slots": None, "HV": HV, "V": V, "K": K}, device, dense_from=1
    )
    layout.check_state("initial_state", pool, first_slot)
    layout.expect("A_log", A_log, {"HV": HV}, device, dense_from=0)
    layout.expect("dt_bias", dt_bias, {"HV": HV}, device, dense_from=0)
    return Shape(H, HV, K, V, state.dtype)


def _gate_stride(name: str, gate: Tensor, v: Tensor) -> int:
    B, T, HV, _ = v.shape
    if gate.ndim == 3:
        layout.expect(name, gate, {"B": B, "T": T, "HV": HV}, v.device, dense_from=2)
        return _token_stride(name, gate)
    # vLLM up to 0.27 passes the whole batch's gates with only the speculative tokens.
    used = gate[: B * T] if gate.ndim else gate
    layout.expect(name, used, {"B*T": B * T, "HV": HV}, v.device, dense_from=1)
    return gate.stride(0)


def _check_table(table: Tensor, requests: int, device: torch.device) -> int:
    """Return its width."""
    if table.ndim != 2:
        layout.check_per_row("ssm_state_indices", table, requests, device, may_be_longer=True)
        return 1
    if not 1 <= (width := table.shape[1]) <= MAX_TOKENS:
        raise UnsupportedError(
            f"`ssm_state_indices`: expected 1 to {MAX_TOKENS} slots a request, got {width}"
        )
    layout.check_per_row("ssm_state_indices", table[:, 0], requests, device, may_be_longer=True)
    return width


def _plan(
    gpu: Gpu,
    A_log: Tensor,
    a: Tensor,
    b: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor,
    out: Tensor,
    table: Tensor,
    starts: Tensor,
    accepted: Tensor,
    ragged: bool,
    has_accepted: bool,
    l2_norm: bool,
    first_slot: int,
    ladder: Ladder | None = None,
) -> Plan:
    shape = _check_tokens(A_log, dt_bias, q, k, v, state, first_slot)
    (B, T), device = k.shape[:2], state.device
    requests = B
    if ragged:
        layout.expect(
            "cu_seqlens", starts, {"N + 1": None}, device, dense_from=1, dtypes=layout.INTEGERS
        )
        if B != 1 or len(starts) < 1 + (T > 0):
            raise ValueError(
                "`cu_seqlens`: expected N + 1 offsets into inputs of shape [1, T, ...], "
                f"got {len(starts)} offsets and shape {list(k.shape)}"
            )
        requests = len(starts) - 1
    width = _check_table(table, requests, device)
    if has_accepted:
        layout.check_per_row("num_accepted_tokens", accepted, requests, device, may_be_longer=True)
    strides = {f"{name}_stride": _token_stride(name, x) for name, x in dict(q=q, k=k, v=v).items()}
    strides |= {f"{name}_stride": _gate_stride(name, x, v) for name, x in dict(a=a, b=b).items()}

    def launch(schedule: Schedule) -> Launch:
        chunk, band, bands = tiling(shape, gpu, schedule)
        arguments = dict(
            strides,
            state_stride=state.stride(0),
            table_stride=table.stride(0),
            column_stride=table.stride(-1),
            starts_stride=starts.stride(0),
            accepted_stride=accepted.stride(0),
            width=width,
            length=0 if ragged else T,
            tokens=B * T,
            requests=requests,
            has_accepted=int(has_accepted),
            first_slot=first_slot,
            slots=len(state),
            H=shape.H,
            HV=shape.HV,
            K=shape.K,
            V=shape.V,
            L2_NORM=bool(l2_norm),
            MAX_WIDTH=MAX_TOKENS,
            CHUNK=chunk,
            BAND=band,
            BANDS=bands,
            OUT_BANDS=triton.next_power_of_2(bands),
            DEPENDENT_LAUNCH=schedule.dependent_launch,
        )
        programs = requests * shape.HV * triton.cdiv(shape.V, bands * band)
        return Launch(schedule, programs if T else 0, arguments)

    ladder = ladder or tokens_ladder(shape, gpu)
    chosen = climb(ladder, requests * shape.HV)
    return Plan(launch(chosen), [launch(schedule) for _, schedule in ladder])


def _on_cpu(
    tensors: list[Tensor],
    scale: float,
    beta_scale: float,
    ragged: bool,
    has_accepted: bool,
    l2_norm: bool,
    first_slot: int,
    *_: object,
) -> None:
    A_log, a, b, dt_bias, q, k, v, state, out, table, starts, accepted = tensors
    exact, _state = reference.fused_sigmoid_gating_delta_rule_update(
        *(A_log, a, b, dt_bias, q, k, v),
        scale=scale,
        initial_state=state,
        cu_seqlens=starts if ragged else None,
        ssm_state_indices=table,
        num_accepted_tokens=accepted if has_accepted else None,
        use_qk_l2norm_in_kernel=l2_norm,
        beta_scale=beta_scale,
        first_slot=first_slot,
    )
    out.copy_(exact)


launcher = Launcher(gdn_decode_tokens_kernel, _plan, _on_cpu)


@torch.library.custom_op(f"{OP_NAMESPACE}::tokens_decode", mutates_args=("state", "out"))
def _op(
    inputs: list[Tensor],
    state: Tensor,
    out: Tensor,
    per_request: list[Tensor],
    floats: list[float],
    flags: list[bool],
    first_slot: int,
) -> None:
    launcher((*inputs, state, out, *per_request), floats, (*flags, first_slot))


def fused_sigmoid_gating_delta_rule_update(
    A_log: Tensor,
    a: Tensor,
    b: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: float = 1.0,
    threshold: float = 20.0,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    inplace_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    is_kda: bool = False,
    beta_scale: float = 1.0,
    *,
    first_slot: int = 1,
) -> tuple[Tensor, Tensor]:
    """Advance each request by its tokens, and store the state after each one.

    Request n starts from slot `ssm_state_indices[n, num_accepted_tokens[n] - 1]`. The state after
    its token t goes to `ssm_state_indices[n, t]`, or to the last column if there is no column t.
    A padded destination is not written. If the start slot is padding, or the accepted count
    names no column, the request gets zero output and changes nothing.

    Args:
        a, b: [B * T, HV] or [B, T, HV].
        q, k: [B, T, H, K], and v: [B, T, HV, V]. Views of a packed row are read in place.
        beta, threshold: softplus's parameters. Only the defaults are supported.
        scale: multiplies q; K ** -0.5 by default.
        initial_state: [slots, HV, V, K], or [slots, >= HV * V * K]. Updated in place.
        cu_seqlens: [N + 1], where each request's tokens start; B must then be 1. Without it,
            there are B requests of T tokens.
        ssm_state_indices: [>= N, 1 to 16] or [>= N]. No two requests may share a live slot.
        num_accepted_tokens: [>= N]; all 1 by default.
        beta_scale: multiplies sigmoid(b).
        first_slot: a slot below this, or past the pool, is padding.

    Returns:
        (o, initial_state). `o` is new, with v's shape and q's dtype.

    Raises:
        ValueError: for a mode, shape, dtype, stride or device that is not supported.
    """
    if initial_state is None or ssm_state_indices is None:
        raise UnsupportedError(
            "`initial_state` and `ssm_state_indices`: expected a pool and its slots, got None"
        )
    if (beta, threshold, inplace_final_state, is_kda) != (1.0, 20.0, True, False):
        raise UnsupportedError(
            "expected `beta`=1, `threshold`=20, `inplace_final_state`=True and `is_kda`=False, "
            f"got {beta}, {threshold}, {inplace_final_state} and {is_kda}"
        )
    out = q.new_empty(v.shape)
    inputs = [A_log, a, b, dt_bias, q, k, v]
    flags = [cu_seqlens is not None, num_accepted_tokens is not None, use_qk_l2norm_in_kernel]
    # The table stands in for what is absent, unread, so that all modes share one compiled kernel.
    per_request = [
        ssm_state_indices,
        ssm_state_indices if cu_seqlens is None else cu_seqlens,
        ssm_state_indices if num_accepted_tokens is None else num_accepted_tokens,
    ]
    floats = [float(max(k.shape[-1], 1) ** -0.5 if scale is None else scale), float(beta_scale)]
    if torch.compiler.is_compiling():
        _op(inputs, initial_state, out, per_request, floats, flags, first_slot)
    else:
        launcher((*inputs, initial_state, out, *per_request), floats, (*flags, first_slot))
    return out, initial_state
