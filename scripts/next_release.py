"""What a release of vLLM gets from today's gdn-decode, by its sources.

python -m scripts.next_release                      the newest on the package index
python -m scripts.next_release --hold-out 0.36.0    as if we had never seen this one
"""

import argparse
import dataclasses

from packaging.version import Version

from gdn_patch.hosts.table import Host
from gdn_patch.hosts.vllm import VLLM
from gdn_patch.install.compatibility import Compatibility, check_compatibility
from scripts import host_sources
from scripts.add_release import installed_copy


def before(version: str) -> Host:
    """Without the data of this release and of later ones. Their bindings go with their rows."""
    first_unseen = Version(version)
    seen = {v: x for v, x in VLLM.tested_releases().items() if Version(v) < first_unseen}

    class Earlier(Host):
        def tested_releases(self) -> dict[str, dict[str, str]]:
            return seen

    rows = tuple(row for row in VLLM.rows if row.since <= max(map(Version, seen)).release)
    return dataclasses.replace(Earlier(**vars(VLLM)), rows=rows)


def outlook(version: str, hold_out: bool) -> Compatibility:
    host = before(version) if hold_out else VLLM
    return check_compatibility(installed_copy(host, version), environ={})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("versions", nargs="*")
    parser.add_argument("--hold-out", action="store_true")
    arguments = parser.parse_args()
    for version in arguments.versions or [host_sources.newest(VLLM.package)]:
        found = outlook(version, arguments.hold_out)
        reviewed, every = found.accepted.keys() - found.unreviewed, found.accepted | found.refused
        print(
            f"{found.installed} gets {len(found.accepted)} of {len(every)} features, "
            f"{len(reviewed)} of them on reviewed code. `qualify` can add {len(found.qualifiable)}."
        )
        for name, why in every.items():
            print(f"  {'+' if name in found.accepted else '-'} {name}: {why}")


if __name__ == "__main__":
    main()
