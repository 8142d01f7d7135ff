"""Runs one of host_commands.py in the server's Python, and installs nothing there."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import rich

from . import host_commands
from .install import private

_START = """
import json, sys
_, links, lifeline, command, options = sys.argv
sys.path[:] = [links, *filter(None, sys.path)]
from gdn_patch import errors, handover
errors.print_any_text()
sys.exit(handover.run_for_parent(int(lifeline), command, json.loads(options)))
"""


def _unwind(number: int, _: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # a second one would cut the clearing up short
    raise SystemExit(128 + number)


@contextlib.contextmanager
def _clearing_up_when_ended() -> Iterator[None]:
    """Python's default would leave temporary files behind."""
    endings = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    for number in endings:
        signal.signal(number, _unwind)
    try:
        yield
    finally:
        for number in endings:
            signal.signal(number, signal.SIG_DFL)


def run_for_parent(lifeline: int, command: str, options: dict[str, Any]) -> int:
    """The pipe `lifeline` closes when the parent ends, even if that is killed."""

    def watch() -> None:
        os.read(lifeline, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, lambda *_: None)  # a terminal's comes through the parent too
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    threading.Thread(target=watch, daemon=True).start()
    return run(sys.executable, command, options)


def _in_child(python: str, links: str, command: str, options: dict[str, Any]) -> int:
    theirs, ours = os.pipe()
    os.set_inheritable(theirs, True)
    arguments = [links, str(theirs), command, json.dumps(options)]
    # A file of prompts may be one of our descriptors, as with a shell's <(...).
    with subprocess.Popen([python, "-c", _START, *arguments], close_fds=False) as child:
        try:
            while child.returncode is None:
                try:
                    child.wait()
                except KeyboardInterrupt:
                    child.send_signal(signal.SIGINT)
        finally:
            os.close(ours)
            os.close(theirs)
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def run(python: str, command: str, options: dict[str, Any]) -> int:
    """Return the exit code."""
    with _clearing_up_when_ended():
        if python == sys.executable:
            return host_commands.run(command, options)
        # Not our whole site-packages, which could lend that Python a torch or a host.
        with tempfile.TemporaryDirectory() as links:
            for package in Path(__file__).parent, private.kernels_folder(), Path(rich.__path__[0]):
                Path(links, package.name).symlink_to(package.absolute())
            return _in_child(python, links, command, options)
