"""Users who each send one streaming request after another, and what they see."""

import asyncio
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from .client import Client, RefusedError, connected, run, total
from .sample import Body
from .server import Server
from .traffic import Traffic, User

GREEDY = {"temperature": 0}
FEWEST_TOKENS = 10  # in a round
_SECONDS_BETWEEN_ARRIVALS = 0.005
_SECONDS_FOR_A_FIRST_TOKEN, _SECONDS_TO_THAW = 600, 60  # a first one may wait for a compiler
_COUNTING = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
_GRAMMARS = ("response_format", "structured_outputs", "tool_choice")


class Load(NamedTuple):
    prompts: Traffic
    users: int
    output_tokens: int  # unless a request has its own length
    seconds: float  # 0 only warms the server up
    sampling: Mapping[str, Any] = GREEDY


class Figures(NamedTuple):
    """The times are medians, but for the 99th percentile. None: nothing fell into the window."""

    tokens_per_s: float
    first_token_ms: float | None
    gap_ms: float | None  # until the next piece, which may hold several tokens
    gap_p99_ms: float | None
    prefix_hits: float | None = None  # the share of the prompts' tokens that came from the cache


class NoMeasureError(Exception):
    """The server is alive, but this round says nothing of its speed. The text says why."""


@dataclass
class Answer:
    asked: float
    pieces: list[tuple[float, int]] = field(default_factory=list)  # (when, new tokens)


def body_for(load: Load, given: Body, share: float) -> Body:
    """The request's own fields win. Its answer is cut to a `share` of its length."""
    body = {"max_tokens": load.output_tokens, **load.sampling, **given, **_COUNTING}
    # A grammar allows nothing past its end.
    body.setdefault("ignore_eos", all(body.get(name, "auto") == "auto" for name in _GRAMMARS))
    length = body["max_tokens"] if load.seconds else min(body["max_tokens"], 16)
    body["max_tokens"] = max(int(length * share), 1)
    if isinstance(body.get("min_tokens"), int):
        body["min_tokens"] = min(body["min_tokens"], body["max_tokens"])
    return body


def summarise(answers: list[Answer], start: float, end: float) -> Figures:
    tokens = sum(new for a in answers for when, new in a.pieces if start <= when < end)
    waits = [
        a.pieces[0][0] - a.asked for a in answers if a.pieces and start <= a.pieces[0][0] < end
    ]
    gaps = sorted(
        when - before
        for answer in answers
        for (before, _), (when, _) in pairwise(answer.pieces)
        if start <= when < end
    )
    return Figures(
        tokens / (end - start),
        1e3 * statistics.median(waits) if waits else None,
        1e3 * statistics.median(gaps) if gaps else None,
        1e3 * gaps[len(gaps) * 99 // 100] if gaps else None,
    )


def require_a_measure(answers: list[Answer], start: float, end: float) -> None:
    inside = [piece for answer in answers for piece in answer.pieces if start <= piece[0] < end]
    if (tokens := sum(new for _, new in inside)) < FEWEST_TOKENS:
        raise NoMeasureError(f"gave only {tokens} tokens in a round")
    moments = sorted([start, end, *(when for when, _ in inside)])
    if (pause := max(b - a for a, b in pairwise(moments))) > max((end - start) / 4, 0.25):
        raise NoMeasureError(
            f"gave nobody a token for {pause:.1f} s of a round of {end - start:.1f}"
        )


class _Round:
    def __init__(self, client: Client, load: Load):
        self.client, self.server, self.load = client, client.server, load
        self.answers: list[Answer] = []
        self.served: set[int] = set()  # the users who have had a token
        self.tokens = 0
        self.tasks: list[asyncio.Task[None]] = []

    async def _ask(self, number: int, body: Body) -> list[int]:
        """Return the answer's tokens, if the request asks for them."""
        self.answers.append(answer := Answer(time.perf_counter()))
        counts: dict[int, int] = {}  # by choice
        tokens: list[int] = []

        def note(event: dict[str, Any]) -> None:
            for choice in event.get("choices") or ():
                if not (usage := event.get("usage")):
                    if choice.get("text") or (choice.get("delta") or {}).get("content"):
                        raise self.server.failure("sent text without a count of its tokens")
                elif new := usage["completion_tokens"] - counts.get(choice["index"], 0):
                    counts[choice["index"]] = usage["completion_tokens"]
                    answer.pieces.append((time.perf_counter(), new))
                    tokens.extend(choice.get("token_ids") or ())
                    self.served.add(number)
                    self.tokens += new

        await self.client.stream(body, note)
        if not counts:
            raise self.server.failure("answered with no token")
        return tokens

    async def _user(self, number: int, user: User) -> None:
        # The first answers differ in length, so that the users do not move in step.
        share, request = 1 - number / self.load.users, next(user)
        await asyncio.sleep(number * _SECONDS_BETWEEN_ARRIVALS)
        while True:
            tokens = []
            try:
                tokens = await self._ask(number, body_for(self.load, request.body, share))
                share = 1
            except RefusedError as why:
                if not request.may_skip(str(why)):
                    remedy = "Change the prompts, their lengths, --sampling or the server's flags"
                    raise self.server.failure(f"refuses these requests ({why}). {remedy}") from None
            request = user.send(tokens)

    async def _wait(self, seconds: float) -> None:
        failed, _ = await asyncio.wait(self.tasks, timeout=seconds, return_when="FIRST_EXCEPTION")
        for task in failed:
            task.result()

    async def _wait_for_more(self, count: Callable[[], int], seconds: float, fault: str) -> None:
        before, seconds = count(), min(seconds, self.server.timeout)
        deadline = time.perf_counter() + seconds
        while count() == before:
            if time.perf_counter() > deadline:
                raise self.server.failure(f"{fault} in {seconds:g} s")
            await self._wait(0.01)

    async def run(self, users: list[User]) -> Figures | None:
        self.tasks = [asyncio.create_task(self._user(*each)) for each in enumerate(users)]
        while len(self.served) < len(users):
            fault = "gave no further user a first token"
            await self._wait_for_more(self.served.__len__, _SECONDS_FOR_A_FIRST_TOKEN, fault)
        if not self.load.seconds:
            return None
        await self._wait(self.load.seconds / 5)
        before, start = await self.client.page("/metrics"), time.perf_counter()
        await self._wait(self.load.seconds)
        end = time.perf_counter()
        await self._wait_for_more(lambda: self.tokens, _SECONDS_TO_THAW, "froze: it gave no token")
        after = await self.client.page("/metrics")
        require_a_measure(self.answers, start, end)
        counters = (f"vllm:prefix_cache_{name}_total" for name in ("hits", "queries"))
        hits, queries = (total(after, name) - total(before, name) for name in counters)
        return summarise(self.answers, start, end)._replace(
            prefix_hits=hits / queries if queries else None
        )


async def _run(server: Server, load: Load, seed: str) -> Figures | None:
    async with connected(server) as client:
        one = _Round(client, load)
        try:
            return await one.run(load.prompts.users(seed, load.users, server.reading))
        finally:
            for task in one.tasks:
                task.cancel()
            await asyncio.gather(*one.tasks, return_exceptions=True)


def warm_up(server: Server, load: Load, seed: str) -> None:
    """A short round, which takes what a server compiles on demand."""
    run(_run(server, load._replace(seconds=0), seed))


def measure(server: Server, load: Load, seed: str) -> Figures:
    """For `load.seconds`, from shortly after the last user has got a first token."""
    figures = run(_run(server, load, seed))
    assert figures
    return figures
