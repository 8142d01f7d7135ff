"""Rings that lie beside the cache, where its pages have no room: one for each running request."""

import functools

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

Numbers = NDArray[numpy.integer]  # a request is its row in the host's tables


def staged(numbers: Numbers, device: torch.device) -> Tensor:
    on_the_cpu = torch.tensor(numbers, dtype=torch.int32, device="cpu")
    return on_the_cpu.pin_memory() if device.type == "cuda" else on_the_cpu  # or a copy would wait


class RingStore:
    """Says which request has which. The layers hold the memory."""

    def __init__(self, max_requests: int, device: torch.device):
        self.by_request, self.device = numpy.zeros(max_requests, numpy.int32), device
        self._taken: dict[str, int] = {}
        self._free: list[int] = []
        self._sent = b""

    @functools.cached_property
    def tables(self) -> Tensor:
        """The ring of each row of a step, and of each row whose writes it defers."""
        return torch.zeros(2, len(self.by_request), dtype=torch.int32, device=self.device)

    def reset(self, rings: int) -> None:
        self._taken, self._free = {}, list(range(rings))

    def add(self, name: str, request: int) -> None:
        self.remove(name)
        if not self._free:
            raise RuntimeError(
                "More requests run than the cache has states for, and gdn-decode has no ring left. "
                "Start the server with deferred writes off."
            )
        self.by_request[request] = self._taken[name] = self._free.pop()

    def remove(self, name: str) -> None:
        if name in self._taken:
            self._free.append(self._taken.pop(name))

    def send(self, requests: Numbers, deferred: Numbers) -> None:
        """Most steps have the rows of the last one, and so copy nothing."""
        tables = numpy.zeros((2, len(self.by_request)), numpy.int32)
        for table, rows in zip(tables, (requests, deferred), strict=True):
            table[: len(rows)] = self.by_request[rows]
        if (content := tables.tobytes()) != self._sent:
            self.tables.copy_(staged(tables, self.device), non_blocking=True)
            self._sent = content
