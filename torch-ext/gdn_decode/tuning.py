"""Tuning tables: their format, and where they are found.

An entry's key and schedules are named tuples that belong to its operation. This module,
schedule.py and each operation's schedules.py import no torch, so that a tool can read a table fast.
"""

import errno
import functools
import json
import logging
import math
import os
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

if TYPE_CHECKING:
    from .schedule import Variant

FORMAT = 2
VARIABLE = "GDN_DECODE_TUNING"
_LARGEST = 64 << 20

VARIANTS: dict[str, "Variant[Any, Any]"] = {}  # by name; each adds itself

T = TypeVar("T")


class AnyKey(Protocol):
    """A named tuple of strings and integers, whose `str` tells a user its sizes."""

    @property
    def gpu(self) -> str: ...

    @property
    def kernel(self) -> str:
        """A variant's name."""

    @property
    def main(self) -> "AnyKey":
        """The entry whose presence says that this GPU and shape were tuned."""

    def distance(self, other: Any) -> float:
        """How ill that entry's schedules would fit this one. Infinite if not at all."""

    def _asdict(self) -> dict[str, Any]: ...

    def _replace(self: T, *, gpu: str = ..., kernel: str = ...) -> T: ...


class AnySchedule(Protocol):
    """A named tuple of JSON's plain values."""

    @property
    def family(self) -> Hashable:
        """What the order of summation depends on."""

    @property
    def compiler_options(self) -> dict[str, Any]: ...

    def _asdict(self) -> dict[str, Any]: ...


class Ranges(tuple[tuple[float, T], ...], Generic[T]):
    """Pairs of a limit on a batch's size and what holds up to it, ascending to infinity."""

    def at(self, size: float) -> T:
        return next(value for limit, value in self if size <= limit)

    @property
    def values(self) -> list[T]:
        return [value for _, value in self]


def always(value: T) -> Ranges[T]:
    return Ranges([(math.inf, value)])


class Comparison(NamedTuple):
    """With one host's own kernel."""

    version: str
    ours_runs: Ranges[bool]


class Entry(NamedTuple):
    ladder: Ranges[Any]  # the schedules
    hosts: Mapping[str, Comparison]


class Table(dict[AnyKey, Entry]):
    # What a later release stored, by top-level key. `encode` writes it back.
    unknown: Mapping[str, Any] = {}


class NewerFormatError(ValueError):
    pass


def _require(holds: object, fault: str | None) -> None:
    if not holds:
        raise ValueError(fault)


def _flag(value: bool) -> bool:
    _require(isinstance(value, bool), f"{value!r} is neither true nor false")
    return value


def _read_ranges(stored: list[list[Any]], read: Callable[[Any], T]) -> Ranges[T]:
    *limits, top = (limit for limit, _ in stored)
    ascend = all(type(n) is int and n > 0 for n in limits) and limits == sorted(set(limits))
    _require(ascend and top is None, "a ladder's limits must ascend, and end with null")
    return Ranges((limit or math.inf, read(value)) for limit, value in stored)


def _read_entry(stored: dict[str, Any]) -> tuple[AnyKey, Entry]:
    variant = VARIANTS[stored["kernel"]]
    types = variant.key_type.__annotations__
    key = variant.key_type(*(stored[name] for name in types))
    _require(list(map(type, key)) == list(types.values()), f"bad key {list(key)}")
    ladder = _read_ranges(stored["ladder"], lambda fields: variant.schedule_type(**fields))
    for fault in map(variant.fault_in, ladder.values):
        _require(not fault, fault)
    hosts = {
        name: Comparison(str(host["version"]), _read_ranges(host["ours_runs"], _flag))
        for name, host in stored["hosts"].items()
    }
    return key, Entry(ladder, hosts)


