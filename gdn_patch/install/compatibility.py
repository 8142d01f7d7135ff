"""The version check: which features may go into this copy of the host.

A fork may keep its release's number, so the code is always compared, whatever the version says.
"""

import functools
import hashlib
import json
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from .. import settings
from ..errors import PatchError
from ..features import DEFERRED_WRITES, HALF_READS, Feature
from ..hosts.table import HostCode, Row
from . import blocks, fingerprint
from .locate import Installed, release_of


@dataclass(frozen=True)
class Compatibility:
    installed: Installed
    row: Row
    accepted: dict[str, str]  # a feature's name -> on what grounds
    refused: dict[str, str]  # likewise, why not
    code: str  # one hash of all the host's code that --force can vouch for
    switched_off: frozenset[str] = frozenset()
    this_build: "Compatibility | None" = None  # if another one was applied, and gave this result

    def require_any(self) -> None:
        if not self.accepted:
            installed, host = self.installed, self.installed.host
            name = host.features[0].name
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
            feature.name: f"{feature.switch} is 0"
            for feature in self.installed.host.features
            if feature.switch and settings.is_off(environ, feature.switch)
        }
        known = {name: why for name, why in off.items() if name in self.accepted | self.refused}
        accepted = {name: why for name, why in self.accepted.items() if name not in off}
        return replace(
            self, accepted=accepted, refused=self.refused | known, switched_off=frozenset(off)
        )

    @property
    def warnings(self) -> list[str]:
        """What the version check refused, unless the user has turned it off anyway."""
        refused = (name for name in self.refused if name not in self.switched_off)
        return [f"{name} stays stock: {self.refused[name]}" for name in refused]

    @property
    def why_no_half_reads(self) -> str | None:
        """None unless they were asked for and refused."""
        why = self.refused.get(HALF_READS.name)
        return why and self.refused.get(DEFERRED_WRITES.name, why)

    @property
    def shortfall(self) -> str | None:
        """What the user does not get with this code, and what to install."""
        installed, host = self.installed, self.installed.host
        lost: dict[str, list[str]] = {}
        for feature in host.features:
            is_wanted = feature is not HALF_READS or self.why_no_half_reads
            if is_wanted and feature.name not in (*self.accepted, *self.switched_off):
                lost.setdefault(feature.gives, []).append(feature.name)
        if not lost:
            return None
        gains = "; ".join(f"{gain} ({', '.join(names)})" for gain, names in lost.items())
        return f"With {installed} you do not get: {gains}. For all of it, {self._remedy()}."

    def _remedy(self) -> str:
        installed, host = self.installed, self.installed.host
        *_, newest = host.tested_releases()
        if self.this_build and not self.this_build.shortfall:
            return "run this gdn-decode's `apply`"
        if release_of(installed.version) < release_of(newest) and not self.warnings:
            return f"install {host.title} {newest}"
        return f"install {host.title} {newest} as published, or a newer gdn-decode"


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
        parse: Callable[[bytes], fingerprint.Module] = fingerprint.Module,
    ):
        self.installed, self.row, self.half_reads = installed, row, half_reads
        self.paths = {role: installed.source(module) for role, module in row.modules.items()}
        self.features = installed.host.features_in(row, half_reads=half_reads)
        self.fingerprints: dict[str, str] = {}
        self.faults: dict[HostCode, str] = {}  # what --force cannot override
        relied_on = dict.fromkeys(code for f in self.features for code in row.relies_on[f])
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
                module = parse(source)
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

    def differences(self, feature: Feature, tested: dict[str, str]) -> list[HostCode]:
        codes = self.row.relies_on[feature]
        return [c for c in codes if self.fingerprints[str(c)] != tested.get(str(c))]


def _check_row(
    sources: Sources, force: bool = False, forced_code: str | None = None
) -> Compatibility:
    installed, row, half_reads = sources.installed, sources.row, sources.half_reads
    host = installed.host
    forcible = [c for f in sources.features if f.forcible for c in row.relies_on[f] if c.forcible]
    prints = [sources.fingerprints.get(str(c)) for c in forcible]
    code = hashlib.sha256(json.dumps(prints).encode()).hexdigest()
    tested = {
        version: fingerprints
        for version, fingerprints in reversed(host.tested_releases().items())
        if host.row_for(release_of(version)) == row
    }
    accepted: dict[str, str] = {}
    refused: dict[str, str] = {}
    if half_reads and host.has_half_reads and HALF_READS not in row.relies_on:
        major, minor = next(row.since for row in host.rows if HALF_READS in row.relies_on)
        refused[HALF_READS.name] = f"{host.title} {major}.{minor} or newer is needed"
    for feature in sources.features:
        name, needed = feature.name, feature.requires or host.features[0]
        if needed is not feature and needed.name not in accepted:
            refused[name] = f"it needs {needed.name}"
        elif faults := [sources.faults[c] for c in row.relies_on[feature] if c in sources.faults]:
            refused[name] = faults[0]
        else:
            changes = {v: sources.differences(feature, tested[v]) for v in tested}
            binding = {v: [c for c in changes[v] if not c.forcible] for v in tested}
            nearest = min(
                tested, key=lambda v: (len(binding[v]), len(changes[v]), v != installed.version)
            )
            may_force = feature.forcible and not binding[nearest]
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
        if all(installed.source(row.modules[role]).is_file() for role in host.essential_roles)
    ] or [own or host.rows[-1]]
    checked, known = [], host.tested_releases().values()
    parse = functools.cache(fingerprint.Module)  # the rows share most of their files
    for row in rows:
        sources = Sources(installed, row, half_reads=half_reads, known=known, parse=parse)
        unforced, found = _check_row(sources), _check_row(sources, force, forced_code)
        if row is own and not unforced.refused:
            return found
        checked.append((len(unforced.accepted), bool(found.accepted), found))
    return max(checked, key=lambda each: each[:2])[-1]  # on a tie, its own row or the newest
