"""Changes to files. A command plans them all first, then makes them one at a time.

Each is atomic, or leaves only files that nothing reads, so a kill between or within them never
breaks the host. Plans compare the disk with the goal, so the next one finishes the job.
"""

import contextlib
import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import PatchError


def temporary(path: Path) -> Path:
    """Always the same name, so that what a killed run left can be found."""
    return path.with_name(f".{path.name}.gdn-tmp")


def _copy_access(model: os.stat_result, path: Path) -> None:
    """So that whoever could use the host can use this, whatever our user and umask."""
    with contextlib.suppress(PermissionError):  # only root can give files away
        os.chown(path, model.st_uid, model.st_gid)
    path.chmod(stat.S_IMODE(model.st_mode))


def _make_folder(folder: Path, model: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent, model)
        draft = temporary(folder)
        draft.mkdir(exist_ok=True)
        _copy_access(model.stat(), draft)
        draft.rename(folder)


def _bytecode(source: Path) -> list[Path]:
    caches = (source.parent / "__pycache__").glob(f"{source.stem}.*.pyc")
    return list(caches) if source.suffix == ".py" else []


def _swap_in(draft: Path, path: Path) -> None:
    # Python trusts bytecode whose source has the same size and second, or that is unchecked.
    for cached in _bytecode(path):
        cached.unlink(missing_ok=True)
    # A rename, never a write: the file may be a hard link or a symlink into uv's cache.
    draft.replace(path)


@dataclass(frozen=True)
class Write:
    path: Path
    content: bytes
    like: Path  # the file whose owner and permissions it gets; its folder's go to new folders

    def make(self) -> None:
        _make_folder(self.path.parent, self.like.parent)
        draft = temporary(self.path)
        draft.unlink(missing_ok=True)
        try:
            with draft.open("xb") as file:
                file.write(self.content)
                file.flush()
                os.fsync(file.fileno())
            _copy_access(self.like.stat(), draft)
            _swap_in(draft, self.path)
        finally:
            draft.unlink(missing_ok=True)


@dataclass(frozen=True)
class Link:
    path: Path
    target: str

    def make(self) -> None:
        draft = temporary(self.path)
        draft.unlink(missing_ok=True)
        draft.symlink_to(self.target)
        _swap_in(draft, self.path)


@dataclass(frozen=True)
class Move:
    path: Path
    source: Path

    def make(self) -> None:
        self.source.rename(self.path)


@dataclass(frozen=True)
class Remove:
    path: Path

    def make(self) -> None:
        if self.path.is_dir() and not self.path.is_symlink():
            shutil.rmtree(self.path)
        else:
            self.path.unlink(missing_ok=True)


Change = Write | Link | Move | Remove


def holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content


def write(path: Path, content: bytes, like: Path) -> list[Change]:
    return [] if holds(path, content) else [Write(path, content, like)]


def remove(*paths: Path) -> list[Change]:
    return [Remove(path) for path in paths if os.path.lexists(path)]


def remove_module(path: Path) -> list[Change]:
    """A top-level module with its bytecode, and the cache folder unless others use it."""
    cache = path.parent / "__pycache__"
    ours = _bytecode(path)
    only_ours = bool(ours) and len(ours) == len(list(cache.iterdir()))
    return remove(temporary(path), *([cache] if only_ours else ours), path)


def make_all(changes: Sequence[Change]) -> None:
    for folder in {next(p for p in c.path.parents if p.is_dir()) for c in changes}:
        if not os.access(folder, os.W_OK | os.X_OK):
            raise PatchError(
                f"Cannot write to {folder}; nothing was changed. Run this as the user who owns "
                "it, or, if it is a read-only image, while the image is built."
            )
    for change in changes:
        try:
            change.make()
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            raise PatchError(
                f"Could not change {change.path}: {error.strerror or error}. The server still "
                f"starts. {'Free some space' if full else 'Mend that'}, then run `apply` or "
                "`revert` again to finish."
            ) from error


@contextlib.contextmanager
def locked(folders: Iterable[Path]) -> Iterator[None]:
    """Wait for other runs. Locking the folders themselves leaves no lock file behind."""
    with contextlib.ExitStack() as stack:
        for folder in sorted({folder.resolve() for folder in folders}):
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
