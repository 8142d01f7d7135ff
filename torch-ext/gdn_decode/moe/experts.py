"""A set of experts' weights, and the ways in which hosts lay them out."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..schedule import power_of_2

FP8 = torch.float8_e4m3fn


class Experts(NamedTuple):
    """E gated MLPs of inner size I. They are read in place. One expert may leave out its axis.

    Attributes:
        w13: [E, 2I, C], the gate and up projections: bf16, fp16, fp32 or float8_e4m3fn.
        w2: [E, C, I], the down projection.
        w13_scale, w2_scale: [E, blocks down, blocks across], what FP8 weights are multiplied by.
            A block's sides are powers of two, and it is at least 16 wide. With an even number
            of blocks down `w13`, their side must divide I.
        w13_bias: [E, 2I], in the order of `w13`.
        w2_bias: [E, C].
        gate_up: the order of the rows of `w13`. "halves": gate rows, then up rows. "swapped": up
            first. "alternating": a gate row, then an up row. "blocks_of_32": 32 up, then 32 gate.
    """

    w13: Tensor
    w2: Tensor
    w13_scale: Tensor | None = None
    w2_scale: Tensor | None = None
    w13_bias: Tensor | None = None
    w2_bias: Tensor | None = None
    gate_up: str = "halves"


class Order(NamedTuple):
    """Rows come in runs of one kind: unit i has row i + i // run * run, plus its kind's offset."""

    run: int
    gate: int
    up: int


def orders(inner: int) -> dict[str, Order]:
    return {
        "halves": Order(inner, 0, inner),
        "swapped": Order(inner, inner, 0),
        "alternating": Order(1, 0, 1),
        "blocks_of_32": Order(32, 32, 0),
    }


def with_expert_axis(experts: Experts) -> Experts:
    if experts.w13.ndim != 2:
        return experts
    return Experts(*[t[None] if isinstance(t, Tensor) else t for t in experts])  # type: ignore[arg-type]


def block_side(size: int, blocks: int) -> int:
    """The one power of two that may cut `size` into so many blocks."""
    return power_of_2(-(-size // blocks))
