"""File mode: a marked block at the end of each patched module."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from ..hosts.table import Host
from . import blocks, changes
from .changes import Change, Link, Write
from .record import PatchedFile, Record


def _possible_files(host: Host, package: Path) -> Iterator[tuple[str, Path]]:
    """Every row's, so that blocks are found without a record and whatever the version is now."""
    for module in dict.fromkeys(m for row in host.rows for m in host.attached_modules(row)):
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
