"""Folding rings into their checkpoints, in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...delta_rule.reference import arithmetic, join_halves, with_entries


@torch.no_grad()
def fold(
    pools: Sequence[Sequence[Tensor]],
    source: Tensor,
    destination: Tensor,
    start: Tensor,
    count: Tensor,
    *,
    first_slot: int = 1,
    half_reads: bool = False,
    ring_indices: Tensor | None = None,
) -> None:
    """`RingFolder(pools).fold`"""
    for (state, *rings), *slots in zip(pools, source.tolist(), destination.tolist(), strict=True):
        live, R = range(first_slot, len(state)), rings[0].shape[2]
        owns = slots[0] if ring_indices is None else ring_indices.tolist()
        rows = zip(*slots, owns, start.tolist(), count.tolist(), strict=True)
        for old, new, own, first, held in rows:
            if held >= 0 and old in live and new in live and 0 <= own < len(rings[0]):
                checkpoint = join_halves(state[old]) if half_reads and held else state[old]
                entries = [ring[own] for ring in rings], min(max(first, 0), R - 1), min(held, R)
                state[new] = with_entries(checkpoint.to(arithmetic(state)), *entries)
