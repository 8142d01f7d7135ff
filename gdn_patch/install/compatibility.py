"""The version check: which features may go into this copy of the host.

A fork may keep its release's number, so the code is always compared, whatever the version says.
"""

import functools
import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from .. import settings
from ..errors import PatchError
from ..features import DEFERRED_WRITES, HALF_READS, Feature, Tier
from ..hosts.table import Row
from . import fingerprint, qualifications
from .locate import Installed, release_of
from .qualifications import Qualification
from .sources import Sources

_GROUNDS = {
    Tier.SETTING: "unreviewed code, where it only changes settings or reports",
    Tier.CHECKED: "unreviewed code, so the server compares it with stock first",
    Tier.REVIEWED: "unreviewed code, on which it passed `qualify`. That holds for the same flags",
}
_QUALIFY = "`qualify`"


@dataclass(frozen=True)
class Compatibility:
    installed: Installed
    row: Row
    accepted: dict[str, str]  # a feature's name -> on what grounds
    refused: dict[str, str]  # likewise, why not
    code: str  # one hash of all the host's code that --force can vouch for
    switched_off: frozenset[str] = frozenset()
    this_build: "Compatibility | None" = None  # if another one was applied, and gave this result
    unreviewed: Mapping[str, Tier] = field(default_factory=dict)  # among the accepted
    qualifiable: frozenset[str] = frozenset()  # among the refused
    qualifications: Sequence[Qualification] = ()
    known_fields: frozenset[str] = frozenset()
    # For `settings.FINGERPRINTS`. Empty for a reviewed release, whose check parses nothing.
    to_inherit: Mapping[str, Mapping[str, str]] = field(default_factory=dict, compare=False)

    @property
    def to_check(self) -> list[str]:
        """By the server, before it trusts them."""
        return [name for name in self.accepted if self.unreviewed.get(name) is Tier.CHECKED]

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
        remedy = self._remedy()
        if self.qualifiable >= {name for names in lost.values() for name in names}:
            remedy = f"run {_QUALIFY}, or {remedy}"
        elif self.qualifiable:
            remedy += f". For more of it, run {_QUALIFY}"
        return f"With {installed} you do not get: {gains}. For all of it, {remedy}."

    def _remedy(self) -> str:
        installed, host = self.installed, self.installed.host
        *_, newest = host.tested_releases()
        if self.this_build and not self.this_build.shortfall:
            return "run this gdn-decode's `apply`"
        if release_of(installed.version) < release_of(newest) and not self.warnings:
            return f"install {host.title} {newest}"
        return f"install {host.title} {newest} as published, or a newer gdn-decode"


def _check_row(
    sources: Sources, force: bool = False, forced_code: str | None = None
) -> Compatibility:
    installed, row, half_reads = sources.installed, sources.row, sources.half_reads
    host = installed.host
    forcible = [c for f in sources.features if f.forcible for c in row.relies_on[f] if c.forcible]
    prints = [sources.fingerprints.get(str(c)) for c in forcible]
    code = hashlib.sha256(json.dumps(prints).encode()).hexdigest()
    accepted: dict[str, str] = {}
    refused: dict[str, str] = {}
    if half_reads and host.has_half_reads and HALF_READS not in row.relies_on:
        major, minor = next(row.since for row in host.rows if HALF_READS in row.relies_on)
        refused[HALF_READS.name] = f"{host.title} {major}.{minor} or newer is needed"
    for feature in sources.features:
        name, needed = feature.name, feature.requires or host.features[0]
        relied_on = *row.relies_on[feature], *row.padding_rules(feature)
        if needed is not feature and needed.name not in accepted:
            refused[name] = f"it needs {needed.name}"
        elif fault := sources.first_fault(relied_on):
            refused[name] = fault
        else:
            changes = {v: sources.differences(relied_on, v) for v in sources.tested}
            binding = {v: [c for c in changes[v] if not c.forcible] for v in changes}
            nearest = min(
                changes, key=lambda v: (len(binding[v]), len(changes[v]), v != installed.version)
            )
            may_force = feature.forcible and not binding[nearest]
            changed = sources.described(changes[nearest])
            if not changed:
                accepted[name] = f"same code as {host.title} {nearest}"
            elif may_force and (force or forced_code == code):
                accepted[name] = f"forced, despite changes to {changed}"
            else:
                hint = " (--force overrides this)" if may_force else ""
                refused[name] = f"no tested release matches {changed}{hint}"
    return Compatibility(
        installed, row, accepted, refused, code, known_fields=sources.known_fields()
    )


