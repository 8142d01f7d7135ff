"""Say whether the kernels compile to the same code as at another commit, debug lines aside.

python -m scripts.compare_ptx HEAD
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from scripts.revisions import ROOT, export

_DEBUG_SECTIONS = re.compile(r"^\s*\.section\s+\.debug.*", re.MULTILINE | re.DOTALL)
_DEBUG_LINE = re.compile(r"\s*(\.loc\b|\.file\b|\$L__tmp|\.Ltmp|//|;|$)")


def _without_debug_lines(code: str) -> str:
    lines = _DEBUG_SECTIONS.sub("", code).splitlines()
    return "\n".join(line for line in lines if not _DEBUG_LINE.match(line))


def compiled(tree: Path) -> dict[str, set[str]]:
    """Each kernel's PTX and AMD code, for every target and schedule that the tests compile."""
    found = defaultdict(set)
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "pytest", "-nauto", "tests/kernels/test_targets.py"]
        subprocess.run(command, cwd=tree, env=os.environ | {"TRITON_CACHE_DIR": cache}, check=True)
        for path in Path(cache).glob("*/gdn_decode_*"):
            if path.suffix in (".ptx", ".amdgcn"):
                found[path.name].add(_without_debug_lines(path.read_text()))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("revision")
    revision = parser.parse_args().revision
    with tempfile.TemporaryDirectory() as folder:
        export(revision, Path(folder))
        old, new = compiled(Path(folder)), compiled(ROOT)
    for name in sorted({*old, *new}):
        same, gone, added = old[name] & new[name], old[name] - new[name], new[name] - old[name]
        print(f"{name}: {len(same)} the same, {len(gone)} gone, {len(added)} new")
    sys.exit(old != new)


if __name__ == "__main__":
    main()
