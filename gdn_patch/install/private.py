"""The private package that `apply` puts beside the host: our code, the record and the backups."""

import hashlib
from importlib.util import find_spec
from pathlib import Path

from .. import KERNELS_PACKAGE
from ..errors import PatchError
from ..hosts.table import Host
from . import changes, record
from .changes import Change

# Written last by `apply` and removed first by any change, so it is absent after an interruption.
FINISHED = "finished"
REVERT_SCRIPT = "revert.py"

_COMMAND_LINE_ONLY = {
    *("compare", "qualify"),
    *("cli", "display", "host_commands", "handover", "__main__"),
}

_INIT = '''\
"""Written by gdn-decode's `apply`. To undo that, run revert.py with this environment's Python."""

from pathlib import Path


def start(caller_format, namespace=None):
    from .gdn_patch import startup

    startup.start({host!r}, Path(__file__).parent, caller_format, namespace)
'''

_REVERT = '''\
"""Undoes gdn-decode's `apply` in this environment. Needs only the standard library."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.dont_write_bytecode = True
    folder = Path(__file__).absolute().parent
    sys.path.insert(0, str(folder))
    from gdn_patch.install.revert import main

    main({host!r}, folder.parent)
'''


def _code_in(folder: Path, prefix: str) -> dict[str, bytes]:
    return {
        f"{prefix}/{path.relative_to(folder).as_posix()}": path.read_bytes()
        for path in folder.rglob("*")
        if path.suffix in (".py", ".json")
        and Path(path.relative_to(folder).parts[0]).stem not in _COMMAND_LINE_ONLY
    }


def kernels_folder() -> Path:
    kernels = find_spec(KERNELS_PACKAGE)
    if not kernels or not kernels.origin:
        raise PatchError(
            "The kernels (gdn_decode) are missing. Download or install gdn-decode again."
        )
    return Path(kernels.origin).parent


def code_to_install(host: Host) -> dict[str, bytes]:
    return {
        **_code_in(kernels_folder(), "gdn_decode"),
        **_code_in(Path(__file__).parents[1], "gdn_patch"),
        "__init__.py": _INIT.format(host=host.package).encode(),
        REVERT_SCRIPT: _REVERT.format(host=host.package).encode(),
    }


def digest(code: dict[str, bytes]) -> str:
    hashes = [(name, hashlib.sha256(code[name]).hexdigest()) for name in sorted(code)]
    return hashlib.sha256(repr(hashes).encode()).hexdigest()


def backup_name(module: str) -> str:
    return f"backups/{module}.py.orig"


def verify(folder: Path) -> record.Record:
    """The record, if the code in `folder` is what `apply` put there."""
    found = record.read(folder)
    code = {script.name: script.read_bytes() for script in folder.glob("*.py")}
    for package in ("gdn_decode", "gdn_patch"):
        code |= _code_in(folder / package, package)
    if digest(code) != found.our_code:
        raise PatchError(f"the code in {folder} is not what `apply` put there")
    return found


def plan(folder: Path, files: dict[str, bytes], like: Path) -> list[Change]:
    """Make `folder` hold these files and no others, apart from FINISHED and bytecode."""
    wanted = {folder / name for name in (*files, FINISHED)}
    wanted |= {parent for path in wanted for parent in path.parents}
    unwanted = [
        path
        for path in sorted(folder.rglob("*"))
        if path not in wanted and path.parent in wanted and path.name != "__pycache__"
    ]
    planned = changes.remove(*unwanted)
    for name, content in files.items():
        planned += changes.write(folder / name, content, like)
    return planned


def plan_removal(folder: Path) -> list[Change]:
    return changes.remove(changes.temporary(folder), folder)
