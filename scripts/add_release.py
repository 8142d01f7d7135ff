"""Record the fingerprints of host releases, so that `apply` counts their code as tested.

python -m scripts.add_release 0.36.0       add a release
python -m scripts.add_release              redo all of them, after a change to the table
"""

import argparse
import json
import sys
from pathlib import Path

from packaging.version import Version

from gdn_patch.hosts import HOSTS
from gdn_patch.hosts.table import Host
from gdn_patch.install.compatibility import Sources
from gdn_patch.install.locate import Installed
from scripts.host_sources import fetch


def fingerprints(host: Host, version: str, site: Path) -> dict[str, str]:
    release = Version(version).release
    if (row := host.row_for(release)) is None:
        sys.exit(f"{host.title} {version} is older than the first row of its table.")
    sources = Sources(Installed(host, version, site / host.package, site), row, half_reads=True)
    if faults := list(sources.faults.values()):
        sys.exit(f"{version}: {faults[0]}. Add a row to gdn_patch/hosts/{host.package}.py.")
    return sources.fingerprints


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("versions", nargs="*")
    parser.add_argument("--host", choices=HOSTS, default="vllm")
    arguments = parser.parse_args()
    host = HOSTS[arguments.host]

    releases = host.tested_releases()
    for version in arguments.versions or list(releases):
        found = fingerprints(host, version, fetch(host.package, version))
        others = [releases[other] for other in releases if other != version]
        new = [code for code in found if all(o.get(code) != found[code] for o in others)]
        new = [code for code in new if not code.endswith(": file")]
        print(
            f"{version}: " + (f"new code to review in {'; '.join(new)}" if new else "no new code")
        )
        releases[version] = found
    ordered = {version: releases[version] for version in sorted(releases, key=Version)}
    host.releases_path.write_text(json.dumps({"format": 1, "releases": ordered}, indent=1) + "\n")


if __name__ == "__main__":
    main()
