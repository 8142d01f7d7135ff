"""Finds a host in a Python environment, without importing it."""

import contextlib
import email
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from ..errors import PatchError
from ..hosts import HOSTS
from ..hosts.table import Host

_PROBE = """
import sys
sys.path = [entry for entry in sys.path if entry]  # the working directory is not the server's
import importlib.util, json
origins = {name: getattr(importlib.util.find_spec(name), "origin", None) for name in sys.argv[1:]}
print()
print(json.dumps([sys.version_info[:2], sys.executable, sys.path, origins]))
"""
_UNKNOWN = "of unknown version"


def release_of(version: str) -> tuple[int, ...]:
    """Its leading numbers. Vendors' builds do not keep to PEP 440."""
    found = re.match(r"v?([0-9]+(?:\.[0-9]+)*)", version)
    return tuple(map(int, found[1].split("."))) if found else ()


def version_in(module: Path) -> str | None:
    source = module.read_text("latin-1") if module.is_file() else ""
    found = re.search(r"""^__version__\b.*=\s*['"](.+?)['"]""", source, re.M)
    return found[1] if found else None


def version_installed_in(site: Path, name: str) -> str | None:
    """Read as bytes: importlib.metadata fails on all but UTF-8."""
    for file in ("METADATA", "PKG-INFO"):
        for path in site.glob(f"{name}[-.]*info/{file}"):
            return str(email.message_from_bytes(path.read_bytes()).get("Version", _UNKNOWN))
    return None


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
    # package -> its __init__.py; None also for the folders that an uninstall leaves
    origins: Mapping[str, str | None]

    @property
    def sites(self) -> list[Path]:
        """Each folder on the path, under the first of its names: lib64 may link to lib."""
        found: dict[Path, Path] = {}
        for site in filter(Path.is_dir, map(Path, self.path)):
            found.setdefault(site.resolve(), site.absolute())
        return list(found.values())

    def find_host(self) -> Installed | None:
        if not (origin := self.origins[self.host.package]):
            return None
        package = Path(origin).absolute().parent
        for site in self.sites:
            # Metadata with another copy of the package beside it describes that copy.
            if (version := version_installed_in(site, self.host.package)) and (
                site == package.parent or not (site / package.name / "__init__.py").exists()
            ):
                return Installed(self.host, version, package, site)
        version = version_in(package / "_version.py") or _UNKNOWN
        return Installed(self.host, version, package, package.parent)

    def require_host(self) -> Installed:
        if installed := self.find_host():
            return installed
        raise PatchError(
            f"{self.host.title} is not installed for {self.python}. Run this with the Python "
            f"that runs {self.host.title}, or name that one with --python PATH. For another "
            "server, give --host."
        )

    def other_patched_hosts(self, command: str) -> list[str]:
        """A line for each, as a command looks at one host only."""
        return [
            f"{host.title} is patched here: run `{command} --host {host.package}`."
            for host in HOSTS.values()
            if host is not self.host
            and any((site / host.private_package).exists() for site in self.sites)
        ]

    def our_sites(self) -> list[Path]:
        """The host's folder, and any where an uninstalled host has left our files behind."""
        installed, package = self.find_host(), self.host.package
        return ([installed.site] if installed else []) + [
            site
            for site in self.sites
            if any(site.glob(f"*{self.host.private_package[1:]}*"))
            and not (site / package / "__init__.py").exists()
            and not version_installed_in(site, package)
        ]


def this_process(host: Host) -> Environment:
    origins = {host.package: getattr(find_spec(host.package), "origin", None)}
    return Environment(host, sys.executable, list(sys.path), origins)


def servers(host: Host, python: str | None) -> Environment:
    """The one that the user means. pipx and `uv tool` run us outside the one that is activated."""
    own = probe(host, python)
    active = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    if python or not active or own.our_sites():
        return own
    with contextlib.suppress(PatchError):
        activated = probe(host, active)
        if activated.our_sites() or (activated.origins["torch"] and not own.origins["torch"]):
            return activated
    return own


def probe(host: Host, python: str | None = None, first_on_path: Path | None = None) -> Environment:
    """Ask an interpreter, or an environment's folder, where it would import the host from."""
    python = python or sys.executable
    program = shutil.which(str(Path(python, "bin", "python"))) or shutil.which(python)
    remedy = "Give --python the interpreter that runs the server, such as .venv/bin/python."
    if not program:
        raise PatchError(f"{python} is not a program that can be run. {remedy}")
    environ = dict(os.environ)
    if first_on_path:
        entries = [str(first_on_path), environ.get("PYTHONPATH")]
        environ["PYTHONPATH"] = os.pathsep.join(filter(None, entries))
    try:
        command = [program, "-B", "-c", _PROBE, host.package, "torch", "triton"]
        reply = subprocess.run(
            command, env=environ, stdin=subprocess.DEVNULL, capture_output=True, timeout=60
        )
        version, executable, path, origins = json.loads(reply.stdout.splitlines()[-1])
    except (OSError, subprocess.TimeoutExpired, IndexError, TypeError, ValueError) as error:
        raise PatchError(f"{program} did not answer as a Python 3 would. {remedy}") from error
    if version < [3, 10]:
        raise PatchError(
            f"{program} is Python {version[0]}.{version[1]}, and gdn-decode needs 3.10 or newer. "
            f"{remedy}"
        )
    return Environment(host, executable, path, origins)
