"""Changes to files. A command plans them all first, then makes them one at a time.

Each is atomic, or leaves only files that nothing reads, so a kill between or within them never
breaks the host. Plans compare the disk with the goal, so the next one finishes the job. A failure
short of a kill undoes those that were made.
"""

import contextlib
import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import PatchError

# How Lustre, NFS, FUSE and rootless containers say that they have no locks, owners or modes.
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.ENOLCK, errno.EBADF)

_FULL = "Free some space, then run this again."
_MOUNTED = (
    "It is mounted or read-only. Run this while the image is built, or without that mount. "
    "`apply --mode plugin` changes none of the server's own files."
)
_DENIED = "Run this as the user who owns it. `apply --mode plugin` changes fewer files."
_REMEDIES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), _FULL),
    **dict.fromkeys((errno.EROFS, errno.EBUSY, errno.EXDEV), _MOUNTED),
    **dict.fromkeys((errno.EACCES, errno.EPERM), _DENIED),
}


@contextlib.contextmanager
def _if_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED and not isinstance(error, PermissionError):
            raise


def temporary(path: Path) -> Path:
    """Always the same name, so that what a killed run left can be found."""
    return path.with_name(f".{path.name}.gdn-tmp")


def _copy_access(model: os.stat_result, path: Path) -> None:
    """So that whoever could use the host can use this, whatever our user and umask."""
    for owners in ((model.st_uid, -1), (-1, model.st_gid)):  # only root can do the first
        with _if_supported():
            os.chown(path, *owners)
    with _if_supported():
        path.chmod(stat.S_IMODE(model.st_mode))


def _make_folder(folder: Path, model: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent, model)
        draft = temporary(folder)
        draft.mkdir(exist_ok=True)
        try:
            _copy_access(model.stat(), draft)
            shutil.move(draft, folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _bytecode(source: Path) -> list[Path]:
    caches = (source.parent / "__pycache__").glob(f"{source.stem}.*.pyc")
    return list(caches) if source.suffix == ".py" else []


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    draft = temporary(path)
    draft.unlink(missing_ok=True)
    try:
        yield draft
        # Python trusts bytecode whose source has the same size and second, or that is unchecked.
        for cached in _bytecode(path):
            cached.unlink(missing_ok=True)
        # A rename, never a write: the file may be a hard link or a symlink into uv's cache.
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def replace_file(path: Path, content: bytes, access: os.stat_result | None = None) -> None:
    with _replacing(path) as draft:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            with _if_supported():
                os.fsync(file.fileno())
        if access:
            _copy_access(access, draft)


@dataclass(frozen=True)
class Write:
    path: Path
    content: bytes
    like: Path  # the file whose owner and permissions it gets; its folder's go to new folders

    def make(self) -> None:
        _make_folder(self.path.parent, self.like.parent)
        replace_file(self.path, self.content, self.like.stat())


@dataclass(frozen=True)
class Link:
    path: Path
    target: str

    def make(self) -> None:
        with _replacing(self.path) as draft:
            draft.symlink_to(self.target)


@dataclass(frozen=True)
class Move:
    path: Path
    source: Path

    def make(self) -> None:
        shutil.move(self.source, self.path)  # overlayfs cannot rename a lower layer's folder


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


def _restorer(path: Path) -> Callable[[], None]:
    """What puts `path` back as it is now, bytecode aside."""
    if not os.path.lexists(path):
        return Remove(path).make if path.parent.exists() else _restorer(path.parent)
    access = path.lstat()
    is_folder = stat.S_ISDIR(access.st_mode)
    children = path.iterdir() if is_folder else ()
    entries = [_restorer(child) for child in children if child.name != "__pycache__"]
    target = str(path.readlink()) if path.is_symlink() else None
    content = b"" if is_folder or target else path.read_bytes()

    def restore() -> None:
        if is_folder:
            path.mkdir(exist_ok=True)
            _copy_access(access, path)
        elif target and not path.is_symlink():
            Link(path, target).make()
        elif not target and (path.is_symlink() or not holds(path, content)):
            replace_file(path, content, access)
        for restore_entry in entries:
            restore_entry()

    return restore


def _undo(restorers: list[Callable[[], None]]) -> bool:
    def fails(restore: Callable[[], None]) -> bool:
        with contextlib.suppress(OSError):
            restore()
            return False
        return True

    # A second round for those that needed the space which the first has freed.
    return not list(filter(fails, list(filter(fails, reversed(restorers)))))


def make_all(changes: Sequence[Change]) -> None:
    for folder in {next(p for p in c.path.parents if p.is_dir()) for c in changes}:
        if not os.access(folder, os.W_OK | os.X_OK):
            raise PatchError(
                f"Cannot write to {folder}; nothing was changed. Run this as the user who owns "
                "it, or, if it is a read-only image, while the image is built. `apply --mode "
                "plugin` writes only to the folder that holds the server's package."
            )
    restorers: list[Callable[[], None]] = []
    for change in changes:
        try:
            touched = [change.source, change.path] if isinstance(change, Move) else [change.path]
            restorers += map(_restorer, touched)
            change.make()
        except KeyboardInterrupt:
            _undo(restorers)
            raise
        except OSError as error:
            outcome = "Nothing was changed."
            if not _undo(restorers):
                outcome = "Some changes could not be undone, but the server still starts."
            remedy = _REMEDIES.get(error.errno or 0, "Mend that, then run this again.")
            raise PatchError(
                f"Could not change {change.path}: {error.strerror or error}. {remedy} {outcome}"
            ) from error


@contextlib.contextmanager
def locked(folders: Iterable[Path]) -> Iterator[None]:
    """Wait for other runs. Locking the folders themselves leaves no lock file behind."""
    with contextlib.ExitStack() as stack:
        for folder in sorted({folder.resolve() for folder in folders if folder.is_dir()}):
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            with _if_supported():
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
