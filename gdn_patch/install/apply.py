"""The `apply` command."""

import difflib
import os
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from .. import __version__, settings
from ..errors import PatchError
from ..hosts.table import Row
from ..verdicts import refuse_if_strict
from . import changes, file_mode, plugin_mode, private, record, revert
from .changes import Change, Link, Write
from .compatibility import Compatibility, check_compatibility
from .locate import Environment, Installed


@dataclass(frozen=True)
class Applied:
    compatibility: Compatibility
    changes: list[Change]  # empty if all was in place
    diff: str  # of the host's own files
    revert_command: str
    notes: list[str]  # what the earlier `apply` had, and this one drops


def apply(
    environment: Environment,
    mode: str,
    *,
    force: bool,
    dry_run: bool,
    half_reads: bool = False,
    require_all: bool = False,
) -> Applied:
    installed = environment.require_host()
    if half_reads and not installed.host.has_half_reads:
        raise PatchError(f"Half reads do not exist for {installed}. Leave out --half-reads.")
    with revert.locked(installed.host, {installed.site: installed}):
        earlier = record.read_if_sound(installed.site / installed.host.private_package)
        file_mode.require_undamaged(installed, earlier)
        compatibility = check_compatibility(installed, force=force, half_reads=half_reads)
        compatibility.require_any()
        if why := compatibility.why_no_half_reads:
            raise PatchError(
                f"{installed} cannot use half reads: {why}. Leave out --half-reads, or install "
                "a release that can."
            )
        wanted = compatibility.switched(os.environ)
        is_strict = wanted.warnings and settings.is_on(os.environ, settings.STRICT)
        if wanted.shortfall and (require_all or is_strict):
            cause = "--require-all" if require_all else settings.STRICT
            raise PatchError(f"{wanted.shortfall} Because of {cause}, nothing was changed.")
        refuse_if_strict(os.environ, settings.ignored(os.environ))
        planned = _plan(compatibility, earlier, mode, force, half_reads)
        diff = _diff(installed, planned)
        if not dry_run:
            changes.make_all(planned)
    script = installed.site / installed.host.private_package / private.REVERT_SCRIPT
    command = shlex.join([environment.python, str(script)])
    notes = _dropped(earlier, mode, force, half_reads) if earlier else []
    notes += settings.ignored(os.environ)
    return Applied(compatibility, planned, diff, command, notes)


def lend(installed: Installed, folder: Path) -> Row:
    """Plugin mode, for the processes that have `folder` on their path. The install is only read."""
    compatibility = check_compatibility(installed)
    compatibility.require_any()
    elsewhere = replace(compatibility, installed=replace(installed, site=folder))
    planned = _plan(elsewhere, None, "plugin", force=False, half_reads=False)
    changes.make_all([change for change in planned if change.path.is_relative_to(folder)])
    return compatibility.row


def _dropped(earlier: record.Record, mode: str, force: bool, half_reads: bool) -> list[str]:
    dropped = {
        (f"{earlier.mode} mode", f"--mode {earlier.mode}"): earlier.mode != mode,
        ("half reads", "--half-reads"): earlier.half_reads and not half_reads,
        ("forced code", "--force"): earlier.forced_code and not force,
    }
    return [
        f"The earlier `apply` had {what}, and this one has not. To keep that, add {flag}."
        for (what, flag), is_dropped in dropped.items()
        if is_dropped
    ]


def _plan(
    compatibility: Compatibility,
    earlier: record.Record | None,
    mode: str,
    force: bool,
    half_reads: bool,
) -> list[Change]:
    installed = compatibility.installed
    host, site = installed.host, installed.site
    folder = site / host.private_package
    like = installed.package / "__init__.py"
    attached = host.attached_modules(compatibility.row) if mode == "file" else {}
    modules = [module for module in attached if installed.source(module).is_file()]

    files = private.code_to_install(host)
    our_code = private.digest(files)
    entries = {}
    for module in modules:
        entry = earlier.files.get(module) if earlier else None
        backup, entries[module] = file_mode.describe(installed.source(module), host, entry)
        files[private.backup_name(module)] = backup
    files[record.NAME] = record.Record(
        version=__version__,
        mode=mode,
        host_version=installed.version,
        package=os.path.relpath(installed.package, site),
        our_code=our_code,
        forced_code=compatibility.code if force else None,
        files=entries,
        half_reads=half_reads,
    ).encode()

    # The old mode goes while its record is still there; the new one comes once ours is whole.
    ours = private.plan(folder, files, like)
    in_host = file_mode.plan(host, installed.package, modules, earlier)
    if mode == "file":
        planned = plugin_mode.plan_removal(host, site) + ours + in_host
    else:
        planned = in_host + ours + plugin_mode.plan(host, site, like)
    for former in revert.packages(site, installed, earlier)[:-1]:
        planned = file_mode.plan(host, former, [], earlier) + planned

    finished = folder / private.FINISHED
    if not planned and finished.exists():
        return []
    return [*changes.remove(finished), *planned, Write(finished, b"", like)]


def _diff(installed: Installed, planned: list[Change]) -> str:
    lines: list[str] = []
    for change in planned:
        if isinstance(change, Write | Link) and change.path.is_relative_to(installed.package):
            path = change.path
            new = (
                change.content
                if isinstance(change, Write)
                else (path.parent / change.target).read_bytes()
            )
            before, after = (
                text.decode(errors="replace").splitlines() for text in (path.read_bytes(), new)
            )
            lines += difflib.unified_diff(before, after, str(path), str(path), lineterm="")
    return "\n".join(lines)
