"""One decode step from packed q, k and v: the kernel and its launcher."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import layout, reference
from .launch import OP_NAMESPACE, Launch, Launcher, Plan, plan_from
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
from .schedule import Gpu, ladder_for, tiling
from .tuning import Schedule


# Only what is read in vectors is specialised: hosts vary the rest from call to call.
@triton.jit(
    do_not_specialize=[
        *("a_ptr", "b_ptr", "A_log_ptr", "dt_bias_ptr", "out_ptr", "indices_ptr"),
        *("a_stride", "b_stride", "out_stride", "indices_stride", "first_slot", "slots"),
    ]
)
def gdn_decode_packed_kernel(
    qkv_ptr: tl.tensor,
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    A_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    state_ptr: tl.tensor,
    out_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    scale: tl.float32,
    qkv_stride: tl.int64,
    a_stride: tl.int64,
    b_stride: tl.int64,
    state_stride: tl.int64,
    out_stride: tl.int64,
    indices_stride: tl.int64,
    first_slot: tl.int64,
    slots: tl.int64,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    L2_NORM: tl.constexpr,
    CHUNK: tl.constexpr,
    BAND: tl.constexpr,
    BANDS_PER_TILE: tl.constexpr,
    BANDS: tl.constexpr,
    OUT_BANDS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> None:
    """S <- decay S + beta (v - decay S k) k^T;  out = S q

    qkv [B, 2*H*K + HV*V]    a, b [B, HV]    A_log, dt_bias [HV]    indices [B]
    state [slots, HV, V, K]  out [B, HV, V]

    The rows of S are independent. A program takes BANDS bands of BAND rows of one head, and its
    loads run one tile ahead. A band is the same for every schedule of a shape, so a row's sums
    keep their order.
    """
    token, head, first_row = locate(HV, V, BANDS * BAND)
    rows = first_row + tl.arange(0, BAND)[:, None]
    # q and k take a band's shape, and so its layout: nothing moves between threads.
    columns = tl.broadcast_to(tl.arange(0, CHUNK)[None, :], (BAND, CHUNK))
    out_bands = tl.arange(0, OUT_BANDS)[None, :]
    out_rows = rows + out_bands * BAND
    out_mask = (out_bands < BANDS) & (out_rows < V)
    out_ptr += token * out_stride + head * V + out_rows

    if DEPENDENT_LAUNCH and not PREFETCH:
        await_previous_kernel()
    slot = tl.load(indices_ptr + token * indices_stride).to(tl.int64)
    live = is_live(slot, first_slot, slots)
    wanted: tl.tuple = ()
    for i in tl.static_range(BANDS):
        wanted += (live & (rows + i * BAND < V),)
    state_ptr += slot * state_stride + (head * V + rows) * K
    state: tl.tuple = ()
    for i in tl.static_range(BANDS_PER_TILE):
        state += (load_chunks(state_ptr + i * BAND * K, wanted[i], columns, K),)
    if PREFETCH:
        await_previous_kernel()

    qkv_ptr += token * qkv_stride
    key_head = head // (HV // H)
    a = tl.load(a_ptr + token * a_stride + head, mask=live)
    b = tl.load(b_ptr + token * b_stride + head, mask=live)
    A_log = tl.load(A_log_ptr + head, mask=live)
    dt_bias = tl.load(dt_bias_ptr + head, mask=live)
    q = load_chunks(qkv_ptr + key_head * K, live, columns, K)
    k = load_chunks(qkv_ptr + (H + key_head) * K, live, columns, K)
    v_ptr = qkv_ptr + 2 * H * K + head * V + rows
    v: tl.tuple = ()
    for i in tl.static_range(BANDS):
        v += (tl.load(v_ptr + i * BAND, mask=wanted[i]),)

    out = tl.zeros((BAND, OUT_BANDS), tl.float32)
    # Branching only here also stops ptxas from delaying loads to save registers, which costs
    # a memory round trip each time.
    if live:
        g, beta = gates(a, b, A_log, dt_bias)
        factors = qk_factors(q, k, scale, L2_NORM)
        tiles = state
        for i in tl.static_range(BANDS):
            band_ptr = state_ptr + i * BAND * K
            if i + BANDS_PER_TILE < BANDS:
                ahead_ptr = band_ptr + BANDS_PER_TILE * BAND * K
                tiles += (load_chunks(ahead_ptr, wanted[i + BANDS_PER_TILE], columns, K),)
            updated, band_out = delta_update(tiles[i], q, k, v[i], factors, g, beta)
            store_chunks(band_ptr, wanted[i], columns, K, updated)
            out = tl.where(out_bands == i, band_out, out)
    tl.store(out_ptr, out, mask=out_mask)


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
    l2_norm: bool,
    first_slot: int,
    prefetch_state: bool,
) -> Plan:
    HV, V, K = layout.check_state("initial_state", state, first_slot)
    shape = layout.check_packed_row(mixed_qkv, a, b, A_log, dt_bias, state)
    B, device = len(mixed_qkv), state.device
    layout.check_out(out, {"B": B, "1": 1, "HV": HV, "V": V}, device)
    layout.check_per_row("ssm_state_indices", indices, B, device)

    def launch(schedule: Schedule) -> Launch:
        chunk, band, bands = tiling(shape, gpu, schedule)
        arguments = dict(
            qkv_stride=mixed_qkv.stride(0),
            a_stride=a.stride(0),
            b_stride=b.stride(0),
            state_stride=state.stride(0),
            out_stride=out.stride(0),
            indices_stride=indices.stride(0),
            first_slot=first_slot,
            slots=len(state),
            H=shape.H,
            HV=HV,
            K=K,
            V=V,
            L2_NORM=bool(l2_norm),
            CHUNK=chunk,
            BAND=band,
            BANDS_PER_TILE=min(triton.cdiv(schedule.rows, band), bands),
            BANDS=bands,
            OUT_BANDS=triton.next_power_of_2(bands),
            DEPENDENT_LAUNCH=schedule.dependent_launch,
            PREFETCH=schedule.prefetch,
        )
        return Launch(schedule, B * HV * triton.cdiv(V, bands * band), arguments)

    kernel = "packed, prefetch" if prefetch_state else "packed"
    return plan_from(ladder_for(kernel, shape, gpu), B * HV, launch)


def _on_cpu(
    tensors: list[Tensor], scale: float, l2_norm: bool, first_slot: int, *_: object
) -> None:
    mixed_qkv, a, b, A_log, dt_bias, state, out, indices = tensors
    reference.fused_recurrent_gated_delta_rule_packed_decode(
        mixed_qkv, a, b, A_log, dt_bias, scale, state, out, indices, l2_norm, first_slot=first_slot
    )


launcher = Launcher(gdn_decode_packed_kernel, _plan, _on_cpu)


@torch.library.custom_op(f"{OP_NAMESPACE}::packed_decode", mutates_args=("state", "out"))
def _op(
    inputs: list[Tensor],
    state: Tensor,
    out: Tensor,
    indices: Tensor,
    scale: float,
    l2_norm: bool,
    first_slot: int,
) -> None:
    # No prefetch: the compiler decides which kernel runs before this one, not the caller.
    launcher((*inputs, state, out, indices), (scale,), (l2_norm, first_slot, False))


def fused_recurrent_gated_delta_rule_packed_decode(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    out: Tensor,
    ssm_state_indices: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    first_slot: int = 1,
    prefetch_state: bool = False,
) -> tuple[Tensor, Tensor]:
    """Advance each row's state by one token, in place, and write its output.

    Args:
        mixed_qkv: [B, 2*H*K + HV*V], each row q, then k, then v.
        a, b: [B, HV], the inputs of the decay and of beta.
        A_log, dt_bias: [HV], the decay's weights.
        scale: multiplies q, after its normalisation.
        initial_state: [slots, HV, V, K], the pool of states. Dense within a slot.
        out: [B, 1, HV, V].
        ssm_state_indices: [B], each row's slot. No two live rows may share one.
        use_qk_l2norm_in_kernel: divide q and k by sqrt(sum of squares + 1e-6).
        first_slot: a row whose slot is below this, or past the pool, is padding. Its output is
            zero and nothing else is read or written for it.
        prefetch_state: your promise that the kernel just before this one writes neither the
            state nor the indices, so that they may be loaded before it ends.

    Returns:
        (out, initial_state), the tensors that were passed.

    Raises:
        ValueError: for a shape, dtype, stride or device that is not supported.
    """
    if torch.compiler.is_compiling():
        inputs = [mixed_qkv, a, b, A_log, dt_bias]
        l2_norm = use_qk_l2norm_in_kernel
        _op(inputs, initial_state, out, ssm_state_indices, scale, l2_norm, first_slot)
    else:
        launcher(
            (mixed_qkv, a, b, A_log, dt_bias, initial_state, out, ssm_state_indices),
            (float(scale),),
            (use_qk_l2norm_in_kernel, first_slot, prefetch_state),
        )
    return out, initial_state
