"""Input checks: which shapes, dtypes and strides a kernel reads correctly."""

import torch
from torch import Tensor

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32)
INTEGERS = (torch.int32, torch.int64)
FLAGS = (torch.bool, torch.int8, torch.uint8, *INTEGERS)


class UnsupportedError(ValueError):
    """The arguments agree with each other, but lie outside what the kernels cover."""


def row_stride(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.stride(0)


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
        raise ValueError(f"`{name}`: expected the others' device {device}, got {tensor.device}")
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


def check_out(out: Tensor, sizes: dict[str, int | None], device: torch.device) -> None:
    expect("out", out, sizes, device, dense_from=1)
    expect_no_overlap("out", out)


def check_workspace(workspace: Tensor, size: int, device: torch.device, maker: str) -> None:
    expect("workspace", workspace, {"size": None}, device, dense_from=0, dtypes=(torch.float32,))
    if len(workspace) < size:
        raise ValueError(
            f"`workspace`: expected at least {size} elements, got {len(workspace)}. "
            f"`{maker}` makes one"
        )


def both_or_neither(names: str, x: Tensor | None, y: Tensor | None) -> tuple[Tensor, Tensor] | None:
    if x is not None and y is not None:
        return x, y
    if x is not None or y is not None:
        raise ValueError(f"{names}: expected both or neither, got one of them")
    return None


def check_starts(starts: Tensor, device: torch.device, name: str = "cu_seqlens") -> int:
    """Return the number of sequences."""
    expect(name, starts, {"N + 1": None}, device, dense_from=1, dtypes=INTEGERS)
    if not len(starts):
        raise ValueError(f"`{name}`: expected shape [N + 1], got [0]")
    return len(starts) - 1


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
