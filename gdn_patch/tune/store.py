"""Adds entries to the user's table. At any moment the file is the old table or the new one."""

import itertools
from collections.abc import Mapping
from pathlib import Path

from gdn_decode import tuning

from ..errors import PatchError
from ..install import changes
from ..measure import ops


def _set_aside(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.damaged-{n}") for n in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))


def reload() -> None:
    """Make this process's kernels follow the table as it is now."""
    tuning.users.cache_clear()
    for operation in ops.records():
        for launcher in operation.launchers:
            launcher.forget()


def save(entries: Mapping[tuning.AnyKey, tuning.Entry]) -> Path | None:
    """Other hosts' comparisons and unknown entries stay. Returns where a damaged table went."""
    path, table, moved = tuning.path().resolve(), tuning.Table(), None
    path.parent.mkdir(parents=True, exist_ok=True)
    with changes.locked([path.parent]):
        try:
            table = tuning.read(path) if path.exists() else table
        except tuning.NewerFormatError as error:
            raise PatchError(
                f"Cannot add to {path}: {error}. Use that gdn-decode, or name another file in "
                f"{tuning.VARIABLE}."
            ) from error
        except ValueError:
            moved = _set_aside(path)
        for key, entry in entries.items():
            earlier = table[key].hosts if key in table else {}
            table[key] = entry._replace(hosts={**earlier, **entry.hosts})
        changes.replace_file(path, tuning.encode(table))
    reload()
    return moved
