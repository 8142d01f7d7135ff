"""What the users ask: random tokens, or the prompts of a file."""

import itertools
import json
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import PatchError

Prompt = dict[str, Any]  # a request's "prompt" or "messages"


@dataclass(frozen=True)
class RandomPrompts:
    shortest: int
    longest: int

    @classmethod
    def parse(cls, text: str) -> "RandomPrompts":
        found = re.fullmatch(r"\s*(\d{1,8})(?:-(\d{1,8}))?\s*", text)
        shortest, longest = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
        if not 0 < shortest <= longest:
            raise PatchError(f"--prompt-tokens {text}: expected a length such as 512 or 256-1024.")
        return cls(shortest, longest)

    def __str__(self) -> str:
        return "-".join(map(str, sorted({self.shortest, self.longest})))

    def for_user(self, seed: str, user: int, users: int, vocabulary: int) -> Iterator[Prompt]:
        draw = random.Random(f"{seed} {user}")
        while True:
            length = draw.randint(self.shortest, self.longest)
            yield {"prompt": draw.choices(range(vocabulary), k=length)}


@dataclass(frozen=True)
class FilePrompts:
    name: str
    prompts: list[Prompt]

    @classmethod
    def read(cls, path: Path) -> "FilePrompts":
        """One on each line; in a .jsonl or .json file, as strings or as requests."""
        try:
            text, kind = path.read_text("utf-8-sig"), path.suffix.lower()
        except UnicodeError as error:
            raise PatchError(f"{path} is not UTF-8 ({error}). Save it as that.") from error
        numbered = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
        if kind == ".jsonl":
            found = [_prompt(_decode(line, f"{path}:{n}"), f"{path}:{n}") for n, line in numbered]
        elif kind == ".json":
            listed = _decode(text, str(path))
            entries = enumerate(listed if isinstance(listed, list) else [listed], 1)
            found = [_prompt(entry, f"Entry {n} of {path}") for n, entry in entries]
        else:
            found = [{"prompt": line} for _, line in numbered]
        if not found:
            raise PatchError(f"{path} holds no prompt. Put one on each line.")
        return cls(path.name, found)

    def __str__(self) -> str:
        return self.name

    def for_user(self, seed: str, user: int, users: int, vocabulary: int) -> Iterator[Prompt]:
        """Prompts share their prefixes within one pass through the file, and never across two."""
        for place in itertools.count(user, users):
            passes, index = divmod(place, len(self.prompts))
            yield self.prompts[index] | {"cache_salt": f"{seed}-{passes}"}


def _decode(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise PatchError(f"{where} is not JSON ({error}). Name a file of text .txt.") from error


def _prompt(entry: Any, where: str) -> Prompt:
    fields = entry if isinstance(entry, dict) else {"prompt": entry}
    for name, kind in (("messages", list), ("prompt", str)):
        if isinstance(fields.get(name), kind) and fields[name]:
            return {name: fields[name]}
    raise PatchError(f'{where} must be a string, or an object with "prompt" or "messages".')


Prompts = RandomPrompts | FilePrompts
