"""The recurrence as transformers calls it: the kernel and its launcher."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import layout, reference
from .launch import OP_NAMESPACE, Launch, Launcher, Plan, plan_from
from .layout import Shape
from .recurrence import await_previous_kernel, delta_and_output, locate, scalar_qk_factors
from .schedule import Gpu, chunk_width, ladder_for
from .tuning import Schedule

# The kernel's parameters `q_b`, `q_t` and so on are the strides along these axes.
_AXES = {"q": "bthd", "k": "bthd", "v": "bthd", "g": "bth", "beta": "bth"}


@triton.jit(
    do_not_specialize=[
        *(f"{name}_{part}" for name, axes in _AXES.items() for part in ("ptr", *axes)),
        *("out_ptr", "T"),
    ]
)
def gdn_decode_recurrent_kernel(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, g_ptr: tl.tensor, beta_ptr: tl.tensor,
    old_ptr: tl.tensor | None, out_ptr: tl.tensor, new_ptr: tl.tensor,
    scale: tl.float32,
    q_b: tl.int64, q_t: tl.int64, q_h: tl.int64, q_d: tl.int64,
    k_b: tl.int64, k_t: tl.int64, k_h: tl.int64, k_d: tl.int64,
    v_b: tl.int64, v_t: tl.int64, v_h: tl.int64, v_d: tl.int64,
    g_b: tl.int64, g_t: tl.int64, g_h: tl.int64,
    beta_b: tl.int64, beta_t: tl.int64, beta_h: tl.int64,
    old_stride: tl.int64,
    T: tl.int32,
    H: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    L2_NORM: tl.constexpr, SINGLE: tl.constexpr, PADDED_K: tl.constexpr, COLUMNS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:  # fmt: skip
    """S = old; for each token: S <- exp(g) S + k beta (v - exp(g) k^T S); out = q^T S. new = S

    q, k [B, T, H, K]    v, out [B, T, HV, V]    g, beta [B, T, HV]    old, new [B, HV, K, V]

    This S is the transpose of the other kernels'. A program takes COLUMNS columns of one head.
    """
    row, head, first_column = locate(HV, V, COLUMNS)
    key_head = head // (HV // H)
    lanes, columns = tl.arange(0, PADDED_K), first_column + tl.arange(0, COLUMNS)
    tile = (head * K + lanes[:, None]) * V + columns[None, :]
    in_tile = (lanes[:, None] < K) & (columns[None, :] < V)
    q_ptr += row * q_b + key_head * q_h + lanes * q_d
    k_ptr += row * k_b + key_head * k_h + lanes * k_d
    v_ptr += row * v_b + head * v_h + columns * v_d
    g_ptr += row * g_b + head * g_h
    beta_ptr += row * beta_b + head * beta_h

    if DEPENDENT_LAUNCH:
        await_previous_kernel()
    state = tl.zeros((PADDED_K, COLUMNS), tl.float32)
    if old_ptr is not None:
        state = tl.load(old_ptr + row * old_stride + tile, in_tile, other=0.0).to(tl.float32)
    for t in range(1 if SINGLE else T):
        q = tl.load(q_ptr + t * q_t, lanes < K, other=0.0).to(tl.float32)
        k = tl.load(k_ptr + t * k_t, lanes < K, other=0.0).to(tl.float32)
        v = tl.load(v_ptr + t * v_t, columns < V, other=0.0)
        g = tl.load(g_ptr + t * g_t).to(tl.float32)
        beta = tl.load(beta_ptr + t * beta_t).to(tl.float32)
        factors = scalar_qk_factors(q, k, scale, L2_NORM)
        # Joined, both products cross between the warps at once.
        products = tl.sum(tl.join(state * k[:, None], state * q[:, None]), axis=0)
        state_k, state_q = tl.split(products)
        delta, out = delta_and_output(state_k, state_q, v, factors, g, beta)
        state = tl.fma(state, tl.exp(g), k[:, None] * (delta * factors[1])[None, :])
        tl.store(out_ptr + ((row * T + t) * HV + head) * V + columns, out, columns < V)
    tl.store(new_ptr + row * HV * K * V + tile, state, in_tile)


def _plan(
    gpu: Gpu,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    old: Tensor | None,
    out: Tensor,
    new: Tensor,
    l2_norm: bool,
) -> Plan:
    (B, T, H, K), (HV, V), device = k.shape, v.shape[2:], (v if old is None else old).device
    layout.check_heads("value", HV, V, K, device)
    if H < 1 or HV % H:
        raise ValueError(f"`key`: expected a number of heads that divides `value`'s {HV}, got {H}")
    for name, x in (("query", q), ("key", k)):
        layout.expect(name, x, {"B": B, "T": T, "H": H, "K": K}, device, dense_from=4)
    layout.expect("value", v, {"B": B, "T": T, "HV": HV, "V": V}, device, dense_from=4)
    for name, x in (("g", g), ("beta", beta)):
        layout.expect(name, x, {"B": B, "T": T, "HV": HV}, device, dense_from=3)
    if old is not None:
        sizes: dict[str, int | None] = {"B": B, "HV": HV, "K": K, "V": V}
        layout.expect("initial_state", old, sizes, device, dense_from=1)
    strides = {
        f"{name}_{axis}": stride
        for (name, axes), x in zip(_AXES.items(), (q, k, v, g, beta), strict=True)
        for axis, stride in zip(axes, x.stride(), strict=True)
    }

    def launch(schedule: Schedule) -> Launch:
        columns = chunk_width(V, torch.float32, schedule)
        arguments = dict(
            strides,
            old_stride=0 if old is None else old.stride(0),
            T=T,
            H=H,
            HV=HV,
            K=K,
            V=V,
            L2_NORM=bool(l2_norm),
            SINGLE=T == 1,
            PADDED_K=triton.next_power_of_2(K),
            COLUMNS=columns,
            DEPENDENT_LAUNCH=schedule.dependent_launch,
        )
        return Launch(schedule, B * HV * triton.cdiv(V, columns), arguments)

    return plan_from(ladder_for("recurrent", Shape(H, HV, K, V, new.dtype), gpu), B * HV, launch)


def _on_cpu(tensors: list[Tensor], scale: float, l2_norm: bool, *_: object) -> None:
    q, k, v, g, beta, old, out, new = tensors
    exact = reference.fused_recurrent_gated_delta_rule(q, k, v, g, beta, old, True, l2_norm)
    out.copy_(exact[0])
    new.copy_(exact[1])


launcher = Launcher(gdn_decode_recurrent_kernel, _plan, _on_cpu)


@torch.library.custom_op(f"{OP_NAMESPACE}::recurrent", mutates_args=("out", "new"))
def _op(
    inputs: list[Tensor], old: Tensor | None, out: Tensor, new: Tensor, scale: float, l2_norm: bool
) -> None:
    launcher((*inputs, old, out, new), (scale,), (l2_norm,))


def fused_recurrent_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Run each row's tokens from its state, which is left as it is. q is scaled by K ** -0.5.

    Args:
        query, key: [B, T, H, K], and value: [B, T, HV, V], with any strides.
        g, beta: [B, T, HV], the log decay, and beta after its sigmoid.
        initial_state: [B, HV, K, V], dense within a row; zero by default.

    Returns:
        (output, new state). The output has value's shape and query's dtype. The state is fp32,
        or None without `output_final_state`.

    Raises:
        ValueError: for a shape, dtype, stride or device that is not supported.
    """
    if key.ndim != 4 or value.ndim != 4:
        raise ValueError(
            "`key` and `value`: expected shapes [B, T, H, K] and [B, T, HV, V], "
            f"got {list(key.shape)} and {list(value.shape)}"
        )
    (B, _, HV, V), K = value.shape, key.shape[3]
    out, new = query.new_empty(value.shape), query.new_empty((B, HV, K, V), dtype=torch.float32)
    inputs, scale = [query, key, value, g, beta], max(K, 1) ** -0.5
    if torch.compiler.is_compiling():
        _op(inputs, initial_state, out, new, scale, use_qk_l2norm_in_kernel)
    else:
        launcher((*inputs, initial_state, out, new), (scale,), (use_qk_l2norm_in_kernel,))
    return out, new if output_final_state else None
