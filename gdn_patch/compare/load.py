"""Users who each send one streaming request after another, and what they see."""

import asyncio
import statistics
import time
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from ..errors import PatchError
from .prompts import Prompt, Prompts
from .server import SECONDS_FOR_A_TOKEN, Server

_SECONDS_BETWEEN_ARRIVALS = 0.005


class Load(NamedTuple):
    prompts: Prompts
    users: int
    output_tokens: int
    seconds: float


class Figures(NamedTuple):
    """The times are medians, but for the last, and None if nothing fell into the window."""

    tokens_per_s: float
    first_token_ms: float | None
    gap_ms: float | None  # until the next piece, which may hold several tokens
    gap_p99_ms: float | None


@dataclass
class Answer:
    asked: float
    pieces: list[tuple[float, int]] = field(default_factory=list)  # (when, new tokens)


def ordinary_tokens(server: Server) -> int:
    """A number of token ids that the model is known to have."""
    for count in (100_000, 30_000, 1000):
        try:
            asyncio.run(_ask(server, {"prompt": [count]}, 1, Answer(0)))
        except PatchError:
            continue
        return count
    return 200


def _body(server: Server, prompt: Prompt, tokens: int) -> dict[str, Any]:
    counting = {"include_usage": True, "continuous_usage_stats": True}
    sampling = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    return {"model": server.model, "stream": True, "stream_options": counting, **sampling, **prompt}


async def _ask(server: Server, prompt: Prompt, tokens: int, answer: Answer) -> None:
    path, seen = f"/v1{'/chat' * ('messages' in prompt)}/completions", 0

    def note(piece: dict[str, Any]) -> None:
        nonlocal seen
        if new := piece["usage"]["completion_tokens"] - seen:
            seen += new
            answer.pieces.append((time.perf_counter(), new))

    await server.stream(path, _body(server, prompt, tokens), note)
    if not seen:
        raise server.failure("answered with no token")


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


async def _measure(server: Server, load: Load, seed: str, vocabulary: int) -> Figures:
    firsts: list[Answer] = []
    answers: list[Answer] = []

    async def user(number: int) -> None:
        # The first answers differ in length, so that the users do not move in step.
        tokens = max(load.output_tokens * (load.users - number) // load.users, 1)
        await asyncio.sleep(number * _SECONDS_BETWEEN_ARRIVALS)
        for count, prompt in enumerate(load.prompts.for_user(seed, number, load.users, vocabulary)):
            (answers if count else firsts).append(answer := Answer(time.perf_counter()))
            await _ask(server, prompt, load.output_tokens if count else tokens, answer)

    async def wait(seconds: float) -> None:
        failed, _ = await asyncio.wait(users, timeout=seconds, return_when=asyncio.FIRST_EXCEPTION)
        for task in failed:
            task.result()

    users = [asyncio.create_task(user(number)) for number in range(load.users)]
    try:
        served, progress = 0, time.perf_counter()
        while served < load.users:
            await wait(0.02)
            if served < (served := sum(bool(answer.pieces) for answer in firsts)):
                progress = time.perf_counter()
            elif time.perf_counter() > progress + SECONDS_FOR_A_TOKEN:
                raise server.failure(f"gave no further user a token in {SECONDS_FOR_A_TOKEN} s")
        await wait(load.seconds / 5)
        start = time.perf_counter()
        await wait(load.seconds)
        return summarise(firsts + answers, start, time.perf_counter())
    finally:
        for task in users:
            task.cancel()
        await asyncio.gather(*users, return_exceptions=True)


def measure(server: Server, load: Load, seed: str, vocabulary: int) -> Figures:
    """For `load.seconds`, from shortly after the last user has got a first token."""
    return asyncio.run(_measure(server, load, seed, vocabulary))
