"""The `status` command: what a server started now, with these variables, would run."""

import contextlib
import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from .. import settings
from ..errors import PatchError
from ..hosts.table import Row
from ..hosts.vllm import VLLM
from ..verdicts import Verdict
from . import figures, file_mode, other_build, plugin_mode, private, record
from .compatibility import check_compatibility
from .locate import Environment, Installed, release_of, version_in
from .revert import host_history


class State(enum.IntEnum):
    """The values are `status`'s exit codes; 2 is a usage error."""

    PATCHED = 0
    STOCK = 1
    REMOVED = 3  # by an upgrade or a reinstall
    BROKEN = 4
    BLOCKED = 5  # patched, but a setting keeps our kernels from running
    NO_HOST = 6


@dataclass
class Status:
    host: str
    python: str
    state: State = State.STOCK
    host_version: str | None = None
    location: str | None = None
    mode: str | None = None
    version: str | None = None  # of the gdn-decode that was applied
    shortfall: str | None = None
    replaced: dict[str, str] = field(default_factory=dict)  # name -> on what grounds
    unreviewed: list[str] = field(default_factory=list)  # of those, what the server must check
    not_replaced: dict[str, str] = field(default_factory=dict)  # name -> why
    obstacles: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    features: dict[str, Verdict] = field(default_factory=dict)  # for a model


def status(environment: Environment, environ: Mapping[str, str]) -> Status:
    found = _patch_status(environment, environ)
    found.notes += [*settings.ignored(environ), *environment.other_patched_hosts("status")]
    return found


def _patch_status(environment: Environment, environ: Mapping[str, str]) -> Status:
    found = Status(environment.host.package, environment.python)
    try:
        installed = environment.require_host()
    except PatchError as error:
        found.state = State.NO_HOST
        found.notes.append(str(error))
        if sites := environment.our_sites():
            found.notes.append(f"gdn-decode's files remain in {sites[0]}. `revert` removes them.")
        return found

    found.host_version, found.location = installed.version, str(installed.package)
    try:
        row = _inspect(environment, installed, found, environ)
    except PatchError as error:
        found.state = State.BROKEN
        advice = f"Run {_same_apply(installed)} to mend it, or `revert`."
        found.notes.append(f"{str(error).rstrip('.')}. {advice}")
        return found
    if row:
        found.obstacles += obstacles(environment, row, found.mode, environ)
        found.state = State.BLOCKED if found.obstacles else State.PATCHED
    found.notes += figures.notes(installed, environ)
    found.notes += detours(installed, row, environ) if row else []
    return found


def _same_apply(installed: Installed) -> str:
    """The command that keeps what the user asked for last time."""
    flags = [] if installed.host is VLLM else [f"--host {installed.host.package}"]
    with contextlib.suppress(PatchError):
        flags += record.read(installed.site / installed.host.private_package).flags()
    return f"`{' '.join(['apply', *flags])}`"


