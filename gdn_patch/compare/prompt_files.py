"""Reads a file of prompts an entry at a time, whatever its size: JSON, a table or text."""

import codecs
import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import ijson

from ..errors import PatchError

LARGEST_ENTRY = 4 << 20  # bytes; about a million tokens
PROMPT_COLUMNS = ("messages", "conversations", "turns", "prompt", "question", "instruction", "text")

Entry = tuple[str, Any]  # where it stands, and what it holds

_READABLE = "Save it as .jsonl, .json, .csv, .tsv, or .txt with a prompt on each line."
_OTHER_FORMATS = re.compile(
    r"\.(ya?ml|toml|ini|xml|html?|json[5c]|rtf|pdf|docx?|odt|xls[xmb]?|ods|numbers|parquet|arrow"
    r"|feather|orc|avro|pkl|pickle|db|sqlite3?|zip|tar|t?gz|bz2|xz|zst|7z)"
)
_OTHER_STARTS = re.compile(rb"%YAML|---\s*\n|<\?xml|<!DOCTYPE|- (prompt|messages):|prompts:\s*\n")
_JSON_LINES = re.compile(rb'\{\s*".*\}\s*(\n|$)')
_JSON = re.compile(rb'\{\s*"|\[\s*[{"]')
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,'\s]\d{3}){1,2}")
_DECIMAL_COMMA = re.compile(r"-?\d,\d+")
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_TITLE_ROWS = 20  # that may stand above a header


class _Bounded:
    """A stream that refuses to go on once one entry has taken too much of it."""

    def __init__(self, file: io.BufferedReader):
        self.file, self.taken = file, 0

    def read(self, size: int) -> bytes:
        self.taken += len(chunk := self.file.read(size))
        if self.taken > LARGEST_ENTRY:
            raise OverflowError
        return chunk


def _too_large(where: str) -> PatchError:
    return PatchError(
        f"{where} is over the limit of {LARGEST_ENTRY >> 20} MiB for one request. "
        "Put each request on a line of its own, or in one list at the top of a .json file."
    )


def _lines(file: io.BufferedReader, path: Path) -> Iterator[str]:
    text = io.TextIOWrapper(file, "utf-8")
    for number, line in enumerate(iter(lambda: text.readline(LARGEST_ENTRY + 1), ""), 1):
        if len(line) > LARGEST_ENTRY:
            raise _too_large(f"Line {number} of {path}")
        yield line


def _filled(lines: Iterable[str]) -> Iterator[Entry]:
    return ((f"line {n}", line.rstrip("\n")) for n, line in enumerate(lines, 1) if line.strip())


def _json_lines(lines: Iterable[str], path: Path) -> Iterator[Entry]:
    for where, line in _filled(lines):
        try:
            yield where, json.loads(line)
        except (ValueError, RecursionError) as error:
            raise PatchError(f"{path}, {where}, is not JSON ({error}). Mend that line.") from error


def _json(file: io.BufferedReader, path: Path, is_list: bool) -> Iterator[Entry]:
    stream, number = _Bounded(file), 0
    found = ijson.items(stream, "item" * is_list, multiple_values=True, use_float=True)
    try:
        for number, entry in enumerate(found, 1):
            stream.taken = 0
            yield f"entry {number}", entry
    except OverflowError:
        raise _too_large(f"Entry {number + 1} of {path}") from None
    except ijson.JSONError as error:
        cause = str(error).partition("\n")[0][:80]
        raise PatchError(
            f"{path} is not JSON in UTF-8 after its first {number} entries ({cause}). {_READABLE}"
        ) from error


def _header(line: str) -> tuple[str, list[str]] | None:
    """The separator and the columns' names, if one of those holds prompts."""
    splits = [(mark, next(csv.reader([line], delimiter=mark))) for mark in _SEPARATORS]
    for mark, cells in sorted(splits, key=lambda split: -len(split[1])):
        names = [cell.strip().strip('"').lower() for cell in cells]
        if set(names) & set(PROMPT_COLUMNS):
            # With one column, a spreadsheet quotes only its own separator, which is unknown.
            return (mark if len(names) > 1 else _NO_SEPARATOR), names
    return None


def _cell(name: str, text: str) -> Any:
    """Numbers and lists are written as in JSON. A spreadsheet writes TRUE, 0,7 and 1.200."""
    if name in (*PROMPT_COLUMNS[3:], "system", "user", "cache_salt"):
        return text
    plain = text.strip()
    if name.endswith("_tokens") and _THOUSANDS.fullmatch(plain):
        return int(re.sub(r"\D", "", plain))
    if _DECIMAL_COMMA.fullmatch(plain) or plain.lower() in ("true", "false"):
        plain = plain.replace(",", ".").lower()
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(plain)
    return text


def _table(lines: Iterator[str], path: Path) -> Iterator[Entry]:
    headers = enumerate(map(_header, itertools.islice(lines, _TITLE_ROWS)), 1)
    above, header = next((found for found in headers if found[1]), (0, None))
    if not header:
        raise PatchError(f"{path} has no column of prompts. Add a header that names one `prompt`.")
    mark, names = header[0], [name.replace(" ", "_") for name in header[1]]
    csv.field_size_limit(LARGEST_ENTRY)
    rows, first = csv.reader(lines, delimiter=mark, strict=True), above + 1
    try:
        for row in rows:
            if any(cell.strip() for cell in row[len(names) :]):
                raise csv.Error("it has more cells than the header")
            if any(cell.strip() for cell in row):
                cells = itertools.zip_longest(names, row[: len(names)], fillvalue="")
                yield f"line {first}", {name: _cell(name, text) for name, text in cells if name}
            first = above + rows.line_num + 1
    except csv.Error as error:
        raise PatchError(
            f"{path}, line {first}, is no row of a table ({error}). Put a cell that holds a "
            "separator or a quote in double quotes, and double the quotes in it."
        ) from error


def _by_format(file: io.BufferedReader, path: Path) -> Iterator[Entry]:
    """The content counts before the name, so that no structured file is taken for text."""
    if file.peek(3).startswith(codecs.BOM_UTF8):
        file.read(3)
    start, suffix = file.peek().lstrip(), path.suffix.lower()
    if _OTHER_FORMATS.fullmatch(suffix) or _OTHER_STARTS.match(start):
        raise PatchError(f"{path} is in a format that `compare` does not read. {_READABLE}")
    if b"\0" in start:
        raise PatchError(f"{path} is not UTF-8 text. Save it as that.")
    is_json = suffix in (".json", ".jsonl", ".ndjson") or _JSON.match(start)
    if is_json and start.startswith(b"["):
        return _json(file, path, is_list=True)
    if is_json and (start.startswith(b'"') or _JSON_LINES.match(start) or not start):
        return _json_lines(_lines(file, path), path)
    if is_json:
        return _json(file, path, is_list=False)
    first_line = start.decode(errors="replace").splitlines()[:1]
    if suffix in (".csv", ".tsv") or (first_line and _is_header(first_line[0])):
        return _table(_lines(file, path), path)
    return _filled(_lines(file, path))


def _is_header(line: str) -> bool:
    """And not a sentence that lists such a word."""
    return bool((header := _header(line)) and all(len(name.split()) < 3 for name in header[1]))


def entries(path: Path) -> Iterator[Entry]:
    try:
        with path.open("rb", buffering=1 << 16) as file:
            assert isinstance(file, io.BufferedReader)
            yield from _by_format(file, path)
    except UnicodeError as error:
        raise PatchError(f"{path} is not UTF-8 text ({error}). Save it as that.") from error
