"""Fetches a host's Python sources from its wheel, once: host_sources.py PACKAGE==VERSION..."""

import contextlib
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "gdn-decode", "sources")

# The sources are the same in each wheel of a release, so ask for one that all releases have.
_WHEEL = ["--python-version=3.12", *(f"--platform=manylinux_2_{n}_x86_64" for n in range(17, 40))]


def newest(package: str) -> str:
    """On the package index. Its first line is `NAME (VERSION)`."""
    command = [sys.executable, "-m", "pip", "index", "versions", "--only-binary=:all:", *_WHEEL]
    return subprocess.check_output([*command, package], text=True).split()[1].strip("()")


def fetch(package: str, version: str) -> Path:
    """A folder that holds the package and its metadata, like a site-packages. Do not edit it."""
    site = CACHE / f"{package}-{version}"
    if not site.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
            options = ["--no-cache-dir", "--only-binary=:all:", *_WHEEL, "--dest", scratch]
            subprocess.run([*download, *options, f"{package}=={version}"], check=True)
            draft = Path(scratch, "site")
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                wanted = [n for n in wheel.namelist() if n.endswith(".py") or ".dist-info/" in n]
                wheel.extractall(draft, wanted)
            with contextlib.suppress(OSError):  # another process got there first
                draft.rename(site)
    return site


if __name__ == "__main__":
    for release in sys.argv[1:]:
        fetch(*release.split("=="))
