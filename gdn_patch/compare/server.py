"""One `vllm serve`, on a port of its own, and its log."""

import contextlib
import os
import re
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence

from .. import process
from ..errors import PatchError
from ..privacy import Secrets
from . import setups
from .setups import Reading, Setup

HOST = "127.0.0.1"
SECONDS_TO_START = 1800
_UNREACHABLE = ("uds", "headless", "grpc", "ssl_keyfile", "ssl_certfile")
_OUR_LINE = re.compile(r"\bgdn-decode [^\x1b\r\n]*")
_SHOWN_LINES = 25


class Server:
    def __init__(self, python: str, model: str, setup: Setup, reading: Reading):
        if field := next(filter(reading.flags.get, _UNREACHABLE), None):
            flag = f"--{field.replace('_', '-')}"
            raise PatchError(f"`compare` loads the server over plain HTTP. Leave out {flag}.")
        self.name, self.reading, self.timeout = setup.name, reading, float(SECONDS_TO_START)
        self.command = [python, "-m", "vllm.entrypoints.cli.main", "serve", model, *setup.flags]
        # Its log must show whether ours ran, and a folder named vllm must not stand in for it.
        self.environ = {**setup.environ, "VLLM_LOGGING_LEVEL": "INFO", "PYTHONSAFEPATH": "1"}
        self.secrets = Secrets([model, *setup.flags], setup.environ)
        self.secrets.learn(reading.flags)
        self._failure: PatchError | None = None
        keys = reading.flags.get("api_key") or [setup.environ.get("VLLM_API_KEY", "")]
        usable = [key for key in keys if key == key.strip() and key.isprintable()]
        if not usable:
            raise PatchError(
                "The API key holds a line break or ends in a space, so no client can send it. "
                "Remove that from the key."
            )
        self.headers = {"Authorization": f"Bearer {usable[0]}"} if usable[0] else {}

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        with socket.create_server((HOST, 0)) as free:
            port = free.getsockname()[1]
        self.url = f"http://{HOST}:{port}"
        command = [*self.command, "--host", HOST, "--port", str(port)]
        # The log may hold secrets. Without a name, it goes with us however we end.
        with (
            tempfile.TemporaryFile() as self._log,
            process.running(command, self.environ, self._log) as self.process,
        ):
            yield

    def _read_log(self) -> str:
        """Without moving the position at which the server writes."""
        file = self._log.fileno()
        return os.pread(file, os.fstat(file).st_size, 0).decode(errors="replace")

    def failure(self, what: str) -> PatchError:
        """With the end of the first error in its log, from which any later one only follows."""
        self._failure = self._failure or self._explain(what)  # every user notices a crash
        return self._failure

    def _explain(self, what: str) -> PatchError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)  # it may be writing that error
        log = self.secrets.hide(self._read_log())
        kept = process.keep_log(self.name, log)
        lines = log.splitlines()
        places = [place for place, line in enumerate(lines) if " ERROR " in line]
        source = places and lines[places[0]].partition(" ERROR ")[0]  # names the process
        first = [lines[place] for place in places if lines[place].startswith(source or "")]
        last = lines[-3:] if self.process.poll() is None else lines  # a live one's say little
        shown = [line[:400] for line in (first or last)[-_SHOWN_LINES:]]
        said = f"The {self.name} server {self.secrets.hide(what)}. Its log is kept as {kept}:"
        return PatchError("\n".join([said, *shown]))

    def our_lines(self) -> list[str]:
        return [*map(self.secrets.hide, dict.fromkeys(_OUR_LINE.findall(self._read_log())))]


def servers_for(python: str, model: str, wanted: Sequence[Setup]) -> list[Server]:
    pairs = zip(wanted, setups.read(python, model, wanted), strict=True)
    return [Server(python, model, setup, reading) for setup, reading in pairs]
