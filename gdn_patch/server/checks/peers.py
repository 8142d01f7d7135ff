"""Tells the other workers of a mismatch. It is no vote, so nobody can be left waiting."""

import time
from dataclasses import dataclass, field

from torch import distributed

_SECONDS_BETWEEN_QUESTIONS = 0.5  # each takes a round trip


def count() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def store() -> distributed.Store:
    assert distributed.group.WORLD
    return distributed.PrefixStore("gdn-decode", distributed.group.WORLD.get_group_store())


@dataclass
class Peers:
    tensor_parallel: int = 1
    asked: dict[str, float] = field(default_factory=dict)  # when, by feature

    def are_in_step(self) -> bool:
        """Ranks that sum after each layer have all compared it before one captures a graph."""
        return count() <= self.tensor_parallel

    def object(self, feature: str, why: str) -> bool:
        """Whether this worker is the first."""
        if count() == 1:
            return True
        store().set(feature, why)
        return store().add(f"{feature}/objections", 1) == 1

    def objection(self, feature: str, now: bool) -> str | None:
        moment = time.monotonic()
        if not now and moment - self.asked.get(feature, 0) < _SECONDS_BETWEEN_QUESTIONS:
            return None
        self.asked[feature] = moment
        if count() == 1 or not store().check([feature]):
            return None
        return store().get(feature).decode(errors="replace")
