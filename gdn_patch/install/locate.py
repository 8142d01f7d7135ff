"""Finds a host in a Python environment, without importing it."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from ..errors import PatchError
from ..hosts.table import Host

_PROBE = """
import sys
sys.path = [entry for entry in sys.path if entry]  # the working directory is not the server's
import importlib.util, json
spec = importlib.util.find_spec(sys.argv[1])
print()
print(json.dumps([sys.version_info[:2], sys.executable, sys.path, spec and spec.origin]))
"""


@dataclass(frozen=True)
class Installed:
    host: Host
    version: str
    package: Path
    site: Path  # holds the host's metadata; apart from `package` in an editable install

    def __str__(self) -> str:
        return f"{self.host.title} {self.version}"

    def source(self, module: str) -> Path:
        return self.host.source_path(self.package, module)


@dataclass(frozen=True)
class Environment:
    host: Host
    python: str
    path: list[str]
    origin: str | None  # the host's __init__.py; None for the folders that an uninstall leaves

    def distributions(self, name: str) -> list[metadata.Distribution]:
        return [
            d
            for d in metadata.distributions(name=name, path=self.path)
            if d.read_text("METADATA") or d.read_text("PKG-INFO")
        ]

    def find_host(self) -> Installed | None:
        if not self.origin:
            return None
        package = Path(self.origin).absolute().parent
        for distribution in self.distributions(self.host.package):
            site = Path(str(distribution.locate_file(""))).absolute()
            # Metadata with another copy of the package beside it describes that copy.
            if site == package.parent or not (site / package.name / "__init__.py").exists():
                return Installed(self.host, distribution.version, package, site)
        return Installed(self.host, _built_version(package), package, package.parent)

    def require_host(self) -> Installed:
        if installed := self.find_host():
            return installed
        raise PatchError(
            f"{self.host.title} is not installed for {self.python}. Run this with the Python "
            f"that runs {self.host.title}, or name that one with --python PATH. For another "
            "server, give --host."
        )

    def our_sites(self) -> list[Path]:
        """The host's folder, and any where an uninstalled host has left our files behind."""
        installed = self.find_host()
        sites = [installed.site] if installed else []
        for site in (Path(entry).absolute() for entry in self.path):
            has_host = (site / self.host.package / "__init__.py").exists() or any(
                metadata.distributions(name=self.host.package, path=[str(site)])
            )
            if (
                not has_host
                and site not in sites
                and any(site.glob(f"*{self.host.private_package[1:]}*"))
            ):
                sites.append(site)
        return sites


def _built_version(package: Path) -> str:
    """The version of a source tree that is on the path without being installed."""
    stamp = package / "_version.py"
    found = stamp.exists() and re.search(rb"^__version__ = .*'(.+)'", stamp.read_bytes(), re.M)
    return found[1].decode() if found else "of unknown version"


def this_process(host: Host) -> Environment:
    spec = find_spec(host.package)
    return Environment(host, sys.executable, list(sys.path), spec.origin if spec else None)


def probe(host: Host, python: str | None = None, first_on_path: Path | None = None) -> Environment:
    """Ask an interpreter, or an environment's folder, where it would import the host from."""
    python = python or sys.executable
    program = shutil.which(python) or shutil.which(str(Path(python, "bin", "python")))
    remedy = "Give --python the interpreter that runs the server, such as .venv/bin/python."
    if not program:
        raise PatchError(f"{python} is not a program that can be run. {remedy}")
    environ = dict(os.environ)
    if first_on_path:
        entries = [str(first_on_path), environ.get("PYTHONPATH")]
        environ["PYTHONPATH"] = os.pathsep.join(filter(None, entries))
    try:
        command = [program, "-B", "-c", _PROBE, host.package]
        reply = subprocess.run(
            command, env=environ, stdin=subprocess.DEVNULL, capture_output=True, timeout=60
        )
        version, executable, path, origin = json.loads(reply.stdout.splitlines()[-1])
    except (OSError, subprocess.TimeoutExpired, IndexError, TypeError, ValueError) as error:
        raise PatchError(f"{program} did not answer as a Python 3 would. {remedy}") from error
    if version < [3, 10]:
        raise PatchError(
            f"{program} is Python {version[0]}.{version[1]}, and gdn-decode needs 3.10 or newer. "
            f"{remedy}"
        )
    return Environment(host, executable, path, origin)
