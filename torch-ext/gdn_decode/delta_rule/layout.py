"""Input checks for a pool of states, a packed row, the rings and the conv."""

import torch
from torch import Tensor

from ..layout import FLOATS, UnsupportedError, both_or_neither, expect, expect_no_overlap
from .schedule import Shape

MAX_HEAD_SIZE = 256
CONV_WIDTHS = (2, 3, 4)
MAX_RING_LENGTH = 32
HALF_READS_NEEDS = (torch.bfloat16, torch.float32, 128)  # inputs, state, K
SCALED_RING_DTYPES = (torch.float16, torch.float32)
GATES = ("silu", "sigmoid")


def check_heads(name: str, HV: int, V: int, K: int, device: torch.device) -> None:
    if device.type not in ("cuda", "cpu"):
        raise UnsupportedError(f"`{name}`: expected a CUDA, ROCm or CPU tensor, got {device}")
    if min(HV, V, K) < 1 or max(V, K) > MAX_HEAD_SIZE:
        raise UnsupportedError(
            f"`{name}`: expected at least one head, with V and K from 1 to {MAX_HEAD_SIZE}, "
            f"got HV={HV}, V={V}, K={K}"
        )


def check_state(name: str, state: Tensor, first_slot: int) -> tuple[int, int, int]:
    """Return (HV, V, K) of a pool of states."""
    expect(name, state, dict.fromkeys(("slots", "HV", "V", "K")), state.device, dense_from=1)
    expect_no_overlap(name, state)
    _, HV, V, K = state.shape
    check_heads(name, HV, V, K, state.device)
    if first_slot < 0:
        raise ValueError(f"`first_slot`: expected 0 or more, got {first_slot}")
    return HV, V, K


def check_packed_row(
    mixed_qkv: Tensor, a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor, state: Tensor
) -> Shape:
    """Check one token's inputs against a pool that `check_state` has passed."""
    _, HV, V, K = state.shape
    device = state.device
    expect("mixed_qkv", mixed_qkv, {"B": None, "2*H*K + HV*V": None}, device, dense_from=1)
    B, width = mixed_qkv.shape
    H, excess = divmod(width - HV * V, 2 * K)
    if H < 1 or excess:
        raise ValueError(
            f"`mixed_qkv`: expected rows of 2*H*K + HV*V values for a whole H, with the "
            f"state's HV={HV}, V={V}, K={K}, got rows of {width}"
        )
    if HV % H:
        raise ValueError(
            f"`mixed_qkv`: expected a number of key heads that divides the state's {HV} "
            f"value heads, got {H}"
        )
    expect("a", a, {"B": B, "HV": HV}, device, dense_from=1)
    expect("b", b, {"B": B, "HV": HV}, device, dense_from=1)
    expect("A_log", A_log, {"HV": HV}, device, dense_from=0)
    expect("dt_bias", dt_bias, {"HV": HV}, device, dense_from=0)
    return Shape(H, HV, K, V, state.dtype)


def check_half_reads(inputs: torch.dtype, state: torch.dtype, K: int) -> None:
    if (inputs, state, K) != HALF_READS_NEEDS:
        raise UnsupportedError(
            "`half_reads`: expected bfloat16 inputs, a float32 state and K=128, "
            f"got {inputs} inputs, a {state} state and K={K}"
        )


def check_rings(
    d: Tensor,
    k: Tensor,
    g: Tensor,
    state: Tensor,
    H: int,
    longest: int,
    dtypes: tuple[torch.dtype, ...] = FLOATS,
    are_apart: bool = False,
) -> int:
    """Return their length. Unless they `are_apart`, each slot has one."""
    (slots, HV, V, K), device = state.shape, state.device
    slots = len(d) if are_apart and d.ndim else slots
    sizes = {"slots": slots, "HV": HV, "L": None, "V": V}
    expect("d_cache", d, sizes, device, dense_from=1, dtypes=dtypes)
    if not 1 <= (L := d.shape[2]) <= longest:
        raise UnsupportedError(f"`d_cache`: expected a length L of 1 to {longest}, got {L}")
    sizes = {"slots": slots, "H": H, "L": L, "K": K}
    expect("k_cache", k, sizes, device, dense_from=1, dtypes=(d.dtype,))
    sizes = {"slots": slots, "HV": HV, "L": L}
    expect("g_cache", g, sizes, device, dense_from=1, dtypes=(torch.float32,))
    for name, ring in (("d_cache", d), ("k_cache", k), ("g_cache", g)):
        expect_no_overlap(name, ring)
    return L


def check_norm(
    z: Tensor | None, weight: Tensor | None, gate: str, rows: int, state: Tensor
) -> None:
    _, HV, V, _ = state.shape
    if gate not in GATES:
        raise UnsupportedError(f"`gate`: expected 'silu' or 'sigmoid', got {gate!r}")
    if norm := both_or_neither("`z` and `norm_weight`", z, weight):
        expect("z", norm[0], {"B": rows, "HV": HV, "V": V}, state.device, dense_from=1)
        expect("norm_weight", norm[1], {"V": V}, state.device, dense_from=0)


def check_arrivals(workspace: Tensor, rows: int, H: int, device: torch.device) -> None:
    """The counters by which a key head's programs learn who replaces its conv history."""
    used = workspace[:rows] if workspace.ndim else workspace
    expect("workspace", used, {"B": rows, "H": H}, device, dense_from=0, dtypes=(torch.int32,))


def check_conv(
    conv_state: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, channels: int
) -> int:
    """Return the conv's width."""
    device = state.device
    expect("conv_weight", weight, {"D": channels, "width": None}, device, dense_from=2)
    if (width := weight.shape[1]) not in CONV_WIDTHS:
        raise UnsupportedError(f"`conv_weight`: expected a width of 2, 3 or 4, got {width}")
    sizes = {"slots": len(state), "D": channels, "history": None}
    expect("conv_state", conv_state, sizes, device, dense_from=3)
    expect_no_overlap("conv_state", conv_state)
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
        expect("conv_bias", bias, {"D": channels}, device, dense_from=0)
    return width
