"""File mode: a marked block at the end of each patched module."""

import ast
import hashlib
from collections.abc import Iterator
from pathlib import Path

from ..errors import PatchError
from ..hosts.table import Host
from . import blocks, changes, private
from .changes import Change, Link, Write
from .locate import Installed
from .record import PatchedFile, Record


def _possible_files(host: Host, package: Path) -> Iterator[tuple[str, Path]]:
    """All of every row's, so that any release's blocks are found, even without a record."""
    for module in dict.fromkeys(m for row in host.rows for m in row.modules.values()):
        yield module, host.source_path(package, module)


def originals(host: Host, package: Path) -> dict[str, bytes]:
    """Each module that has a block -> its bytes without it."""
    found = {}
    for module, path in _possible_files(host, package):
        if path.is_file():
            source = path.read_bytes()
            if (original := blocks.without(source, path, host)) != source:
                found[module] = original
    return found


def _parses(source: bytes) -> bool:
    try:
        return bool(ast.parse(source))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False


def require_undamaged(installed: Installed, record: Record | None) -> None:
    """A backup may be the only sound copy of its file. Then nothing may replace or remove it."""
    if record and record.host_version != installed.version:
        return
    for module, path in _possible_files(installed.host, installed.package):
        backup = installed.site / installed.host.private_package / private.backup_name(module)
        if not backup.is_file() or not (record or path.exists()):
            continue
        original, now = backup.read_bytes(), path.read_bytes() if path.is_file() else b""
        if original.strip() == blocks.without(now, path, installed.host).strip():
            continue
        whole = blocks.with_block(original, path, installed.host)
        if whole.startswith(now) or (_parses(original) and not _parses(now)):
            raise PatchError(
                f"{path} is damaged: it is missing, cut short or no longer Python. Nothing was "
                f"changed. Copy its backup, {backup}, over it, or reinstall {installed}. If the "
                "file is as you want it, delete that backup."
            )


def require_blocks(installed: Installed, record: Record) -> None:
    if originals(installed.host, installed.package).keys() != record.files.keys():
        raise PatchError("One of the patched files has lost its block")


def describe(path: Path, host: Host, earlier: PatchedFile | None) -> tuple[bytes, PatchedFile]:
    """A module's backup and its entry in the record."""
    source = path.read_bytes()
    original = blocks.without(source, path, host)
    symlink = earlier.symlink if earlier and original != source else None
    if path.is_symlink():
        symlink = str(path.readlink())
    return original, PatchedFile(hashlib.sha256(original).hexdigest(), symlink)


def plan(host: Host, package: Path, modules: list[str], record: Record | None) -> list[Change]:
    """Leave a block in each of `modules`, and in no other."""
    patched = originals(host, package)
    planned: list[Change] = []
    for module, path in _possible_files(host, package):
        planned += changes.remove(changes.temporary(path))
        if module in modules:
            planned += changes.write(path, blocks.with_block(path.read_bytes(), path, host), path)
        elif module in patched:
            entry = record.files.get(module) if record else None
            link = entry.symlink if entry else None
            if link and changes.holds(path.parent / link, patched[module]):
                planned.append(Link(path, link))
            else:
                planned.append(Write(path, patched[module], like=path))
    return planned
