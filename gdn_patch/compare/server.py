"""One `vllm serve`, on a port of its own."""

import argparse
import asyncio
import contextlib
import http.client
import json
import re
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import PatchError
from . import process

_HOST = "127.0.0.1"
SECONDS_FOR_A_TOKEN = 600
_UNREACHABLE = re.compile(r"--(uds|headless|grpc|ssl[-_].*)(=.*)?")
_OUR_LINE = re.compile(r"\bgdn-decode [^\x1b\r\n]*")


def api_keys(flags: Sequence[str]) -> list[str]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--api-key", "--api_key", nargs="*", default=[])
    return parser.parse_known_args(flags)[0].api_key


class Server:
    def __init__(
        self, name: str, python: str, model: str, flags: Sequence[str], environ: Mapping[str, str]
    ):
        if flag := next(filter(_UNREACHABLE.fullmatch, flags), None):
            raise PatchError(f"`compare` loads the server over plain HTTP. Leave out {flag}.")
        self.name = name
        self.command = [python, "-m", "vllm.entrypoints.cli.main", "serve", model, *flags]
        # Its log must show whether ours ran, and a folder named vllm must not stand in for it.
        self.environ = {**environ, "VLLM_LOGGING_LEVEL": "INFO", "PYTHONSAFEPATH": "1"}
        key = next(iter(api_keys(flags)), environ.get("VLLM_API_KEY"))
        self.headers = {"Content-Type": "application/json"}
        self.headers |= {"Authorization": f"Bearer {key}"} if key else {}

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        with socket.create_server((_HOST, 0)) as free:
            self.port = free.getsockname()[1]
        command = [*self.command, "--host", _HOST, "--port", str(self.port)]
        with (
            tempfile.NamedTemporaryFile(prefix="gdn-decode-", suffix=".log") as log,
            process.running(command, self.environ, log) as self.process,
        ):
            self.log = Path(log.name)
            yield

    def wait_until_up(self) -> None:
        while self.process.poll() is None:
            connection = http.client.HTTPConnection(_HOST, self.port, timeout=SECONDS_FOR_A_TOKEN)
            with (
                contextlib.suppress(OSError, http.client.HTTPException),
                contextlib.closing(connection),
            ):
                connection.request("GET", "/v1/models", headers=self.headers)
                if (reply := connection.getresponse()).status != http.HTTPStatus.OK:
                    raise self.refusal(reply.read())
                self.model = json.load(reply)["data"][0]["id"]
                return
            time.sleep(0.2)
        raise self.failure("did not start")

    async def stream(self, path: str, body: Any, on_piece: Callable[[Any], None]) -> None:
        """On a bare socket: with a thread for each user, `http.client` could not keep up."""
        content = json.dumps(body).encode()
        headers = {"Host": _HOST, "Connection": "close", "Content-Length": len(content)}
        head = "".join(f"{name}: {value}\r\n" for name, value in (headers | self.headers).items())
        try:
            reader, writer = await asyncio.open_connection(_HOST, self.port, limit=1 << 24)
            with contextlib.closing(writer):
                writer.write(f"POST {path} HTTP/1.1\r\n{head}\r\n".encode() + content)
                if (await reader.readuntil(b"\r\n\r\n")).split()[1] != b"200":
                    raise self.refusal(await reader.read())
                # An event is one chunk, so the lines that give chunks' sizes fall between them.
                while not (event := await reader.readuntil(b"\n\n")).endswith(b"[DONE]\n\n"):
                    if data := event.partition(b"data: ")[2]:  # else it keeps the line alive
                        if "error" in (piece := json.loads(data)):
                            raise self.refusal(data)
                        on_piece(piece)
        except (OSError, EOFError) as error:
            raise self.failure("stopped answering") from error

    def refusal(self, answer: bytes) -> PatchError:
        said = answer.decode(errors="replace").strip()[:600]
        return PatchError(
            f"The {self.name} server refused a request: {said}\n"
            "Change the prompts, --prompt-tokens, --output-tokens or the server's flags."
        )

    def failure(self, what: str) -> PatchError:
        """With its log from the first error on: the last traceback only follows from that."""
        lines = self.log.read_text(errors="replace").splitlines()
        first = next((i for i, line in enumerate(lines) if " ERROR " in line), len(lines))
        shown = [line for line in lines[first:] if " ERROR " in line][-25:] or lines[-25:]
        return PatchError("\n".join([f"The {self.name} server {what}. From its log:", *shown]))

    def our_lines(self) -> list[str]:
        return list(dict.fromkeys(_OUR_LINE.findall(self.log.read_text(errors="replace"))))
