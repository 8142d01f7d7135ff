"""Tells the other workers of a mismatch. It is no vote, so nobody can be left waiting."""

import time
from dataclasses import dataclass, field

from torch import distributed

_SECONDS_BETWEEN_QUESTIONS = 0.5  # each takes a round trip


def _count() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def _store() -> distributed.Store:
    assert distributed.group.WORLD
    return distributed.PrefixStore("gdn-decode", distributed.group.WORLD.get_group_store())


@dataclass
class Peers:
    tensor_parallel: int = 1
    asked: dict[str, float] = field(default_factory=dict)  # when, by feature

    def are_in_step(self) -> bool:
        """Ranks that sum after each layer have all compared it before one captures a graph."""
        return _count() <= self.tensor_parallel

    def object(self, feature: str, why: str) -> bool:
        """Whether this worker is the first."""
        if _count() == 1:
            return True
        _store().set(feature, why)
        return _store().add(f"{feature}/objections", 1) == 1

    def objection(self, feature: str, now: bool) -> str | None:
        moment = time.monotonic()
        if not now and moment - self.asked.get(feature, 0) < _SECONDS_BETWEEN_QUESTIONS:
            return None
        self.asked[feature] = moment
        if _count() == 1 or not _store().check([feature]):
            return None
        return _store().get(feature).decode(errors="replace")
