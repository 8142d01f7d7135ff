"""record.json: what `apply` did. docs/patcher.md describes the format."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from ..errors import PatchError

FORMAT = 1
NAME = "record.json"

_UNREADABLE = (FileNotFoundError, AttributeError, KeyError, RecursionError, TypeError, ValueError)


class DamagedRecordError(PatchError):
    pass


@dataclass(frozen=True)
class PatchedFile:
    sha256: str  # without our block
    symlink: str | None  # where it pointed, if it was a link


@dataclass(frozen=True)
class Record:
    version: str  # of gdn-decode
    mode: str
    host_version: str
    package: str  # relative to the folder that holds ours: environments get moved and copied
    our_code: str
    forced_code: str | None
    files: dict[str, PatchedFile]  # by module name
    half_reads: bool

    def package_from(self, site: Path) -> Path:
        return Path(os.path.normpath(site / self.package))

    def flags(self) -> list[str]:
        """Those of `apply` that ask for this again. --force held for one code alone."""
        return ["--mode plugin"] * (self.mode == "plugin") + ["--half-reads"] * self.half_reads

    def encode(self) -> bytes:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=2).encode() + b"\n"


def read(folder: Path) -> Record:
    path = folder / NAME
    try:
        fields = json.loads(path.read_bytes())
        if fields.pop("format") > FORMAT:
            raise PatchError(
                f"{path} was written by a newer gdn-decode. Use that one, or undo its work by "
                f"running {folder / 'revert.py'} with the server's Python."
            )
        files = {name: PatchedFile(**entry) for name, entry in fields.pop("files").items()}
        half_reads = fields.pop("half_reads")
        texts = [*fields.values(), *(file.symlink for file in files.values())]
        record = Record(**fields, files=files, half_reads=half_reads)
        if (
            any(b"\0" in os.fsencode(text) for text in texts if text is not None)
            or record.mode not in ("file", "plugin")
            or not isinstance(half_reads, bool)
            or not record.package
        ):
            raise ValueError("a field has the wrong value")
    except _UNREADABLE as error:
        state = "missing" if isinstance(error, FileNotFoundError) else "damaged"
        raise DamagedRecordError(f"{path} is {state}") from error
    return record


def read_if_sound(folder: Path) -> Record | None:
    try:
        return read(folder)
    except DamagedRecordError:
        return None
