"""Talks to a server over HTTP."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import Any, TypeVar

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from .sample import Body
from .server import Server

T = TypeVar("T")

_LONGEST_LINE = 1 << 24  # the first event may repeat the prompt's tokens
_SECONDS_FOR_A_PAGE = 60
_ABOUT_THE_REQUEST = (400, 413, 422)


class RefusedError(Exception):
    """The server works, but not on this request. The text is its reason."""


class Client:
    def __init__(self, server: Server, session: aiohttp.ClientSession):
        self.server, self.session, self.model = server, session, ""

    async def page(self, path: str) -> str:
        timeout = min(self.server.timeout, _SECONDS_FOR_A_PAGE)
        try:
            async with self.session.get(path, timeout=aiohttp.ClientTimeout(timeout)) as reply:
                if not reply.ok:
                    raise self.server.failure(f"answered {path} with {reply.status} {reply.reason}")
                return await reply.text()
        except asyncio.TimeoutError:
            raise self.server.failure(f"froze: it did not answer in {timeout:g} s") from None
        except aiohttp.ClientError as error:
            raise self.server.failure(f"stopped answering ({error})") from error

    async def stream(self, body: Body, on_event: Callable[[Any], None]) -> None:
        """The caller sets the deadline."""
        path = f"/v1{'/chat' * ('messages' in body)}/completions"
        try:
            async with self.session.post(
                path, json=body | {"model": self.model, "stream": True}
            ) as reply:
                if reply.status != HTTPStatus.OK:
                    raise self._error(reply.status, await reply.text(errors="replace"))
                async for line in reply.content:
                    if line.startswith(b"data: [DONE]"):
                        return
                    if line.startswith(b"data: "):
                        if isinstance(error := (event := json.loads(line[6:])).get("error"), dict):
                            raise self._error(error.get("code"), json.dumps(event))
                        on_event(event)
        except (aiohttp.ClientError, ValueError) as error:
            raise self.server.failure(f"stopped answering ({error})") from error
        raise self.server.failure("stopped in the middle of an answer")

    def _error(self, status: object, text: str) -> Exception:
        with contextlib.suppress(ValueError, LookupError, TypeError):
            text = str(json.loads(text)["error"]["message"])
        said = " ".join(self.server.secrets.hide(text).split())[:400]
        if status in _ABOUT_THE_REQUEST:
            return RefusedError(said)
        return self.server.failure(f"failed on a request ({status}: {said})")


@contextlib.asynccontextmanager
async def connected(server: Server) -> AsyncIterator[Client]:
    async with aiohttp.ClientSession(
        server.url,
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        headers=server.headers,
        timeout=aiohttp.ClientTimeout(),
        read_bufsize=_LONGEST_LINE,
    ) as session:
        client = Client(server, session)
        client.model = json.loads(await client.page("/v1/models"))["data"][0]["id"]
        yield client


def run(work: Coroutine[Any, Any, T]) -> T:
    """In a thread, which gets no signal: aiohttp would take a Ctrl-C for a broken answer."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)

    def to_its_end() -> T:
        with contextlib.closing(loop):
            return loop.run_until_complete(task)

    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(to_its_end).result()
        finally:
            with contextlib.suppress(RuntimeError):  # it has ended
                loop.call_soon_threadsafe(task.cancel)


async def _until_up(server: Server) -> None:
    async with aiohttp.ClientSession(server.url) as session:
        while server.process.poll() is None:
            with contextlib.suppress(aiohttp.ClientError, asyncio.TimeoutError):
                async with session.get("/health", timeout=aiohttp.ClientTimeout(5)):
                    return
            await asyncio.sleep(0.2)
    raise server.failure("did not start")


def wait_until_up(server: Server) -> None:
    try:
        run(asyncio.wait_for(_until_up(server), server.timeout))
    except asyncio.TimeoutError:
        said = f"did not start in {server.timeout:g} s. If it needs longer, raise --timeout"
        raise server.failure(said) from None


def samples(metrics: str, name: str) -> list[Any]:
    """Of that name, on a page of /metrics. Each has `labels` and a `value`."""
    lines = [line for line in metrics.splitlines() if line.startswith(name)]
    families = text_string_to_metric_families("\n".join(lines))
    return [sample for family in families for sample in family.samples if sample.name == name]


def total(metrics: str, name: str) -> float:
    return sum(sample.value for sample in samples(metrics, name))