def _inspect(
    environment: Environment, installed: Installed, found: Status, environ: Mapping[str, str]
) -> Row | None:
    """Fill in `found`, and return the host's row if the patch is in place."""
    host, site = installed.host, installed.site
    folder = site / host.private_package
    file_mode.require_undamaged(installed, record.read_if_sound(folder))
    with_blocks = file_mode.originals(host, installed.package)
    if not private.plan_removal(folder):  # nothing of it exists
        if with_blocks or plugin_mode.plan_removal(host, site):
            raise PatchError(f"{folder} is missing, so {host.title} starts as stock")
        found.notes.append(_what_apply_would_do(installed, environ))
        return None
    if not (folder / private.FINISHED).exists():
        raise PatchError("An `apply` or a `revert` was interrupted, or is still running")

    applied = private.verify(folder)
    found.mode, found.version = applied.mode, applied.version
    if applied.mode == "file" and not with_blocks:
        found.state = State.REMOVED
        found.notes.append(
            f"{host_history(host, applied, installed)}, which removed the patch. "
            f"Run {_same_apply(installed)} again, or `revert` to clear away what is left."
        )
        return None
    file_mode.require_blocks(installed, applied)
    if applied.mode == "plugin" and not plugin_mode.is_whole(host, site):
        raise PatchError("The plugin's files were removed or changed")

    half_reads = settings.half_reads(environ, applied.half_reads)
    compatibility = check_compatibility(
        installed, forced_code=applied.forced_code, half_reads=half_reads, environ=environ
    )
    is_this_build = applied.our_code == private.digest(private.code_to_install(host))
    if not is_this_build:
        compatibility = other_build.check(environment, compatibility, applied, half_reads)
    compatibility = compatibility.switched(environ)
    compatibility.require_any()
    found.replaced, found.not_replaced = compatibility.accepted, compatibility.refused
    found.unreviewed, found.shortfall = compatibility.to_check, compatibility.shortfall
    if not is_this_build:
        again = f"{_same_apply(installed)} installs this one"
        found.notes.append(f"Another build of gdn-decode was applied. {again}.")
    found.obstacles += if_strict(environ, compatibility.warnings)
    found.notes += _remarks(installed, folder, applied, bool(found.shortfall))
    if half_reads and host.has_half_reads and not compatibility.why_no_half_reads:
        found.notes.append("Half reads change rounding. They run only with deferred writes.")
    return compatibility.row


def _what_apply_would_do(installed: Installed, environ: Mapping[str, str]) -> str:
    try:
        compatibility = check_compatibility(installed, environ=environ)
        compatibility.require_any()
    except PatchError as error:
        return str(error)
    replaced = f"`apply` would replace: {', '.join(compatibility.accepted)}."
    return f"{replaced} {compatibility.shortfall or ''}".strip()


def _remarks(
    installed: Installed, folder: Path, applied: record.Record, falls_short: bool
) -> list[str]:
    remarks = []
    if installed.version != applied.host_version:
        holds = "holds only in part" if falls_short else "still holds"
        remarks.append(f"{host_history(installed.host, applied, installed)}; the patch {holds}.")
    if not all((folder / private.backup_name(module)).exists() for module in applied.files):
        again = f"{_same_apply(installed)} writes it again"
        remarks.append(f"A backup is missing. `revert` does not need it; {again}.")
    return remarks


def obstacles(
    environment: Environment, row: Row, mode: str | None, environ: Mapping[str, str]
) -> list[str]:
    host = environment.host
    found = [
        obstacle.advice
        for obstacle in host.obstacles
        if obstacle.since <= row.since and obstacle.is_set(environ)
    ]
    if settings.disabled(environ):
        found.append(f"{settings.DISABLE} is set, so the server starts as stock. Unset it.")
    if mode == "plugin" and not plugin_mode.may_load(host, environ):
        found.append(
            f"{host.plugins.allowlist} is set and does not list {plugin_mode.ENTRY_POINT}. "
            "Add it, or use file mode."
        )
    triton = (origin := environment.origins.get("triton")) and version_in(Path(origin))
    if triton and release_of(triton) < (3, 6):
        found.append(f"Triton {triton} is too old: the kernels need 3.6 or newer.")
    if settings.is_on(environ, settings.STRICT) and (warning := figures.table_warning(environ)):
        found += if_strict(environ, [warning])
    return found + if_strict(environ, settings.ignored(environ))


def if_strict(environ: Mapping[str, str], warnings: list[str]) -> list[str]:
    strict = settings.is_on(environ, settings.STRICT)
    return [f"{settings.STRICT} is set, and {warning}" for warning in warnings if strict]


def detours(installed: Installed, row: Row, environ: Mapping[str, str]) -> list[str]:
    layer = installed.source(row.modules["layer"]).read_text("latin-1")
    return [d.advice for d in installed.host.detours if d.variable in layer and d.is_set(environ)]
