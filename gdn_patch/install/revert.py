"""The `revert` command.

It cuts our blocks out of the files as they are now and never copies a backup over one. So no
upgrade or edit can be undone by it, and it works without the record and the backups.
"""

import hashlib
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from ..errors import PatchError, print_any_text
from ..hosts import host_named
from ..hosts.table import Host
from . import changes, file_mode, locate, plugin_mode, private, record
from .changes import Change
from .locate import Environment, Installed
from .record import Record


def packages(site: Path, installed: Installed | None, found: Record | None) -> list[Path]:
    """Where blocks may be. An editable checkout keeps its own when it is uninstalled."""
    named = [found and found.package_from(site), installed and installed.package]
    return list({package.resolve(): package for package in named if package}.values())


def locked(host: Host, sites: Mapping[Path, Installed | None]) -> AbstractContextManager[None]:
    """The host's own folder too: several environments may share one checkout."""
    folders = list(sites)
    for site, installed in sites.items():
        folders += packages(site, installed, record.read_if_sound(site / host.private_package))
    return changes.locked(folders)


def revert(environment: Environment, only_site: Path | None = None) -> list[str]:
    """Remove all that `apply` left, and return what happened, a line each."""
    host, installed = environment.host, environment.find_host()
    sites = [only_site] if only_site else environment.our_sites()
    planned: list[Change] = []
    report: list[str] = []
    hosts = {s: installed if installed and installed.site.samefile(s) else None for s in sites}
    with locked(host, hosts):
        for site, its_host in hosts.items():
            _plan(host, site, its_host, planned, report)
        changes.make_all(planned)
    others = environment.other_patched_hosts("revert")
    if planned:
        left = f"Nothing of gdn-decode is left for {host.title}."
        report.append(f"{installed} is stock." if installed else left)
    elif installed:
        report = [f"Nothing to revert: {installed} at {installed.package} is not patched."]
    else:
        report = [
            f"Nothing to revert for {host.title}: it is not installed for {environment.python}, "
            "and has no patch left there. Use --python PATH for another environment."
        ]
    return report + others


def _plan(
    host: Host, site: Path, installed: Installed | None, planned: list[Change], report: list[str]
) -> None:
    folder = site / host.private_package
    found = record.read_if_sound(folder)
    if folder.exists() and not found:
        report.append(f"The record in {folder} is missing or damaged; `revert` does not need it.")

    if installed:
        file_mode.require_undamaged(installed, found)
    planned += changes.remove(folder / private.FINISHED)
    patched: set[str] = set()
    for package in packages(site, installed, found):
        planned += file_mode.plan(host, package, [], found)
        for module, original in file_mode.originals(host, package).items():
            patched.add(module)
            report.append(_outcome(host.source_path(package, module), module, original, found))
            if found and not (folder / private.backup_name(module)).exists():
                report.append("Its backup is missing; `revert` does not need it.")
    if found and not patched.issuperset(found.files) and (folder / private.FINISHED).exists():
        report.append(
            f"{host_history(host, found, installed)}, which removed the patch. "
            "No backup was put over its files."
        )

    if plugin := plugin_mode.plan_removal(host, site):
        report.append("Removed the plugin.")
    if ours := private.plan_removal(folder):
        report.append(f"Removed {folder}.")
    planned += plugin + ours


def _outcome(path: Path, module: str, original: bytes, found: Record | None) -> str:
    if not found or module not in found.files:
        return f"Removed the block from {path}."
    if hashlib.sha256(original).hexdigest() == found.files[module].sha256:
        return f"Restored {path}, byte for byte."
    return f"Removed the block from {path}, and kept the other edits made since `apply`."


def host_history(host: Host, found: Record, installed: Installed | None) -> str:
    if not installed:
        return f"{host.title} {found.host_version} was uninstalled after `apply`"
    if installed.version == found.host_version:
        return f"{installed} was reinstalled or edited after `apply`"
    return f"{host.title} changed from {found.host_version} to {installed.version} after `apply`"


def main(host_name: str, site: Path) -> None:
    """The private package's revert.py."""
    print_any_text()
    if sys.argv[1:] not in ([], ["revert"]):
        sys.exit(f"{sys.argv[0]} takes no arguments. It undoes gdn-decode's `apply` in {site}.")
    try:
        environment = locate.probe(host_named(host_name), first_on_path=site)
        print("\n".join(revert(environment, only_site=site)))
    except (PatchError, OSError) as error:
        sys.exit(f"Error: {error}")
