"""Knows each request's age (gdn_decode.deferred), and folds its slot before any other reader.

Without speculation the CPU knows every step in advance, so the ages live there, by request. A slot
that changes hands therefore brings no stale count. The readers are:
- the kernels without rings, for a prompt that resumes or a batch that has become small;
- prefix caching, at the end of a block, or anywhere in a prompt;
- a request that is added anew while it runs, as with streaming input.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...own_kernels import kernels
from .ring_store import Numbers, staged
from .rings import Rings
from .views import Layer, Step

_NONE: Numbers = numpy.zeros(0, numpy.int32)


class Cache(NamedTuple):
    slots: Callable[[Tensor, Tensor], Tensor]  # requests, their blocks' places -> [layers, N]
    block_size: int  # 0 without prefix caching


class Batch(NamedTuple):
    """By row of a step."""

    requests: Numbers
    positions: Numbers  # of its first token
    tokens: Numbers
    is_prompt: NDArray[numpy.bool_]


class FoldPlanner:
    cache: Cache  # once the host has laid it out

    def __init__(
        self,
        rings: Rings,
        layers: Sequence[Layer],
        max_requests: int,
        device: torch.device,
        may_cancel_steps: bool,
    ):
        self.rings, self.layers, self.device = rings, layers, device
        self.ages, self.columns = numpy.zeros((2, max_requests), numpy.int32)
        self.requests: dict[str, int] = {}
        self.leaving: tuple[str, int] | None = None
        self.due = _NONE  # after the step in progress
        self.aged = b""  # the last ages that were sent to the GPU, each plus 1
        # A block's last step may then never run, though the block has been cached.
        self.steps_early = int(may_cancel_steps)

    def _fold(self, requests: Numbers) -> None:
        if not len(requests) or not len(requests := requests[self.ages[requests] > 0]):
            return
        length = self.layers[0].rings()["d_cache"].shape[2]
        entries = kernels.deferred.entries_of(self.ages[requests], length)
        store = self.rings.store
        own = store.by_request[requests] if store else requests
        plan = staged(numpy.stack([requests, self.columns[requests], *entries, own]), self.device)
        rows, columns, start, count, rings = plan.to(self.device, non_blocking=True)
        slots = self.cache.slots(rows, columns)
        self.rings.fold(self.layers, slots, slots, start, count, rings if store else None)
        self.ages[requests] = 0

    def remove(self, name: str) -> None:
        request = self.requests.pop(name, None)
        self.leaving = None if request is None else (name, request)

    def add(self, name: str, request: int) -> None:
        """Before its new block table reaches the GPU."""
        if self.leaving and self.leaving[0] == name:
            self._fold(numpy.array(self.leaving[1:]))
        self.requests[name], self.ages[request] = request, 0

    def before_moves(self, batch: Batch) -> None:
        """The host is about to copy the states of rows that enter another block."""
        self._fold(batch.requests[batch.tokens > 1])

    def before_step(self, batch: Batch, step: Step) -> None:
        rows = self.rings.deferred_rows(step)
        self._fold(batch.requests[rows:])
        if not len(requests := batch.requests[:rows]):
            return
        self._send_and_advance(requests)
        if self.rings.store:
            self.rings.store.send(requests, requests)
        if block := self.cache.block_size:
            self.columns[requests], place = divmod(batch.positions[: len(requests)], block)
            ends_a_block = place >= block - 1 - self.steps_early
            self.due = requests[ends_a_block | batch.is_prompt[: len(requests)]]

    def after_step(self) -> None:
        due, self.due = self.due, _NONE
        self._fold(due)

    def _send_and_advance(self, requests: Numbers) -> None:
        """Most steps only count on. A copy at each would cost a small batch more than it gains."""
        ages = self.ages[requests]
        if ages.tobytes() == self.aged:
            self.rings.ages.add_(1)
        else:
            self.rings.ages[: len(ages)].copy_(staged(ages, self.device), non_blocking=True)
        self.ages[requests] = older = ages + 1
        self.aged = older.tobytes()
