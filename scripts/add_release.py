"""Record the fingerprints of host releases, so that `apply` counts their code as tested.

python -m scripts.add_release 0.37.0       add a release, and print the diffs to read, by feature
python -m scripts.add_release              redo all of them, after a change to the table
"""

import argparse
import ast
import difflib
import functools
import json
import sys
from collections.abc import Iterator

from packaging.version import Version

from gdn_patch.hosts import HOSTS
from gdn_patch.hosts.table import Host, HostCode
from gdn_patch.install import fingerprint
from gdn_patch.install.locate import Installed
from gdn_patch.install.sources import Sources
from scripts.host_sources import fetch

_parsed = functools.cache(fingerprint.Module)


def installed_copy(host: Host, version: str) -> Installed:
    site = fetch(host.package, version)
    return Installed(host, version, site / host.package, site)


def sources_of(host: Host, version: str) -> Sources:
    if (row := host.row_for(Version(version).release)) is None:
        sys.exit(f"{host.title} {version} is older than the first row of its table.")
    return Sources(installed_copy(host, version), row, half_reads=True)


def _covered(sources: Sources, code: HostCode) -> dict[str, list[str]]:
    """The lines of each statement under this fingerprint, without comments, by its first."""
    path = sources.paths.get(code.role)
    if not (path and path.exists()):
        return {}
    nodes = _parsed(path.read_bytes()).covered(code)
    texts = dict.fromkeys(ast.unparse(node) for part in nodes for node in part)
    found: dict[str, list[str]] = {}
    for lines in map(str.splitlines, texts):
        heading = next(line for line in lines if not line.startswith("@"))
        found.setdefault(heading.partition("(")[0], []).extend(lines)
    return found


def diffs(old: Sources, new: Sources) -> Iterator[str]:
    """Each one under the first feature that relies on it."""
    shown: set[tuple[str, str]] = set()
    for feature in new.features:
        codes = new.row.relies_on[feature]
        changed = [c for c in codes if new.fingerprints.get(str(c)) != old.fingerprints.get(str(c))]
        if changed:
            yield f"\n=== {feature.name}: {', '.join(dict.fromkeys(c.name for c in changed))}"
        for code in changed:
            before, after = _covered(old, code), _covered(new, code)
            for heading in before | after:
                if (code.role, heading) not in shown:
                    shown.add((code.role, heading))
                    where = f"{new.paths[code.role].name}: {heading}"
                    was, now = (f"{sources.installed.version} {where}" for sources in (old, new))
                    lines = before.get(heading, []), after.get(heading, [])
                    yield from difflib.unified_diff(*lines, was, now, lineterm="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("versions", nargs="*")
    parser.add_argument("--host", choices=HOSTS, default="vllm")
    arguments = parser.parse_args()
    host = HOSTS[arguments.host]

    releases = host.tested_releases()
    for version in arguments.versions or list(releases):
        new = sources_of(host, version)
        earlier = [other for other in releases if Version(other) < Version(version)]
        if arguments.versions and earlier:
            lines = list(diffs(sources_of(host, max(earlier, key=Version)), new))
            print("\n".join(lines) or f"{version}: no new code")
        if faults := list(new.faults.values()):
            sys.exit(f"{version}: {faults[0]}. Add a row in gdn_patch/hosts/{host.package}.")
        releases[version] = new.fingerprints
    ordered = {version: releases[version] for version in sorted(releases, key=Version)}
    host.releases_path.write_text(json.dumps({"format": 1, "releases": ordered}, indent=1) + "\n")


if __name__ == "__main__":
    main()
