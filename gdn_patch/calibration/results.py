"""calibrations.json: what servers found. docs/tuning.md describes the format."""

import enum
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..errors import PatchError
from ..install import changes
from ..own_kernels import kernels

FORMAT = 1
MOST_TRIES = 3
_MOST_KEPT = 1000
_LONGEST_DETAIL = 300


class Outcome(str, enum.Enum):
    TIMED = "timed"
    UNTIMED = "could not be timed"
    NOISY = "had noisy timings"
    UNFINISHED = "did not finish"
    WRONG = "failed its check"
    CRASHED = "crashed"
    HUNG = "hung"


@dataclass
class Result:
    conditions: dict[str, Any]  # all that it holds for
    outcome: Outcome
    tries: int = 1  # starts that have worked on it
    detail: str = ""
    entries: list[dict[str, Any]] = field(default_factory=list)  # as in a tuning table

    def __post_init__(self) -> None:
        self.outcome, self.tries = Outcome(self.outcome), int(self.tries)
        self.detail = str(self.detail).strip().partition("\n")[0][:_LONGEST_DETAIL]
        self.table = kernels.tuning.from_json(self.entries)

    @property
    def is_final(self) -> bool:
        """The others may be the fault of the moment."""
        return self.outcome in (Outcome.TIMED, Outcome.WRONG) or self.tries >= MOST_TRIES

    @property
    def is_unsafe(self) -> bool:
        return self.outcome in (Outcome.WRONG, Outcome.CRASHED, Outcome.HUNG)


def name_of(conditions: Mapping[str, Any]) -> str:
    return json.dumps(conditions, sort_keys=True)


def path() -> Path:
    return kernels.tuning.path().with_name("calibrations.json")


def encode(results: Mapping[str, Result]) -> bytes:
    lines = ",\n".join(json.dumps(asdict(each)) for each in [*results.values()][-_MOST_KEPT:])
    return f'{{"format": {FORMAT}, "results": [\n{lines}\n]}}\n'.encode()


def decode(content: bytes) -> dict[str, Result]:
    """By `name_of` their conditions. A damaged file gives none, so all is measured again."""
    try:
        stored = json.loads(content)
        if stored["format"] > FORMAT:
            raise PatchError("a newer gdn-decode wrote it")
        found = [Result(**each) for each in stored["results"]]
    except (KeyError, RecursionError, TypeError, ValueError):
        return {}
    return {name_of(each.conditions): each for each in found}


def load() -> dict[str, Result]:
    try:
        return decode(path().read_bytes())
    except (OSError, PatchError):  # `save` says so
        return {}


def save(result: Result) -> None:
    """Raises OSError or PatchError, and then leaves the file as it was."""
    file = path().resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    with changes.locked([file.parent]):
        results = decode(file.read_bytes()) if file.exists() else {}
        results.pop(name := name_of(result.conditions), None)
        changes.replace_file(file, encode(results | {name: result}))
