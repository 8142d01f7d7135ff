"""qualifications.json: what `qualify` found. docs/new-releases.md describes the format."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

from .. import settings
from ..errors import PatchError
from . import blocks, changes, private
from .locate import Installed

FORMAT = 1
_PIECE = 1 << 20


@dataclass(frozen=True)
class Qualification:
    host_version: str
    files: str  # a hash of all the host's files
    our_code: str
    engine: dict[str, str]  # what only a start knows: the GPU, libraries and flags
    passed: list[str]  # features' names
    failed: list[str]


def path(environ: Mapping[str, str]) -> Path:
    """Beside the tuning table."""
    table, cache = environ.get(settings.TUNING), environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = Path(table).parent if table else Path(cache, "gdn-decode")
    return Path(os.path.expanduser(folder), "qualifications.json")  # noqa: PTH111 (never raises)


def read(file: Path) -> list[Qualification]:
    try:
        stored = json.loads(file.read_bytes())
        if stored["format"] > FORMAT:
            raise PatchError(f"{file} was written by a newer gdn-decode. Use that, or delete it")
        found = [Qualification(**each) for each in stored["results"]]
        if any((*map(type, (x.engine, x.passed, x.failed)),) != (dict, list, list) for x in found):
            raise ValueError("a field has the wrong type")
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise PatchError(f"{file} cannot be read: {error.strerror}") from error
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        raise PatchError(f"{file} is damaged. Delete it, and run `qualify` again") from error
    return found


def save(file: Path, results: Sequence[Qualification]) -> None:
    """Each replaces an earlier result for the same install and engine."""

    def key(each: Qualification) -> str:
        return json.dumps([each.files, each.our_code, each.engine], sort_keys=True)

    file.parent.mkdir(parents=True, exist_ok=True)
    with changes.locked([file.parent]):
        # An engine that did not start has no description, so any later result replaces its own.
        earlier = [each for each in read(file) if each.engine or not results]
        latest = {key(each): asdict(each) for each in (*earlier, *results)}
        text = json.dumps({"format": FORMAT, "results": [*latest.values()]}, indent=1)
        changes.replace_file(file.resolve(), f"{text}\n".encode())


def identity(installed: Installed) -> tuple[str, str]:
    """`files` and `our_code`. They are the same in both modes, and without `apply`."""

    def hashed(file: Path) -> str:
        digest = hashlib.sha256(os.fsencode(file.relative_to(installed.package)))
        with file.open("rb") as stream:
            if file.suffix == ".py":
                digest.update(blocks.without(stream.read(), file, installed.host))
            while piece := stream.read(_PIECE):
                digest.update(piece)
        return digest.hexdigest()

    every = installed.package.rglob("*")
    files = sorted(file for file in every if file.parent.name != "__pycache__" and file.is_file())
    with ThreadPoolExecutor() as pool:  # the binaries are large
        whole = hashlib.sha256("".join(pool.map(hashed, files)).encode())
    return whole.hexdigest(), private.digest(private.code_to_install(installed.host))


def of(installed: Installed, environ: Mapping[str, str]) -> list[Qualification]:
    """Those of this very install."""
    stored = [each for each in read(path(environ)) if each.host_version == installed.version]
    ours = identity(installed) if stored else None
    return [each for each in stored if (each.files, each.our_code) == ours]
