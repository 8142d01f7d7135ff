"""The one record of the features' states in this process."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .. import settings
from ..features import Feature, Tier
from ..hosts.table import Host, Row
from ..verdicts import Verdict, refused, switched_off

if TYPE_CHECKING:
    from ..calibration.course import Course


@dataclass
class States:
    # These two outlast `clear`, as built layers do.
    host: Host = field(init=False)
    row: Row = field(init=False)

    heading: str = "gdn-decode"
    installed: str = ""  # the host's name and version
    calibration: "Course | None" = None
    shortfall: str | None = None  # what the user does not get in this release of the host
    # By a feature's name
    running: set[str] = field(default_factory=set)
    refused: dict[str, str] = field(default_factory=dict)  # why it never went in
    locked_out: set[str] = field(default_factory=set)  # refused, and not by the user's switch
    withdrawn: dict[str, str] = field(default_factory=dict)  # why it holds back
    fallbacks: set[str] = field(default_factory=set)  # it let us down

    # On unreviewed code
    unreviewed: dict[str, Tier] = field(default_factory=dict)
    passed: set[str] = field(default_factory=set)  # each comparison so far, and at least one
    failed: set[str] = field(default_factory=set)
    known_fields: frozenset[str] = frozenset()  # of a step's metadata
    qualified: list[tuple[dict[str, str], list[str]]] = field(default_factory=list)  # by engine

    warnings: list[str] = field(default_factory=list)
    said: set[str] = field(default_factory=set)

    has_gdn_layers: bool = False  # the model's other layers are told nothing of that
    caches_prefixes: bool = False  # in such a model
    warming_up: bool = False  # the host measures memory and compiles kernels in these steps
    gathering: bool = False  # the start-up block is yet to come, and stands for single lines
    on_change: Callable[[], None] = lambda: None

    @property
    def log(self) -> logging.Logger:
        return logging.getLogger(self.host.logger_name)

    def has(self, feature: Feature) -> bool:
        """It passed the version check, no switch turns it off, and it has not failed."""
        return feature.name in self.running

    def in_use(self, verdicts: Mapping[str, Verdict]) -> list[str]:
        """The features that this engine runs, as far as a worker can tell."""
        found: list[str] = []
        for feature in self.host.features:
            name, needed = feature.name, feature.requires
            is_on = name in verdicts and verdicts[name].is_on if feature.decide else True
            is_held_back = name in self.withdrawn or name in self.fallbacks
            lacks_one = needed and needed.name not in found and feature.tier is Tier.REVIEWED
            if self.has(feature) and is_on and not (is_held_back or lacks_one):
                found.append(name)
        return found

    def standings(self, verdicts: Mapping[str, Verdict]) -> dict[str, str]:
        """Of those on unreviewed code, and of those that a comparison has withdrawn."""

        def standing(name: str, tier: Tier) -> str:
            if tier is not Tier.CHECKED:
                return "setting" if tier is Tier.SETTING else "qualified"
            if name in self.failed:
                return "failed"
            return "passed" if name in self.passed else "pending"

        present = self.failed.union(self.in_use(verdicts))
        return {n: standing(n, tier) for n, tier in self.unreviewed.items() if n in present}

    def say_once(self, text: str, level: int = logging.INFO) -> None:
        if text in self.said:
            return
        self.said.add(text)
        if level >= logging.WARNING:
            self.warnings.append(f"gdn-decode {text}")
        elif self.gathering:
            level = logging.DEBUG
        self.log.log(level, "gdn-decode %s", text)

    def withdraw(self, feature: Feature, why: str, level: int = logging.INFO) -> None:
        """With a warning, it counts as a fallback."""
        self.say_once(f"runs without {feature.name}: {why}", level)
        if feature.name not in self.withdrawn:
            self.withdrawn[feature.name] = why
            self.on_change()
        if level >= logging.WARNING:
            self.count_fallback(feature)

    def count_fallback(self, feature: Feature) -> None:
        if feature.name not in self.fallbacks:
            self.fallbacks.add(feature.name)
            self.on_change()

    def overruled(self, feature: Feature, verdict: Verdict) -> Verdict:
        """A policy's verdict, unless a switch, the version check or a failure came first."""
        if feature.switch and settings.is_off(os.environ, feature.switch):
            return switched_off(feature.switch)
        if why := self.refused.get(feature.name):
            return refused(why)
        is_telling = verdict.is_on or feature.name in self.fallbacks
        why = self.withdrawn.get(feature.name) if is_telling else None
        if why and verdict.warns:  # the user asked for it, and still needs the remedy
            return verdict._replace(state="off", why=why)
        return Verdict("off", why) if why else verdict

    def clear(self) -> None:
        vars(self).update(vars(States()))


STATES = States()
