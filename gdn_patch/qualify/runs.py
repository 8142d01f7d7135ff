"""Starts one engine's process, follows it, and gathers its notes."""

import contextlib
import json
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import process
from ..privacy import Secrets

SECONDS_FOR_A_STAGE = 1800  # the first may load and compile a large model

_START = """
import json, sys
sys.path[:] = dict.fromkeys(filter(None, sys.path + json.loads(sys.argv[1])))
from gdn_patch.qualify import engine
engine.main(sys.argv[2])
"""


@dataclass
class Run:
    """What `engine.work` has noted."""

    todo: list[str] = field(default_factory=list)
    engine: dict[str, str] | None = None  # what a pass would hold for
    rounding: float = 0  # the step of the model's dtype, at 1
    scenarios: dict[str, dict[str, Any]] = field(default_factory=dict)  # those that ended
    scores: dict[str, list[float]] = field(default_factory=dict)
    stage: str = "start"
    error: str | None = None
    has_ended: bool = False
    log: str = ""

    def take(self, note: dict[str, Any]) -> None:
        if "ran" in note:
            self.scenarios[note["ran"]] = note
        else:
            vars(self).update(note)

    def failure(self, name: str) -> str:
        """Keeps its log."""
        kept, stage = process.keep_log(name, self.log), self.stage.replace("_", " ")
        return f"The {name} engine failed at `{stage}`: {self.error}. Its log is kept as {kept}"


def _follow(
    run: Run, notes: Path, has_exited: Callable[[], bool], tell: Callable[[str], object]
) -> None:
    seen, deadline = 0, time.monotonic() + SECONDS_FOR_A_STAGE
    while not run.has_ended:
        is_gone = has_exited()
        with notes.open("rb") as file:
            file.seek(seen)
            *lines, _ = file.read().split(b"\n")
        for line in lines:
            run.take(note := json.loads(line))
            seen, deadline = seen + len(line) + 1, time.monotonic() + SECONDS_FOR_A_STAGE
            if "stage" in note:
                tell(run.stage.replace("_", " "))
        if not run.has_ended and (is_gone or time.monotonic() > deadline):
            run.error = "it died" if is_gone else f"it froze for {SECONDS_FOR_A_STAGE} s"
            return
        time.sleep(0.1)


def run_engine(
    command_line: Sequence[str],
    environ: Mapping[str, str],
    others: Mapping[str, Any] | None,
    tell: Callable[[str], object],
) -> Run:
    run, secrets = Run(), Secrets(command_line, environ)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gdn-decode-")))
        log = stack.enter_context(tempfile.TemporaryFile())
        job, notes = folder / "job.json", folder / "notes"
        notes.touch()
        job.write_text(
            json.dumps({"command_line": command_line, "others": others, "notes": str(notes)})
        )
        command = [sys.executable, "-c", _START, json.dumps(sys.path), str(job)]
        tell("starting")
        with process.running(command, environ, log) as child:
            _follow(run, notes, lambda: child.poll() is not None, tell)
        log.seek(0)
        run.log = secrets.hide(log.read().decode(errors="replace"))
    run.error = run.error and secrets.hide(run.error)[:400]
    return run