def decode(content: bytes) -> Table:
    """Skips unknown kernels. Raises ValueError for anything that a known one could not run."""
    table = Table()
    try:
        stored = json.loads(content)
        if (number := stored.pop("format")) > FORMAT:
            raise NewerFormatError(f"a newer gdn-decode wrote it, in format {number}")
        entries = [*stored["entries"], *stored.pop("more_entries", ())]  # format 1 has two lists
        _require(all(type(entry["kernel"]) is str for entry in entries), "a kernel has no name")
        table.update(_read_entry(entry) for entry in entries if entry["kernel"] in VARIANTS)
        stored["entries"] = [entry for entry in entries if entry["kernel"] not in VARIANTS]
        for key in table:
            variant = VARIANTS[key.kernel]
            group = (table[key._replace(kernel=other.name)] for other in variant.group)
            families = {variant.family(s) for entry in group for s in entry.ladder.values}
            _require(len(families) == 1, f"{key.kernel} would round differently by batch size")
    except KeyError as error:
        raise ValueError(f"{error} is missing") from error
    except (TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"it is not laid out as a table ({error})") from error
    table.unknown = stored
    return table


def _stored_entry(key: AnyKey, entry: Entry) -> dict[str, Any]:
    def ranges(given: Ranges[T], write: Callable[[T], object]) -> list[object]:
        return [[None if limit == math.inf else limit, write(value)] for limit, value in given]

    def fields(schedule: Any) -> dict[str, Any]:
        defaults = schedule._field_defaults
        return {n: x for n, x in schedule._asdict().items() if x or (n, x) not in defaults.items()}

    hosts = {
        name: {"version": host.version, "ours_runs": ranges(host.ours_runs, bool)}
        for name, host in entry.hosts.items()
    }
    return {**key._asdict(), "hosts": hosts, "ladder": ranges(entry.ladder, fields)}


def encode(table: Mapping[Any, Entry]) -> bytes:
    """One entry a line."""
    others = dict(table.unknown) if isinstance(table, Table) else {}
    keys = sorted(table, key=lambda key: (key._fields, key))
    entries = [*others.pop("entries", ()), *(_stored_entry(key, table[key]) for key in keys)]
    lines = ",\n".join(map(json.dumps, entries))
    parts = [f'"format": {FORMAT}', f'"entries": [\n{lines}\n]']
    parts += [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in others.items()]
    return f"{{{', '.join(parts)}}}\n".encode()


def as_json(table: Mapping[Any, Entry]) -> list[dict[str, Any]]:
    """Its entries, for another JSON file."""
    return [_stored_entry(key, entry) for key, entry in table.items()]


def from_json(entries: list[dict[str, Any]]) -> Table:
    return decode(json.dumps({"format": FORMAT, "entries": entries}).encode())


def path(environ: Mapping[str, str] = os.environ) -> Path:
    cache = Path(environ.get("XDG_CACHE_HOME") or "~/.cache")
    chosen = environ.get(VARIABLE) or cache / "gdn-decode" / "tuning.json"
    return Path(os.path.expanduser(chosen))  # noqa: PTH111 (Path's raises for a user with no home)


def read(file: Path) -> Table:
    if file.stat().st_size > _LARGEST:
        raise OSError(errno.EFBIG, f"Over {_LARGEST >> 20} MiB, so no tuning table", str(file))
    return decode(file.read_bytes())


def load(environ: Mapping[str, str] = os.environ) -> tuple[Table, str | None]:
    """The user's table, or an empty one and what to tell them."""
    try:
        return read(path(environ)), None
    except (OSError, ValueError) as error:
        if isinstance(error, FileNotFoundError) and not environ.get(VARIABLE):
            return Table(), None
        newer = isinstance(error, NewerFormatError)
        remedy = "Upgrade gdn-decode" if newer else "gdn-decode's `tune` writes a new table"
        return Table(), (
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
    """Users' files lie beside our own, as they sent them."""
    files = sorted(Path(__file__).parent.glob("defaults*.json"))
    return Table(pair for file in files for pair in decode(file.read_bytes()).items())


CALIBRATED = Table()  # a server fills it before its first kernel runs


def tables() -> dict[str, Table]:
    """By their names for users. An earlier one wins."""
    found = {f"your table: {path()}": users(), "its calibration": CALIBRATED}
    return found | {"its own defaults": shipped()}
