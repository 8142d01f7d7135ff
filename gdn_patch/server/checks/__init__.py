"""On unreviewed code, a checked feature takes only the kinds of call in which it has matched stock.

No CUDA graph can give a kernel back. So a feature that graphs may hold is compared before its first
capture, on made-up inputs of every size, and takes on no new kind of call after that.
"""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...features import Feature, Tier
from .. import graphs
from ..fallback import turn_off
from ..states import STATES
from .comparison import InconclusiveError, MismatchError
from .peers import Peers

RESERVE_BYTES = 256 << 20  # attention's comparison takes the most, about 160 MB
_MOST_TRIES = 3

_observing: ContextVar[bool] = ContextVar("observing", default=False)


@dataclass
class Checks:
    sizes: Sequence[int] = (1, 2, 3)  # of the batches to make up
    peers: Peers = field(default_factory=Peers)
    reserve: Tensor | None = None
    has_reserved: bool = False
    tries: Counter[Hashable] = field(default_factory=Counter)
    matched: set[Hashable] = field(default_factory=set)
    captured: set[Feature] = field(default_factory=set)

    def clear(self) -> None:
        vars(self).update(vars(Checks()))

    def hold_memory(self, device: torch.device) -> None:
        """While the host measures what it may give to its cache."""
        if not self.has_reserved and Tier.CHECKED in STATES.unreviewed.values():
            self.has_reserved = True
            self.reserve = torch.empty(RESERVE_BYTES, dtype=torch.uint8, device=device)

    def release_memory(self) -> None:
        self.reserve, self.has_reserved = None, True

    def is_due(self, feature: Feature, kind: Hashable, near: Tensor) -> bool:
        """Whether this call should be compared. It counts as a try."""
        key = feature, kind
        if key in self.matched or self.tries[key] >= _MOST_TRIES or feature in self.captured:
            return False
        if _observing.get() or graphs.in_capture(near) or not self._still_runs(feature, now=True):
            return False
        self.tries[key] += 1
        return True

    def judge(self, feature: Feature, kind: Hashable, compare: Callable[[], None]) -> None:
        try:
            with observing_stock():
                compare()
        except InconclusiveError:
            return
        except MismatchError as error:
            self._fail(feature, f"it differs from this {STATES.host.title}: {error}")
        except Exception as error:
            self._fail(feature, f"its comparison failed: {type(error).__name__}: {error}")
        else:
            self.matched.add((feature, kind))
            if feature.name not in STATES.passed:
                STATES.passed.add(feature.name)
                STATES.say_once(f"has matched stock with its {feature.name}, on unreviewed code")
                STATES.on_change()

    def has_matched(self, feature: Feature, kind: Hashable, near: Tensor) -> bool:
        """So that it may take this call."""
        if _observing.get() or (feature, kind) not in self.matched:
            return False
        is_captured = graphs.in_capture(near)
        if not self._still_runs(feature, now=is_captured):
            return False
        if is_captured and not self.peers.are_in_step():
            return False  # another worker's comparison may be yet to come
        if is_captured:
            self.captured.add(feature)
        return True

    def allows(
        self, feature: Feature, kind: Hashable, near: Tensor, compare: Callable[[], None]
    ) -> bool:
        """For a comparison on made-up inputs, which leaves the call itself to its caller."""
        if not is_needed(feature):
            return True
        if self.is_due(feature, kind, near):
            self.judge(feature, kind, compare)
        return self.has_matched(feature, kind, near)

    def _still_runs(self, feature: Feature, now: bool) -> bool:
        if STATES.has(feature) and (why := self.peers.objection(feature.name, now)):
            STATES.failed.add(feature.name)
            turn_off(feature, why)
        return STATES.has(feature)

    def _fail(self, feature: Feature, why: str) -> None:
        STATES.failed.add(feature.name)
        is_first = self.peers.object(feature.name, why)
        turn_off(feature, why, logging.WARNING if is_first else logging.INFO)


CHECKS = Checks()


def is_needed(feature: Feature) -> bool:
    return STATES.unreviewed.get(feature.name) is Tier.CHECKED


def stock_is_observed() -> bool:
    return _observing.get()


@contextlib.contextmanager
def observing_stock() -> Iterator[None]:
    """None of our hooks takes a call, and we may wait for the GPU, which a host can forbid."""
    token, has_gpu = _observing.set(True), torch.cuda.is_initialized()
    mode = has_gpu and torch.cuda.get_sync_debug_mode()
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        _observing.reset(token)
        if mode:
            torch.cuda.set_sync_debug_mode(mode)
