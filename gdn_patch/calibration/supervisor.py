"""Runs `tune.calibrate` in a child, so that a crash or a hang costs only the kernel at fault.

It needs no disk: the child's notes come through a pipe, among its other output.
"""

import contextlib
import json
import os
import queue
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from .. import KERNELS_PACKAGE, process, settings
from .needs import Need
from .results import Outcome

SECONDS_FOR_A_CHECK = 30  # of a kernel that is compiled. It takes about one.
LOCK = "\0gdn-decode calibration"  # an abstract socket: no file, and it goes when we die

_MARK = "gdn-decode's note: "
_START = """
import json, sys
sys.path[:] = json.loads(sys.argv[1])
from gdn_patch.tune import calibrate
calibrate.main(sys.argv[2])
"""

Json = dict[str, Any]


def note(**what: Any) -> None:
    """In the child."""
    os.write(1, f"\n{_MARK}{json.dumps(what)}\n".encode())  # at once, as others write there too


@contextlib.contextmanager
def our_turn(seconds: float, on_wait: Callable[[], object]) -> Iterator[bool]:
    """Whether it came in time. Two at once would spoil each other's timings."""
    deadline, has_waited = time.monotonic() + seconds, False
    with socket.socket(socket.AF_UNIX) as lock:
        while not (is_ours := _bind(lock)) and time.monotonic() < deadline:
            if not has_waited:
                on_wait()
            has_waited = True
            time.sleep(0.1)
        yield is_ours


def _bind(lock: socket.socket) -> bool:
    try:
        lock.bind(LOCK)
    except OSError:
        return False
    return True


class _Child:
    def __init__(self, output: int):
        self.notes: queue.Queue[Json] = queue.Queue()
        self.last_words = "it died"
        threading.Thread(target=self._read, args=(output,), daemon=True).start()

    def _read(self, output: int) -> None:
        with os.fdopen(output, errors="replace") as lines:
            for line in filter(str.strip, lines):
                if line.startswith(_MARK):
                    self.notes.put(json.loads(line.removeprefix(_MARK)))
                else:
                    self.last_words = line


@contextlib.contextmanager
def _started(job: Json) -> Iterator[Callable[[], Json]]:
    """Gives a function that waits a moment for the next note. At the end, the GPU is free again."""
    # In our private package, the child imports both of its packages under their plain names.
    private = [str(Path(__file__).parents[2])] * ("." in KERNELS_PACKAGE)
    paths = [*private, *(path for path in sys.path if path and isinstance(path, str))]
    command = [sys.executable, "-c", _START, json.dumps(paths), json.dumps(job)]
    environ = {**os.environ, settings.DISABLE: "1", settings.STRICT: "0"}
    ours, theirs = os.pipe()
    child = _Child(ours)
    with os.fdopen(theirs, "wb") as output, process.running(command, environ, output) as running:

        def next_note() -> Json:
            has_ended = running.poll() is not None
            try:
                return child.notes.get(timeout=0.2)
            except queue.Empty:
                return {"error": child.last_words} if has_ended else {}

        yield next_note


def _follow(
    next_note: Callable[[], Json], todo: list[Need], deadline: float
) -> Iterator[tuple[Need, Json]]:
    """Takes each from `todo` as it ends. It stops when the child is of no more use."""
    has_begun, patience = False, deadline
    while todo:
        found, now = next_note(), time.monotonic()
        has_begun |= "has_begun" in found
        if "is_checking" in found:
            patience = now + SECONDS_FOR_A_CHECK if found["is_checking"] else deadline
        if "result" in found:
            patience = deadline
            yield todo.pop(0), found["result"]
        elif "error" in found and has_begun:
            yield todo.pop(0), {"outcome": Outcome.CRASHED, "detail": found["error"]}
            return
        elif "error" in found:  # another child would fare no better
            while todo:
                yield todo.pop(0), {"outcome": Outcome.UNFINISHED, "detail": found["error"]}
        elif now > deadline:
            yield todo.pop(0), {"outcome": Outcome.UNFINISHED, "detail": "the time was up"}
            return
        elif now > patience:
            yield todo.pop(0), {"outcome": Outcome.HUNG}
            return


def run(
    needs: list[Need], seconds: float, about: Callable[[], Mapping[str, Any]]
) -> Iterator[tuple[Need, Json]]:
    """Each with the fields of its result, in order. `about` gives the rest of a child's job."""
    todo, deadline = list(needs), time.monotonic() + seconds
    while todo and time.monotonic() < deadline:
        wanted = [
            {"operation": x.operation, "variants": [k.kernel for k in x.keys], "chosen": x.chosen}
            for x in todo
        ]
        with _started({**about(), "needs": wanted}) as next_note:
            yield from _follow(next_note, todo, deadline)
