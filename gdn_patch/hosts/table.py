"""The form of a host's table."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class Row:
    """What holds from release `since` until the next row's."""

    since: tuple[int, ...]
    modules: Mapping[str, str]  # role -> module name
    first_slot: int  # rows that name a lower slot are padding


@dataclass(frozen=True)
class Piece:
    """Code of the host that a replacement relies on, with the module-level names that it uses."""

    role: str
    name: str  # a function or a method
    kind: Literal["definition", "callers"] = "definition"
    parameters: tuple[str, ...] | None = None  # which not even --force lets differ
    optional: tuple[str, ...] = ()  # further parameters, which only some releases have

    def __str__(self) -> str:
        return f"{self.role}: {self.kind} of {self.name}"


@dataclass(frozen=True)
class Replacement:
    name: str
    pieces: tuple[Piece, ...]
    builds_on: str | None = None  # an earlier replacement, without which this one stays out
    forcible: bool = True
    since: tuple[int, int] = (0, 0)
    opt_in: bool = False  # judged only when half reads are asked for


@dataclass(frozen=True, eq=False)
class Host:
    package: str
    title: str
    rows: tuple[Row, ...]
    replacements: tuple[Replacement, ...]  # all others build on the first
    patched_roles: tuple[str, ...]  # the modules that call us when they load, in import order
    guard_roles: tuple[str, ...]  # likewise, where they exist; these only refuse requests
    plugin_group: str
    plugin_allowlist: str  # the environment variable that limits which plugins load
    allowed_plugins: Callable[[str], list[str] | None]  # its value -> their names; None is all
    invariance_switch: str  # the variable that asks for the same bits at every batch size
    # (a model's config, environment variables) -> its state's dtype, if not the model's own
    state_dtype: Callable[[Mapping[str, Any], Mapping[str, str]], str | None]
    # (environment variables, row) -> the settings that keep the host from calling our kernels
    obstacles: Callable[[Mapping[str, str], Row], list[str]]

    @property
    def private_package(self) -> str:
        return f"_gdn_decode_{self.package}"

    @property
    def has_half_reads(self) -> bool:
        return any(replacement.opt_in for replacement in self.replacements)

    @property
    def releases_path(self) -> Path:
        return Path(__file__).with_name(f"{self.package}_releases.json")

    def tested_releases(self) -> dict[str, dict[str, str]]:
        """version -> piece -> fingerprint, oldest first."""
        return json.loads(self.releases_path.read_bytes())["releases"]

    def row_for(self, release: tuple[int, ...]) -> Row | None:
        return next((row for row in reversed(self.rows) if row.since <= release), None)

    def replacements_in(self, row: Row, *, opt_in: bool) -> list[Replacement]:
        return [r for r in self.replacements if r.since <= row.since and r.opt_in <= opt_in]

    def attached_modules(self, row: Row) -> dict[str, str]:
        """module name -> role"""
        roles = (*self.patched_roles, *self.guard_roles)
        return {row.modules[role]: role for role in roles if role in row.modules}

    def source_path(self, package_dir: Path, module: str) -> Path:
        return package_dir.joinpath(*module.split(".")[1:]).with_suffix(".py")
