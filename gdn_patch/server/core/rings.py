"""What all of an engine's layers share once their writes are deferred."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...own_kernels import kernels
from .ring_store import RingStore
from .views import Layer, Step

_FOLDERS = "_gdn_decode_folders"  # on the first layer's states, so that they die with the cache


@dataclass
class Rings:
    half_reads: bool
    window: int | None = None  # under speculation, where every decoding row uses its ring
    fewest_rows: int = 1  # without speculation: smaller batches write their states at once
    ages: Tensor = field(default_factory=lambda: torch.empty(0))  # by row; see fold_planner.py
    store: RingStore | None = None  # None: each slot has a ring in its page
    indices: Tensor | None = None  # in the store, by row whose writes this step defers

    def allocate_tables(self, max_requests: int, device: torch.device) -> None:
        """Once, as graphs hold them. Not while the model loads: sleep mode frees that memory."""
        if not len(self.ages):
            self.ages = torch.zeros(max_requests, dtype=torch.int32, device=device)
            self.indices = self.store.tables[1] if self.store else None

    def deferred_rows(self, step: Step) -> int:
        if step.decodes and self.window:
            raise RuntimeError(
                "The host planned a decode step without speculation, whose kernel cannot read "
                "gdn-decode's rings. Start the server with deferred writes off."
            )
        return step.decodes.rows if step.decodes and step.decodes.rows >= self.fewest_rows else 0

    def fold(
        self,
        layers: Sequence[Layer],
        source: Tensor,
        target: Tensor,
        start: Tensor,
        count: Tensor,
        rings: Tensor | None,
    ) -> None:
        """In one launch. The slots are [layers, N]. `rings` are the rows' in the store."""
        folders = vars(layers[0].recurrence()["state"]).setdefault(_FOLDERS, {})
        if (names := tuple(map(id, layers))) not in folders:
            folders[names] = kernels.RingFolder([_pools_of(layer) for layer in layers])
        rows = source, target, start, count
        folders[names].fold(*rows, half_reads=self.half_reads, ring_indices=rings)

    def take_snapshots(self, layers: Sequence[Layer], tables: Sequence[Tensor], rows: int) -> None:
        """`tables` are `fold`'s four, by row of the step that has just run."""
        source, target, start, count = (table[..., :rows] for table in tables)
        rings = self.store.tables[0, :rows] if self.store else None
        self.fold(layers, source, target, start, count, rings)


def _pools_of(layer: Layer) -> list[Tensor]:
    rings = layer.rings()
    pools = layer.recurrence()["state"], rings["d_cache"], rings["k_cache"], rings["g_cache"]
    return [pool.detach() for pool in pools]
