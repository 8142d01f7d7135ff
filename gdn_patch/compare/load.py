"""Users who each send one streaming request after another, and what they see."""

import http.client
import json
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent import futures
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from ..errors import PatchError
from .prompts import Prompt, Prompts
from .server import Server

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
            with server.request("/v1/completions", _body(server, {"prompt": [count]}, 1)) as reply:
                if b'"error"' not in reply.read():
                    return count
        except PatchError:
            continue
    return 200


def _body(server: Server, prompt: Prompt, tokens: int) -> dict[str, Any]:
    counting = {"include_usage": True, "continuous_usage_stats": True}
    sampling = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    return {"model": server.model, "stream": True, "stream_options": counting, **sampling, **prompt}


def _ask(server: Server, prompt: Prompt, tokens: int) -> Iterator[int]:
    """The number of new tokens in each piece of the answer."""
    path, seen = f"/v1{'/chat' * ('messages' in prompt)}/completions", 0
    with server.request(path, _body(server, prompt, tokens)) as reply:
        for line in reply:
            if line.startswith(b"data: {"):
                if "error" in (piece := json.loads(line[6:])):
                    raise server.refusal(json.dumps(piece["error"]))
                if new := piece["usage"]["completion_tokens"] - seen:
                    seen += new
                    yield new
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


def measure(server: Server, load: Load, seed: str, vocabulary: int) -> Figures:
    """For `load.seconds`, from shortly after the last user has got a first token."""
    answers: list[Answer] = []
    served: set[int] = set()
    over = threading.Event()

    def user(number: int) -> None:
        # The first answers differ in length, so that the users do not move in step.
        tokens = max(load.output_tokens * (load.users - number) // load.users, 1)
        over.wait(number * _SECONDS_BETWEEN_ARRIVALS)
        for prompt in load.prompts.for_user(seed, number, load.users, vocabulary):
            if over.is_set():
                return
            answers.append(answer := Answer(time.perf_counter()))
            for new in _ask(server, prompt, tokens):
                answer.pieces.append((time.perf_counter(), new))
                served.add(number)
                if over.is_set():
                    return
            tokens = load.output_tokens

    def wait(seconds: float) -> None:
        for failed in futures.wait(users, seconds, futures.FIRST_EXCEPTION).done:
            failed.result()

    pool = futures.ThreadPoolExecutor(load.users)
    try:
        users = [pool.submit(user, number) for number in range(load.users)]
        while len(served) < load.users:
            wait(0.02)
        wait(load.seconds / 5)
        start = time.perf_counter()
        wait(load.seconds)
        end = time.perf_counter()
    except (OSError, http.client.HTTPException) as error:
        raise server.failure(f"stopped answering ({error!r})") from error
    finally:
        over.set()
        pool.shutdown(wait=False)  # after an error, they end with the server
    futures.wait(users)
    return summarise(answers, start, end)
