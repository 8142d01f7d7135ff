"""Tuning tables: their format, and where they are found.

Needs only the standard library and none of this package, so that a tool can load it without torch.
"""

import functools
import json
import logging
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

FORMAT = 1
VARIABLE = "GDN_DECODE_TUNING"

# The variants of each function. Those in one group must give a row the same bits.
GROUPS = (
    ("packed", "packed, prefetch"),
    ("step, norm",),
    ("step",),
    ("tokens", "tokens, single"),
    ("replay",),
    ("replay, half reads",),
    ("recurrent",),
)


class Schedule(NamedTuple):
    rows: int  # of the state, per tile; a whole tile's loads are in flight at once
    tiles: int  # per program
    warps: int
    # Start while the previous kernel ends (programmatic dependent launch, sm_90 and up).
    dependent_launch: bool = False
    prefetch: bool = False  # load the state before that kernel has ended
    lanes: int = 16  # threads side by side in a row of the state
    registers: int | None = None  # at most, per thread; NVIDIA only
    spare: int = 0  # turns that help the rows which flush (balance.py)

    @property
    def family(self) -> tuple[int, int]:
        """What the order of summation depends on. A ladder keeps to one."""
        return self.warps, self.lanes


_ALLOWED: dict[str, Any] = {
    "rows": (4, 8, 16, 32, 64, 128, 256),
    "tiles": (1, 2, 4, 8),
    "warps": (1, 2, 4, 8, 16),
    "dependent_launch": (False, True),
    "prefetch": (False, True),
    "lanes": (2, 4, 8, 16, 32),
    "registers": (None, *range(32, 256)),
    "spare": range(33),
}

T = TypeVar("T")
# (most value heads in the whole batch, what holds up to there), ascending to infinity
Rungs = tuple[tuple[float, T], ...]
Ladder = Rungs[Schedule]


def always(value: T) -> Rungs[T]:
    return ((math.inf, value),)


def climb(rungs: Rungs[T], heads: int) -> T:
    return next(value for most, value in rungs if heads <= most)


class Key(NamedTuple):
    gpu: str
    H: int
    HV: int
    K: int
    V: int
    state: str  # "float32"
    kernel: str


class Contest(NamedTuple):
    """Against one host's own kernel."""

    version: str
    ours_runs: Rungs[bool]


class Entry(NamedTuple):
    ladder: Ladder
    hosts: Mapping[str, Contest]


Table = dict[Key, Entry]


class NewerFormatError(ValueError):
    pass


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


def _schedule(fields: dict[str, Any]) -> Schedule:
    schedule = Schedule(**fields)
    for name, value in fields.items():
        _require(value in _ALLOWED[name] and type(value) is not float, f"{name} is {value!r}")
    return schedule


def _flag(value: bool) -> bool:
    _require(isinstance(value, bool), f"{value!r} is neither true nor false")
    return value


def _rungs(stored: list[list[Any]], read: Callable[[Any], T]) -> Rungs[T]:
    *limits, top = (most for most, _ in stored)
    ascend = all(type(n) is int and n > 0 for n in limits) and limits == sorted(set(limits))
    _require(ascend and top is None, "a ladder's limits must ascend, and end with null")
    return tuple((most or math.inf, read(value)) for most, value in stored)


def _entry(stored: dict[str, Any]) -> tuple[Key, Entry]:
    key = Key(*(stored[name] for name in Key._fields))
    _require(list(map(type, key)) == [str, int, int, int, int, str, str], f"bad key {list(key)}")
    ladder = _rungs(stored["ladder"], _schedule)
    for _, schedule in ladder:
        may_prefetch = key.kernel == "packed, prefetch" and schedule.dependent_launch
        _require(may_prefetch or not schedule.prefetch, f"{key.kernel} cannot prefetch")
        _require(schedule.rows >= 16 or "replay" not in key.kernel, "replay needs 16 rows")
    hosts = {
        name: Contest(str(contest["version"]), _rungs(contest["ours_runs"], _flag))
        for name, contest in stored["hosts"].items()
    }
    return key, Entry(ladder, hosts)


def decode(content: bytes) -> Table:
    """Raises ValueError for anything that a kernel could not safely run."""
    try:
        stored = json.loads(content)
        if stored["format"] > FORMAT:
            raise NewerFormatError(f"a newer gdn-decode wrote it, in format {stored['format']}")
        table = dict(map(_entry, stored["entries"]))
        for key in table:
            group = next((group for group in GROUPS if key.kernel in group), ())
            _require(group, f"there is no kernel {key.kernel!r}")
            ladders = (table[key._replace(kernel=kernel)].ladder for kernel in group)
            families = {schedule.family for ladder in ladders for _, schedule in ladder}
            _require(len(families) == 1, f"{key.kernel} would round differently by batch size")
    except KeyError as error:
        raise ValueError(f"{error} is missing") from error
    except (TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"it is not laid out as a table ({error})") from error
    return table


def encode(table: Table) -> bytes:
    def rungs(given: Rungs[T], write: Callable[[T], object]) -> list[object]:
        return [[None if most == math.inf else most, write(value)] for most, value in given]

    def line(key: Key, entry: Entry) -> str:
        hosts = {
            name: {"version": contest.version, "ours_runs": rungs(contest.ours_runs, bool)}
            for name, contest in entry.hosts.items()
        }
        ladder = rungs(entry.ladder, lambda s: {n: x for n, x in s._asdict().items() if x})
        return json.dumps({**key._asdict(), "hosts": hosts, "ladder": ladder})

    lines = ",\n".join(line(key, table[key]) for key in sorted(table))
    return f'{{"format": {FORMAT}, "entries": [\n{lines}\n]}}\n'.encode()


def path(environ: Mapping[str, str] = os.environ) -> Path:
    cache = Path(environ.get("XDG_CACHE_HOME") or "~/.cache")
    chosen = environ.get(VARIABLE) or cache / "gdn-decode" / "tuning.json"
    return Path(os.path.expanduser(chosen))  # noqa: PTH111 (Path's raises for a user with no home)


def load(environ: Mapping[str, str] = os.environ) -> tuple[Table, str | None]:
    """The user's table, or an empty one and what to tell them."""
    try:
        return decode(path(environ).read_bytes()), None
    except (OSError, ValueError) as error:
        if isinstance(error, FileNotFoundError) and not environ.get(VARIABLE):
            return {}, None
        newer = isinstance(error, NewerFormatError)
        remedy = "Upgrade gdn-decode" if newer else "gdn-decode's `tune` writes a new table"
        return {}, (
            f"gdn-decode uses its default schedules, because it cannot use {path(environ)}: "
            f"{getattr(error, 'strerror', error)}. {remedy}."
        )


@functools.cache
def users() -> Table:
    """Read once, so that a running server's schedules never change."""
    table, warning = load()
    if warning:
        logging.getLogger("gdn_decode").warning("%s", warning)
    return table


@functools.cache
def shipped() -> Table:
    return decode(Path(__file__).with_name("defaults.json").read_bytes())
