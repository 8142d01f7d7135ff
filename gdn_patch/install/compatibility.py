"""The version check: which replacements may go into this copy of the host.

A fork may keep its release's number, so the code is always compared, whatever the version says.
"""

import hashlib
import json
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from .. import settings
from ..errors import PatchError
from ..hosts.table import HostCode, Replacement, Row
from . import blocks, fingerprint
from .locate import Installed, release_of


@dataclass(frozen=True)
class Compatibility:
    installed: Installed
    row: Row
    accepted: dict[str, str]  # replacement -> on what grounds
    refused: dict[str, str]  # replacement -> why not
    code: str  # one hash of all the host's code that --force can vouch for
    switched_off: frozenset[str] = frozenset()

    def require_any(self) -> None:
        if not self.accepted:
            installed, host = self.installed, self.installed.host
            name = host.replacements[0].name
            first, *_, last = host.tested_releases()
            old = (0, 2) <= release_of(installed.version) < host.rows[0].since  # untagged is 0.1
            raise PatchError(
                f"{f'{installed} is too old. ' if old else ''}Nothing in {installed} can be "
                f"replaced. {name}: {self.refused[name]}. This gdn-decode was tested with "
                f"{host.title} {first} to {last}: install one of those, or a newer gdn-decode."
            )

    def switched(self, environ: Mapping[str, str]) -> "Compatibility":
        """Less what the server's variables turn off."""
        off = {
            r.name: f"{r.switch} is 0"
            for r in self.installed.host.replacements
            if r.switch and settings.is_off(environ, r.switch)
            if r.name in self.accepted or r.name in self.refused
        }
        accepted = {name: why for name, why in self.accepted.items() if name not in off}
        return replace(
            self, accepted=accepted, refused=self.refused | off, switched_off=frozenset(off)
        )

    @property
    def warnings(self) -> list[str]:
        """What the version check refused, unless the user has turned it off anyway."""
        refused = (name for name in self.refused if name not in self.switched_off)
        return [f"{name} stays stock: {self.refused[name]}" for name in refused]

    @property
    def why_no_half_reads(self) -> str | None:
        """None unless they were asked for and refused."""
        names = (r.name for r in self.installed.host.replacements if r.half_reads)
        return next((self.refused[name] for name in names if name in self.refused), None)


class Sources:
    """The host's code as one row of its table locates it, less our own blocks.

    A file that equals one of the `known` releases' has its fingerprints, which spares parsing it.
    """

    def __init__(
        self,
        installed: Installed,
        row: Row,
        *,
        half_reads: bool,
        known: Collection[Mapping[str, str]] = (),
    ):
        self.installed, self.row, self.half_reads = installed, row, half_reads
        self.paths = {role: installed.source(module) for role, module in row.modules.items()}
        self.replacements = installed.host.replacements_in(row, half_reads=half_reads)
        self.fingerprints: dict[str, str] = {}
        self.faults: dict[HostCode, str] = {}  # what --force cannot override
        relied_on = dict.fromkeys(c for r in self.replacements for c in r.relies_on)
        for role, path in self.paths.items():
            if not (codes := [code for code in relied_on if code.role == role]):
                continue
            try:
                absent = all(code.may_be_absent for code in codes) and not path.exists()
                source = b"" if absent else blocks.without(path.read_bytes(), path, installed.host)
                file, digest = f"{role}: file", hashlib.sha256(source).hexdigest()
                self.fingerprints[file], names = digest, {str(code) for code in codes}
                if same := [r for r in known if r.get(file) == digest and names <= r.keys()]:
                    self.fingerprints |= {name: same[0][name] for name in names}
                    continue
                module = fingerprint.Module(source)
                for code in codes:
                    self._read(code, module)
            except FileNotFoundError:
                self.faults |= dict.fromkeys(codes, f"{path} is missing")
            except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
                python = f"Python {sys.version_info.major}.{sys.version_info.minor}"
                self.faults |= dict.fromkeys(codes, f"{python} cannot parse {path} ({error})")

    def _read(self, code: HostCode, module: fingerprint.Module) -> None:
        file = self.paths[code.role].name
        if not (functions := module.find(code)) and not code.may_be_absent:
            verb = "calls" if code.kind == "callers" else "defines"
            self.faults[code] = f"{file} no longer {verb} {code.name}"
            return
        found = fingerprint.parameters(functions[-1]) if functions else ()
        if code.parameters not in (None, tuple(p for p in found if p not in code.optional)):
            self.faults[code] = f"{code.name} has other parameters ({', '.join(found)})"
        else:
            self.fingerprints[str(code)] = module.fingerprint(code)

    def differences(self, replacement: Replacement, tested: dict[str, str]) -> list[HostCode]:
        return [c for c in replacement.relies_on if self.fingerprints[str(c)] != tested.get(str(c))]


