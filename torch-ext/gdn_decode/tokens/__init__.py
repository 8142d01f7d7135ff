"""Several tokens of each request, with a state kept after each."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from .. import layout
from ..delta_rule.layout import check_state
from ..delta_rule.schedule import Schedule, Shape, tiling
from ..launch import Launch, Launcher, Plan
from ..layout import UnsupportedError
from ..schedule import Gpu, Variant
from . import reference, schedules
from .kernel import gdn_decode_tokens_kernel

MAX_TOKENS = 16  # columns of the slot table


class _Call(NamedTuple):
    A_log: Tensor
    a: Tensor
    b: Tensor
    dt_bias: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    state: Tensor
    out: Tensor
    table: Tensor
    starts: Tensor  # if `ragged`
    accepted: Tensor  # if `has_accepted`
    scale: float
    beta_scale: float
    ragged: bool
    has_accepted: bool
    l2_norm: bool
    first_slot: int


def _token_stride(name: str, tensor: Tensor) -> int:
    """Of [B, T, ...] taken as B * T tokens."""
    B, T = tensor.shape[:2]
    if B > 1 and T > 1 and tensor.stride(0) != T * tensor.stride(1):
        raise UnsupportedError(
            f"`{name}`: expected all {B} * {T} tokens evenly spaced, got strides {tensor.stride()}"
        )
    return tensor.stride(0 if T == 1 and B > 1 else 1)


def _check_tokens(call: _Call) -> Shape:
    q, k, v, state, device = call.q, call.k, call.v, call.state, call.state.device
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
    check_state("initial_state", pool, call.first_slot)
    layout.expect("A_log", call.A_log, {"HV": HV}, device, dense_from=0)
    layout.expect("dt_bias", call.dt_bias, {"HV": HV}, device, dense_from=0)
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


def _plan(gpu: Gpu, call: _Call) -> Plan:
    state, table, starts, accepted = call.state, call.table, call.starts, call.accepted
    shape = _check_tokens(call)
    (B, T), device = call.k.shape[:2], state.device
    requests = B
    if call.ragged:
        layout.expect(
            "cu_seqlens", starts, {"N + 1": None}, device, dense_from=1, dtypes=layout.INTEGERS
        )
        if B != 1 or len(starts) < 1 + (T > 0):
            raise ValueError(
                "`cu_seqlens`: expected N + 1 offsets into inputs of shape [1, T, ...], "
                f"got {len(starts)} offsets and shape {list(call.k.shape)}"
            )
        requests = len(starts) - 1
    width = _check_table(table, requests, device)
    if call.has_accepted:
        layout.check_per_row("num_accepted_tokens", accepted, requests, device, may_be_longer=True)
    strides = {f"{name}_stride": _token_stride(name, getattr(call, name)) for name in "qkv"}
    strides |= {f"{name}_stride": _gate_stride(name, getattr(call, name), call.v) for name in "ab"}

    def launch(variant: Variant, schedule: Schedule) -> Launch:
        chunk, band, bands = tiling(shape, gpu, schedule)
        arguments = dict(
            strides,
            state_stride=state.stride(0),
            table_stride=table.stride(0),
            column_stride=table.stride(-1),
            starts_stride=starts.stride(0),
            accepted_stride=accepted.stride(0),
            width=width,
            length=0 if call.ragged else T,
            tokens=B * T,
            requests=requests,
            has_accepted=int(call.has_accepted),
            first_slot=call.first_slot,
            slots=len(state),
            H=shape.H,
            HV=shape.HV,
            K=shape.K,
            V=shape.V,
            L2_NORM=bool(call.l2_norm),
            CHUNK=chunk,
            BAND=band,
            BANDS=bands,
            OUT_BANDS=triton.next_power_of_2(bands),
            DEPENDENT_LAUNCH=schedule.dependent_launch,
            MOSTLY_SINGLE=variant is schedules.SINGLE,
        )
        programs = requests * shape.HV * triton.cdiv(shape.V, bands * band)
        return Launch(schedule, programs if T else 0, arguments)

    chosen = schedules.variant_for(requests, B * T)
    return Plan(
        launch(chosen, chosen.schedules(shape, gpu).at(requests * shape.HV)),
        [launch(other, s) for other in chosen.group for s in other.schedules(shape, gpu).values],
    )


def _on_cpu(call: _Call) -> None:
    exact, _state = reference.fused_sigmoid_gating_delta_rule_update(
        **{name: getattr(call, name) for name in ("A_log", "a", "b", "dt_bias", "q", "k", "v")},
        scale=call.scale,
        initial_state=call.state,
        cu_seqlens=call.starts if call.ragged else None,
        ssm_state_indices=call.table,
        num_accepted_tokens=call.accepted if call.has_accepted else None,
        use_qk_l2norm_in_kernel=call.l2_norm,
        beta_scale=call.beta_scale,
        first_slot=call.first_slot,
    )
    call.out.copy_(exact)


launcher = Launcher(
    "tokens_decode", gdn_decode_tokens_kernel, _Call, _plan, _on_cpu, ("state", "out")
)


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
            there are B requests of T tokens. Tokens outside every request get zero output.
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
    tensors = A_log, a, b, dt_bias, q, k, v, initial_state, out, ssm_state_indices
    # The table stands in for what is absent, unread, so that all modes share one compile.
    starts = ssm_state_indices if cu_seqlens is None else cu_seqlens
    accepted = ssm_state_indices if num_accepted_tokens is None else num_accepted_tokens
    floats = float(max(k.shape[-1], 1) ** -0.5 if scale is None else scale), float(beta_scale)
    given = cu_seqlens is not None, num_accepted_tokens is not None
    launcher(
        _Call(*tensors, starts, accepted, *floats, *given, use_qk_l2norm_in_kernel, first_slot)
    )
    return out, initial_state
