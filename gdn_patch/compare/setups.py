"""The variables and flags that start one install as stock or as patched, leaving it as it is."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from .. import settings
from ..errors import PatchError
from ..install import apply, plugin_mode, status
from ..install.compatibility import check_compatibility
from ..install.locate import Environment, Installed
from ..install.status import State


def switched(
    environ: Mapping[str, str], *, patched: bool, first_on_path: Path | None = None
) -> dict[str, str]:
    found = {**environ, settings.DISABLE: "0" if patched else "1"}
    if first_on_path:
        folders = str(first_on_path), environ.get("PYTHONPATH")
        found["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    return found


def split_off_flags(words: list[str]) -> tuple[list[str], list[str]]:
    """A script's own arguments, and the server's flags, which follow the first `--`."""
    split = words.index("--") if "--" in words else len(words)
    return words[:split], words[split + 1 :]


def flags_for_stock(flags: Sequence[str], installed: Installed) -> list[str]:
    """Where it refuses replay with speculation, it gets its own speculation."""
    if getattr(check_compatibility(installed).row, "replayed_drafts", 0):
        return list(flags)
    speculates = any(re.match(r"--spec(ulative)?[-_]|-sc\b", flag) for flag in flags)
    return [flag for flag in flags if not (speculates and re.fullmatch("--use[-_]replayssm", flag))]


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
