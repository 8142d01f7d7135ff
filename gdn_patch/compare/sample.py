"""Turns a file's entries into requests, and keeps an even sample of them that fits in memory."""

import heapq
import json
import random
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import PatchError
from . import prompt_files

MOST_REQUESTS, MOST_BYTES = 100_000, 128 << 20

Body = dict[str, Any]  # of a request to /v1/completions or, with "messages", to the chat's path

_TEXT_PATHS = ("/v1/completions", "/v1/chat/completions")
_PROMPTS = (*prompt_files.PROMPT_COLUMNS, "prompt_token_ids")
_TALKS = ("conversations", "turns")
_LENGTHS = ("max_completion_tokens", "max_tokens", "output_tokens")
_MOST_NAMES = 200  # of fields: in some files each entry has its own


class _SkippedError(Exception):
    """Its text says why."""


@dataclass
class Skips:
    count: int = 0
    first: list[str] = field(default_factory=list)  # where they stand

    def add(self, where: str) -> None:
        self.count += 1
        self.first += [where][: 5 - len(self.first)]

    def __str__(self) -> str:
        return f"{self.count} ({', '.join(self.first)}{', ...' * (self.count > len(self.first))})"


def _chat(system: Any, question: Any) -> Body:
    if not (isinstance(question, str) and question.strip()):
        raise _SkippedError("without a question")
    told = [{"role": "system", "content": system}] if system else []
    return {"messages": [*told, {"role": "user", "content": question}]}


def _first_question(talk: list[Any], system: Any) -> Body:
    """Of a ShareGPT talk, which the model may open."""
    for turn in filter(lambda turn: isinstance(turn, dict), talk):
        speaker, text = turn.get("from", turn.get("role")), turn.get("value", turn.get("content"))
        if speaker == "system":
            system = text
        elif speaker in ("human", "user"):
            return _chat(system, text)
    raise _SkippedError("without a question")


def _prompt(name: str, value: Any, system: Any) -> Body | None:
    if isinstance(value, int | float):
        value = str(value)
    if not value or (isinstance(value, str) and not value.strip()):
        raise _SkippedError("without a question")
    if isinstance(value, list) and name in _TALKS:
        return _chat(system, value[0]) if name == "turns" else _first_question(value, system)
    if isinstance(value, list) and isinstance(value[0], dict):
        return {"messages": [{"role": "system", "content": system}] * bool(system) + value}
    if name in ("messages", *_TALKS) or isinstance(value, dict):
        return None
    is_chat = system or name in ("question", "instruction")
    return _chat(system, value) if is_chat else {"prompt": value}


def _length(value: Any) -> int:
    """Also as "12" or 12.0."""
    if not (found := re.fullmatch(r"([1-9]\d{0,8})(\.0)?", str(value))):
        raise _SkippedError("whose answer's length is no whole number above 0")
    return int(found[1])


def _request(entry: Any) -> Body | None:
    """With all its other fields. None if it is of no kind that we know."""
    if isinstance(entry, dict) and isinstance(entry.get("body"), dict):  # of a batch
        if entry.get("url", _TEXT_PATHS[0]) not in _TEXT_PATHS:
            raise _SkippedError("for another path than completions or chat")
        entry = entry["body"]
    given = entry if isinstance(entry, dict) else {"prompt": entry}
    if not (names := [name for name in _PROMPTS if name in given]):
        return None
    name = next(filter(given.get, names), names[0])
    if not (prompt := _prompt(name, given[name], given.get("system"))):
        return None
    if name in _TALKS and len(given[name]) > 1:
        prompt["all after a talk's first question"] = True  # no server knows it, so it is named
    fields = {n: v for n, v in given.items() if v not in (None, "") and n not in (name, "system")}
    lengths = [_length(fields.pop(name)) for name in _LENGTHS if name in fields]
    return fields | prompt | ({"max_tokens": lengths[0]} if lengths else {})


@dataclass
class Sample:
    name: str
    total: int = 0  # requests in the file
    kept: list[tuple[str, str]] = field(default_factory=list)  # where each stands, and its JSON
    skipped: dict[str, Skips] = field(default_factory=lambda: defaultdict(Skips))  # by reason
    fields: set[tuple[bool, str]] = field(default_factory=set)  # whether of a chat, and the name

    @classmethod
    def read(cls, path: Path) -> "Sample":
        found, draw = cls(path.name), random.Random(0)
        heap: list[tuple[float, str, str]] = []  # the lowest lots leave first
        size, least = 0, 0.0
        for where, entry in prompt_files.entries(path):
            if not (body := found._admit(entry, where, path)) or (lot := draw.random()) < least:
                continue
            heapq.heappush(heap, (lot, where, text := json.dumps(body)))
            size += len(text)
            while len(heap) > MOST_REQUESTS or size > MOST_BYTES:
                least, _, text = heapq.heappop(heap)
                size -= len(text)
        if not heap:
            why = "".join(f" Entries {why}: {skips}." for why, skips in found.skipped.items())
            raise PatchError(f"{path} holds no prompt.{why} Put one on each line.")
        found.kept = [(where, text) for _, where, text in sorted(heap)]
        return found

    def _admit(self, entry: Any, where: str, path: Path) -> Body | None:
        try:
            body = _request(entry)
        except _SkippedError as why:
            self.skipped[str(why)].add(where)
            return None
        if body is None:
            raise PatchError(
                f"{path}, {where}, is no request that `compare` knows. It must be a string, or "
                f"have a text or a list of turns under one of: {', '.join(_PROMPTS)}."
            )
        self.total += 1
        if len(self.fields) < _MOST_NAMES:
            self.fields |= {("messages" in body, name) for name in body}
        return body
