"""Input checks: which shapes, dtypes and strides the kernels read correctly."""

from typing import NamedTuple

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INTEGERS = (torch.int32, torch.int64)
MAX_HEAD_SIZE = 256


class UnsupportedError(ValueError):
    """The arguments agree with each other, but lie outside what the kernels cover."""


class Shape(NamedTuple):
    """All that a schedule may depend on, apart from the batch size and the GPU."""

    H: int
    HV: int
    K: int
    V: int
    state_dtype: torch.dtype


def expect(
    name: str,
    tensor: Tensor,
    sizes: dict[str, int | None],
    device: torch.device,
    *,
    dense_from: int,
    dtypes: tuple[torch.dtype, ...] = FLOATS,
) -> None:
    """Require the named `sizes` (None: any), with no gaps from dimension `dense_from` on."""
    if tensor.ndim != len(sizes) or any(
        size not in (None, got) for size, got in zip(sizes.values(), tensor.shape, strict=True)
    ):
        wanted = ", ".join(
            label if size is None or label.isdigit() else f"{label}={size}"
            for label, size in sizes.items()
        )
        raise ValueError(f"`{name}`: expected shape [{wanted}], got {list(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"`{name}`: expected the state's device {device}, got {tensor.device}")
    if tensor.dtype not in dtypes:
        wanted = " or ".join(map(str, dtypes))
        raise UnsupportedError(f"`{name}`: expected {wanted}, got {tensor.dtype}")
    dense_stride = 1
    for dim in reversed(range(dense_from, tensor.ndim)):
        if tensor.shape[dim] > 1 and tensor.stride(dim) != dense_stride and tensor.numel():
            raise ValueError(
                f"`{name}`: expected stride {dense_stride} in dimension {dim}, "
                f"got strides {tensor.stride()} for shape {list(tensor.shape)}"
            )
        dense_stride *= tensor.shape[dim]


def expect_no_overlap(name: str, tensor: Tensor) -> None:
    """Require that no two elements of a tensor that is written share an address."""
    extent = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < extent and tensor.numel():
            raise ValueError(
                f"`{name}` is written in place: expected elements that do not overlap, "
                f"got strides {tensor.stride()} for shape {list(tensor.shape)}"
            )
        extent += stride * (size - 1)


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


def check_out(out: Tensor, sizes: dict[str, int | None], device: torch.device) -> None:
    expect("out", out, sizes, device, dense_from=1)
    expect_no_overlap("out", out)


def check_per_row(
    name: str,
    tensor: Tensor,
    rows: int,
    device: torch.device,
    *,
    may_be_longer: bool = False,
    dtypes: tuple[torch.dtype, ...] = INTEGERS,
) -> None:
    """Require a whole number for each row of the batch, with any stride."""
    if may_be_longer and tensor.ndim == 1:
        tensor = tensor[:rows]
    expect(name, tensor, {"B": rows}, device, dense_from=1, dtypes=dtypes)
