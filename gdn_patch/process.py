"""A process that ends with this one, and takes its children along."""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

_SECONDS_TO_STOP = 20
# Its input closes when we end, even if we are killed.
_WATCHDOG = 'read -r _; kill -s KILL -- "-$0"'


@contextlib.contextmanager
def running(
    command: Sequence[str], environ: Mapping[str, str], output: IO[Any]
) -> Iterator["subprocess.Popen[bytes]"]:
    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
    process = subprocess.Popen(command, env=environ, start_new_session=True, **streams)
    watch = ["/bin/sh", "-c", _WATCHDOG, str(process.pid)]
    streams = {"stdin": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with process, subprocess.Popen(watch, start_new_session=True, **streams):
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGTERM)
                os.killpg(process.pid, signal.SIGCONT)  # in case it was stopped
                process.wait(_SECONDS_TO_STOP)


def keep_log(name: str, text: str) -> str:
    """Gives its path. The text must be free of secrets."""
    with tempfile.NamedTemporaryFile(
        prefix=f"gdn-decode-{name}-", suffix=".log", delete=False
    ) as copy:
        copy.write(text.encode())
    return copy.name
