"""The form of a host's table."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ..features import HALF_READS, Feature

Kind = Literal[
    "definition",
    "callers",
    "padding",  # all that a definition does with a slot's number
    # These are narrow enough for unreviewed code.
    "seam",  # it exists. It may have gained fields, or parameters with defaults.
    "fields",  # of a step's metadata: as a seam, and the server watches any new ones
    "padding rule",  # which numbers it takes for padding
]


@dataclass(frozen=True)
class HostCode:
    """Code of the host that a feature relies on, with the module-level names that it uses."""

    role: str
    name: str  # a function, a method, a class or a constant
    kind: Kind = "definition"
    parameters: tuple[str, ...] | None = None  # or fields. Not even --force lets them differ.
    optional: tuple[str, ...] = ()  # further parameters, which only some releases have
    forcible: bool = True
    may_be_absent: bool = False

    def __str__(self) -> str:
        return f"{self.role}: {self.kind} of {self.name}"


def padding_of(role: str, name: str) -> HostCode:
    """Never forced: a row that the host takes for live would silently get zeros."""
    return HostCode(role, name, "padding", forcible=False)


def seam(role: str, name: str, *parameters: str) -> HostCode:
    return HostCode(role, name, "seam", parameters or None)


def fields(role: str, name: str, *used: str) -> HostCode:
    return HostCode(role, name, "fields", used)


def padding_rule(role: str, name: str) -> HostCode:
    return HostCode(role, name, "padding rule", forcible=False)


@dataclass(frozen=True)
class Row:
    """What holds from release `since` until the next row's."""

    since: tuple[int, ...]
    modules: Mapping[str, str]  # role -> module name
    first_slot: int  # rows that name a lower slot are padding
    relies_on: Mapping[Feature, tuple[HostCode, ...]]  # for each feature that these releases get
    # What unreviewed code must still have. A feature without an entry stays out of such code.
    structure: Mapping[Feature, tuple[HostCode, ...]] = field(default_factory=dict, kw_only=True)

    def codes_of(self, feature: Feature) -> tuple[HostCode, ...]:
        return *self.relies_on[feature], *self.structure.get(feature, ())

    def padding_rules(self, feature: Feature) -> list[HostCode]:
        return [code for code in self.structure.get(feature, ()) if code.kind == "padding rule"]


@dataclass(frozen=True)
class Plugins:
    group: str  # of entry points
    allowlist: str  # the variable that limits which ones load: names between commas
    strips_names: bool = False
    empty_allows_all: bool = False


@dataclass(frozen=True)
class StateDtype:
    """A variable names it, or a config's `mamba_ssm_dtype`, or the default, or the model's."""

    variable: str | None = None
    default: str | None = None
    config_read_for: str = ""  # a pattern in the architecture, or else in the model type


@dataclass(frozen=True)
class Obstacle:
    """A setting that keeps the host from calling our kernels."""

    variable: str
    pattern: str  # of its whole value
    advice: str
    since: tuple[int, int] = (0, 0)

    def is_set(self, environ: Mapping[str, str]) -> bool:
        return bool(re.fullmatch(self.pattern, environ.get(self.variable, "")))


@dataclass(frozen=True, eq=False)
class Host:
    package: str
    title: str
    rows: tuple[Row, ...]
    features: tuple[Feature, ...]  # without the first, none goes in
    essential_roles: tuple[str, ...]  # the modules that a GDN model loads, in import order
    plugins: Plugins
    invariance_switch: str  # the variable that asks for the same bits at every batch size
    state_dtype: StateDtype
    obstacles: tuple[Obstacle, ...] = ()
    detours: tuple[Obstacle, ...] = ()  # cost only some calls, where the layer names the variable

    @property
    def private_package(self) -> str:
        return f"_gdn_decode_{self.package}"

    @property
    def logger_name(self) -> str:
        return f"{self.package}.gdn_decode"  # under the host's logger, to share its handlers

    @property
    def has_half_reads(self) -> bool:
        return HALF_READS in self.features

    @property
    def releases_path(self) -> Path:
        return Path(__file__).with_name(self.package) / "fingerprints.json"

    def tested_releases(self) -> dict[str, dict[str, str]]:
        """version -> code or file -> fingerprint, oldest first."""
        return json.loads(self.releases_path.read_bytes())["releases"]

    def row_for(self, release: tuple[int, ...]) -> Row | None:
        return next((row for row in reversed(self.rows) if row.since <= release), None)

    def features_in(self, row: Row, *, half_reads: bool) -> list[Feature]:
        """Half reads count only when they are asked for."""
        own = (feature for feature in self.features if feature in row.relies_on)
        return [feature for feature in own if half_reads or feature is not HALF_READS]

    def attached_modules(self, row: Row) -> dict[str, str]:
        """Those that call us when they load: module name -> role."""
        roles = (role for f in self.features_in(row, half_reads=True) for role in f.install)
        return {row.modules[role]: role for role in roles if role in row.modules}

    def source_path(self, package_dir: Path, module: str) -> Path:
        return package_dir.joinpath(*module.split(".")[1:]).with_suffix(".py")
