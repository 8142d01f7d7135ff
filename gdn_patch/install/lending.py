"""The variables that start one install as stock or as patched, leaving it as it is."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from .. import settings
from ..errors import PatchError
from . import apply, plugin_mode, private, record, status
from .locate import Environment, Installed
from .status import State


def switched(
    environ: Mapping[str, str], *, patched: bool, first_on_path: Path | None = None
) -> dict[str, str]:
    found = {**environ, settings.DISABLE: "0" if patched else "1"}
    if first_on_path:
        folders = str(first_on_path), environ.get("PYTHONPATH")
        found["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    return found


def require_this_build(installed: Installed) -> None:
    applied = record.read_if_sound(installed.site / installed.host.private_package)
    if applied and applied.our_code != private.digest(private.code_to_install(installed.host)):
        raise PatchError("Another build of gdn-decode was applied. Run `apply` or `revert` first.")


@contextlib.contextmanager
def with_us(environment: Environment, environ: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """The patch that was applied, or else a plugin in a temporary folder."""
    environ = switched(environ, patched=True)
    installed, found = environment.require_host(), status.status(environment, environ)
    if found.state in (State.BROKEN, State.BLOCKED):
        raise PatchError(" ".join(["The patch would not run.", *(found.obstacles or found.notes)]))
    if found.state is State.PATCHED:
        yield environ
        return
    if not plugin_mode.may_load(installed.host, environ):
        environ[installed.host.plugins.allowlist] += f",{plugin_mode.ENTRY_POINT}"
    with tempfile.TemporaryDirectory(prefix="gdn-decode-") as folder:
        row = apply.lend(installed, Path(folder))
        if obstacles := status.obstacles(environment, row, "plugin", environ):
            raise PatchError(" ".join(["The patch would not run.", *obstacles]))
        yield switched(environ, patched=True, first_on_path=Path(folder))
