"""Made-up inputs, and whether two results differ by more than rounding."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from ..states import STATES

TOLERANCE, FP8_TOLERANCE = 0.05, 0.15  # relative, for one token or one slot

_WIDTH = 64  # of a sketch
_PIECE = 1 << 21  # elements that are converted at once
_MOST_LIVE_ROWS = 4

Size = TypeVar("Size")
Results = Mapping[str, Tensor]  # each by rows, under a name for users


class MismatchError(Exception):
    pass


class InconclusiveError(Exception):
    """Stock's own result shows nothing, as when it is not finite."""


@functools.lru_cache(8)
def _signs(count: int, device: torch.device) -> Tensor:
    bits = torch.randint(2, (count,), generator=torch.Generator().manual_seed(0), device="cpu")
    return (2 * bits - 1).to(device, torch.int8)


def sketch(rows: Tensor) -> Tensor:
    """A few signed sums of each row. They keep distances, so the rows need not be kept."""
    size = rows.shape[1:].numel()
    signs, found = _signs(size, rows.device), []
    for piece in rows.split(max(_PIECE // size, 1)):
        signed = piece.float().flatten(1) * signs
        signed = torch.nn.functional.pad(signed, (0, -size % _WIDTH))
        found.append(signed.unflatten(1, (-1, _WIDTH)).sum(1))
    return torch.cat(found)


def tolerance_for(dtype: torch.dtype) -> float:
    """That of the cache or the weights."""
    return FP8_TOLERANCE if dtype.itemsize == 1 else TOLERANCE


def require_alike(
    ours: Results, stock: Results, tolerance: float = TOLERANCE, quantile: float = 1
) -> None:
    """Of sketches. A `quantile` below 1 lets the other rows differ."""
    sizes = {name: rows.norm(dim=1) for name, rows in stock.items()}
    if not all(size.isfinite().all() for size in sizes.values()):
        raise InconclusiveError
    for name, size in sizes.items():
        # A row that nearly cancels is held to the size of the others.
        scale = size.clamp(min=max(float(size.square().mean().sqrt()), 1e-20))
        errors = ((ours[name] - stock[name]).norm(dim=1) / scale).nan_to_num(1e9).clamp(max=1e9)
        error = float(errors.quantile(quantile))
        STATES.log.debug("gdn-decode differs from stock by %.4f in %s", error, name)
        if error > tolerance:
            raise MismatchError(f"by {f'{error:.0%}' if error < 10 else 'far'} in {name}")
    if not all(size.any() for size in sizes.values()):
        raise InconclusiveError


class Draw:
    """Two with the same seed give the same tensors, and neither moves the host's generator."""

    def __init__(self, device: torch.device, seed: int):
        self.device, self.generator = device, torch.Generator(device).manual_seed(seed)
        # A small state shows what a token adds to it, and a large one what it takes away.
        self.state_size = 0.5 if seed % 2 else 0.01

    def normal(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device).to(dtype)

    def rows(self, like: Tensor, count: int) -> Tensor:
        return self.normal(like.dtype, count, *like.shape[1:])

    def integers(self, like: Tensor, low: int, end: int, *shape: int) -> Tensor:
        drawn = torch.randint(low, end, shape, generator=self.generator, device=self.device)
        return drawn.to(like.dtype)

    def pool(self, like: Tensor, slots: int, size: float = 1) -> Tensor:
        """Each slot is laid out as in `like`, whose memory may not even be mapped."""
        one = torch.empty_like(like[0])
        pool = one.new_empty_strided((slots, *one.shape), (one.numel(), *one.stride()))
        for slot in pool:
            slot.copy_(self.normal(torch.float32, *one.shape) * size)
        return pool

    def states(self, like: Tensor, slots: int) -> Tensor:
        return self.pool(like, slots, self.state_size)


def slot_table(like: Tensor, rows: int, width: int = 1) -> tuple[Tensor, list[int], int]:
    """[rows, width], with a few live rows among padding; those rows; and the slots of its pool."""
    first = STATES.row.first_slot
    count = min(rows, most := max(2 * _MOST_LIVE_ROWS // max(width, 2), 1))
    live = sorted({place * (rows - 1) // max(count - 1, 1) for place in range(count)})
    table = torch.full((rows, width), first - 1, device="cpu")
    table[live] = first + torch.arange(len(live) * width, device="cpu").flip(0).view(-1, width)
    # The pool is the same for all sizes, or the host would compile its kernels for each.
    return table.to(like.device, like.dtype), live, first + most * width


def compare(
    run: Callable[[Size, Draw, bool], Results],
    sizes: Iterable[Size],
    device: torch.device,
    **limits: float,
) -> None:
    """`run` draws inputs of a size, and runs ours on them if told so, or else stock."""
    for seed, size in enumerate(sizes):
        stock, ours = (
            {name: sketch(rows) for name, rows in run(size, Draw(device, seed), is_ours).items()}
            for is_ours in (False, True)
        )
        require_alike(ours, stock, **limits)