def _why_it_cannot_fit(feature: Feature, sources: Sources) -> str | None:
    row = sources.row
    if feature.tier is Tier.REVIEWED:
        return sources.first_fault(row.relies_on[feature])
    if fault := sources.first_fault(row.structure[feature]):
        return fault
    rules = row.padding_rules(feature)
    changed = min((sources.differences(rules, version) for version in sources.tested), key=len)
    return f"no tested release matches {sources.described(changed)}" if changed else None


def _with_unreviewed(
    found: Compatibility, sources: Sources, environ: Mapping[str, str]
) -> Compatibility:
    """Adds what each refused feature's tier allows."""
    accepted, refused = dict(found.accepted), dict(found.refused)
    unreviewed: dict[str, Tier] = {}
    qualifiable: set[str] = set()
    results, advice = [], f"{_QUALIFY} can turn it on"
    try:
        if settings.QUALIFYING not in environ:
            results = qualifications.of(found.installed, environ)
    except PatchError as error:
        advice = str(error)
    for feature in sources.features:
        name, is_reviewed_tier = feature.name, feature.tier is Tier.REVIEWED
        if name in accepted or not (is_reviewed_tier or feature in found.row.structure):
            continue
        # A comparison also covers the features that a checked one stands in for.
        needed = feature.requires if feature.tier is not Tier.CHECKED else None
        needed = needed or (sources.features[0] if is_reviewed_tier else None)
        has_passed = any(name in result.passed for result in results)
        if why := _why_it_cannot_fit(feature, sources):
            refused[name] = why
        elif any(name in result.failed for result in results):
            refused[name] = f"it failed {_QUALIFY} on this install"
        elif needed and needed.name not in accepted:
            refused[name] = f"it needs {needed.name}"
            qualifiable |= {name} if needed.name in qualifiable else set()
        elif is_reviewed_tier and not (has_passed or settings.is_on(environ, settings.QUALIFYING)):
            if needed and needed.name in unreviewed:
                refused[name] = f"it rests on {needed.name}, whose code is unreviewed"
            refused[name] += f" ({advice})"
            qualifiable.add(name)
        else:
            accepted[name], unreviewed[name] = _GROUNDS[feature.tier], feature.tier
            del refused[name]
    return replace(
        found,
        accepted={f.name: accepted[f.name] for f in sources.features if f.name in accepted},
        refused=refused,
        unreviewed=unreviewed,
        qualifiable=frozenset(qualifiable),
        qualifications=results,
    )


def check_compatibility(
    installed: Installed,
    *,
    force: bool = False,
    forced_code: str | None = None,
    half_reads: bool = False,
    environ: Mapping[str, str] = os.environ,
) -> Compatibility:
    """`forced_code` is an earlier result's `code`: --force holds for that code, and no other."""
    host = installed.host
    own = host.row_for(release_of(installed.version))
    # A build's number says little, so other rows count too, if their modules exist.
    present = [
        row
        for row in sorted(reversed(host.rows), key=lambda row: row != own)
        if all(installed.source(row.modules[role]).is_file() for role in host.essential_roles)
    ]
    checked, known = [], host.tested_releases().values()
    parse = functools.cache(fingerprint.Module)  # the rows share most of their files
    inherited = json.loads(environ.get(settings.FINGERPRINTS) or "{}")
    for row in present or [own or host.rows[-1]]:
        sources = Sources(
            installed, row, half_reads=half_reads, known=known, inherited=inherited, parse=parse
        )
        unforced, found = _check_row(sources), _check_row(sources, force, forced_code)
        if row is own and not unforced.refused:
            return found
        checked.append((len(unforced.accepted), bool(found.accepted), found, sources))
    *_, found, sources = max(checked, key=lambda each: each[:2])  # on a tie, its own or the newest
    found = replace(found, to_inherit={each.key: each.fingerprints for *_, each in checked})
    if settings.is_off(environ, settings.UNREVIEWED) or not (present and found.row.structure):
        return found
    return _with_unreviewed(found, sources, environ) if found.refused else found
