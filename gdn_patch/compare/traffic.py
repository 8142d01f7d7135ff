"""What the users ask: random tokens, an agent's growing conversation, or a file's requests."""

import itertools
import json
import random
import re
from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..errors import PatchError
from .sample import Body, Sample, Skips
from .setups import Reading

# `compare` sets these itself. Beam search cannot stream.
OUR_FIELDS = frozenset(("model", "stream", "stream_options", "use_beam_search"))
USUAL_CONTEXT = 32768


class Request(NamedTuple):
    body: Body
    may_skip: Callable[[str], bool] = lambda _: False  # given a server's reason for refusing it


User = Generator[Request, list[int], None]  # it is sent the tokens of each answer


def _require_room(model: Reading, tokens: int, options: str) -> None:
    if tokens > model.context:
        raise PatchError(
            f"A request could take {tokens} tokens, and the server's context has {model.context}. "
            f"Lower {options}, or raise its --max-model-len."
        )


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

    def fitted(self, model: Reading, output_tokens: int) -> "RandomPrompts":
        _require_room(model, self.longest + output_tokens, "--prompt-tokens or --output-tokens")
        return self

    def draw(self, source: random.Random, model: Reading) -> list[int]:
        length = source.randint(self.shortest, self.longest)
        return source.choices(model.ordinary_tokens, k=length)

    def users(self, seed: str, count: int, model: Reading) -> list[User]:
        def user(source: random.Random) -> User:
            while True:
                yield Request({"prompt": self.draw(source, model)})

        return [user(random.Random(f"{seed} {number}")) for number in range(count)]


@dataclass(frozen=True)
class Agents:
    """All begin with the same tokens. A turn adds a tool's output, and then the answer."""

    turns: RandomPrompts
    shared: int
    context: int | None  # at which a conversation starts anew; None until it is fitted
    longest_turn: int = 0

    def __str__(self) -> str:
        return f"of agents ({self.shared} shared, {self.turns} a turn, up to {self.context})"

    def fitted(self, model: Reading, output_tokens: int) -> "Agents":
        context, turn = self.context or min(USUAL_CONTEXT, model.context), self.turns.longest
        least = self.shared + turn + output_tokens
        _require_room(model, max(context, least), "--shared-tokens or --context-tokens")
        if least > context:
            raise PatchError(f"One turn could take {least} tokens. Raise --context-tokens.")
        return replace(self, context=context, longest_turn=turn + output_tokens)

    def users(self, seed: str, count: int, model: Reading) -> list[User]:
        tokens, full = model.ordinary_tokens, (self.context or 0) - self.longest_turn
        shared = random.Random(0).choices(tokens, k=self.shared)

        def user(number: int) -> User:
            source = random.Random(f"{seed} {number}")
            # They start at all ages, as in a server that has run for a while.
            history = shared + source.choices(tokens, k=(full - self.shared) * number // count)
            while True:
                history = history if len(history) <= full else shared
                history = history + self.turns.draw(source, model)
                answer = yield Request({"prompt": history, "return_token_ids": True})
                history = history + answer

        return [user(number) for number in range(count)]


@dataclass
class FilePrompts:
    sample: Sample
    overruled: frozenset[str] = frozenset()  # fields for which the command line has a value
    refused: dict[str, str] = field(default_factory=dict)  # where it stands -> a server's reason
    asked: set[str] = field(default_factory=set)

    def __str__(self) -> str:
        return self.sample.name

    def fitted(self, model: Reading, output_tokens: int) -> "FilePrompts":
        return self

    def _is_sent(self, is_chat: bool, name: str, model: Reading) -> bool:
        known = model.chat_fields if is_chat else model.completion_fields
        return name in known and name not in OUR_FIELDS and name not in self.overruled

    def notes(self, model: Reading) -> list[str]:
        """All of the file that is not sent."""
        sample, notes = self.sample, []
        if len(sample.kept) < sample.total:
            notes.append(f"A random {len(sample.kept)} of the {sample.total} requests are used.")
        notes += [f"Skipped entries {why}: {skips}." for why, skips in sample.skipped.items()]
        if names := {name for chat, name in sample.fields if not self._is_sent(chat, name, model)}:
            notes.append(f"Left out of the requests: {', '.join(sorted(names))}.")
        return notes

    def refusals(self) -> list[str]:
        skips = Skips()
        for where in self.refused:
            skips.add(where)
        reasons = list(self.refused.values())[:1]
        return [f"Skipped requests that a server refused: {skips}. First: {why}" for why in reasons]

    def _skip(self, where: str, why: str) -> bool:
        """For all servers, from now on. False once that would be most of the file."""
        self.refused[where] = why
        return 2 * len(self.refused) <= max(len(self.asked), min(len(self.sample.kept), 20))

    def users(self, seed: str, count: int, model: Reading) -> list[User]:
        """Each round has its own order, which all servers get."""
        order = random.Random(seed).sample(self.sample.kept, len(self.sample.kept))
        places = itertools.count()

        def user() -> User:
            for place in places:
                passes, index = divmod(place, len(order))
                if order[index][0] not in self.refused:
                    yield self._request(*order[index], f"{seed}-{passes}", model)

        return [user() for _ in range(count)]

    def _request(self, where: str, text: str, salt: str, model: Reading) -> Request:
        """Prompts share their prefixes within one pass through the file, and never across two."""
        self.asked.add(where)
        given = json.loads(text)
        body = {n: v for n, v in given.items() if self._is_sent("messages" in given, n, model)}
        body["cache_salt"] = f"{salt}-{given.get('cache_salt', '')}"
        return Request(body, lambda why: self._skip(where, why))


Traffic = RandomPrompts | Agents | FilePrompts