def _check_row(
    sources: Sources, force: bool = False, forced_code: str | None = None
) -> Compatibility:
    installed, row, half_reads = sources.installed, sources.row, sources.half_reads
    host = installed.host
    forcible = [c for r in sources.replacements for c in r.relies_on if r.forcible and c.forcible]
    prints = [sources.fingerprints.get(str(c)) for c in forcible]
    code = hashlib.sha256(json.dumps(prints).encode()).hexdigest()
    tested = {
        version: fingerprints
        for version, fingerprints in reversed(host.tested_releases().items())
        if host.row_for(release_of(version)) == row
    }
    accepted: dict[str, str] = {}
    refused = {
        r.name: f"{host.title} {r.since[0]}.{r.since[1]} or newer is needed"
        for r in host.replacements
        if half_reads and r.half_reads and r not in sources.replacements
    }
    for replacement in sources.replacements:
        name = replacement.name
        if replacement.builds_on and replacement.builds_on not in accepted:
            refused[name] = f"it builds on {replacement.builds_on}"
        elif faults := [sources.faults[c] for c in replacement.relies_on if c in sources.faults]:
            refused[name] = faults[0]
        else:
            changes = {v: sources.differences(replacement, tested[v]) for v in tested}
            binding = {v: [c for c in changes[v] if not c.forcible] for v in tested}
            nearest = min(
                tested, key=lambda v: (len(binding[v]), len(changes[v]), v != installed.version)
            )
            may_force = replacement.forcible and not binding[nearest]
            changed = " and ".join(
                f"the {c.kind} of {c.name} in {sources.paths[c.role].name}"
                for c in changes[nearest]
            )
            if not changed:
                accepted[name] = f"same code as {host.title} {nearest}"
            elif may_force and (force or forced_code == code):
                accepted[name] = f"forced, despite changes to {changed}"
            else:
                hint = " (--force overrides this)" if may_force else ""
                refused[name] = f"no tested release matches {changed}{hint}"
    return Compatibility(installed, row, accepted, refused, code)


def check_compatibility(
    installed: Installed,
    *,
    force: bool = False,
    forced_code: str | None = None,
    half_reads: bool = False,
) -> Compatibility:
    """`forced_code` is an earlier result's `code`: --force holds for that code, and no other."""
    host = installed.host
    own = host.row_for(release_of(installed.version))
    # A build's number says little, so other rows count too, if their modules exist.
    rows = [
        row
        for row in sorted(reversed(host.rows), key=lambda row: row != own)
        if all(installed.source(row.modules[role]).is_file() for role in host.patched_roles)
    ] or [own or host.rows[-1]]
    forced, known = [], host.tested_releases().values()
    for row in rows:
        sources = Sources(installed, row, half_reads=half_reads, known=known)
        forced.append(_check_row(sources, force, forced_code))
        if _check_row(sources).accepted:  # a row that matches unforced comes first
            return forced[-1]
    return next((found for found in forced if found.accepted), forced[0])
