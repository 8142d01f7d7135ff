"""`status MODEL`: asks the applied patch, in the server's Python, what it would run."""

import json
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..features import REPORT
from ..hosts import vllm
from ..verdicts import Verdict, warnings_in
from .locate import Environment
from .status import State, Status, if_strict

_START = f"""
import sys
sys.path[:] = filter(None, sys.path)
from {vllm.VLLM.private_package}.gdn_patch.server.vllm import forecast
forecast.main(*sys.argv[1:])
"""
_CAVEAT = (
    "At start-up, the GPU has the last word: a feature goes off if its kernels do not compile, "
    "or if memory is short."
)


def _ask(python: str, command_line: Sequence[str], environ: Mapping[str, str]) -> dict:
    with tempfile.TemporaryDirectory(prefix="gdn-decode-") as folder:
        result = Path(folder, "forecast.json")
        command = [python, "-c", _START, str(result), *command_line]
        done = subprocess.run(
            command, env=environ, capture_output=True, text=True, errors="replace"
        )
        if not result.exists():  # as when vLLM's parser exits
            return {"error": done.stderr.strip().rpartition("\n")[2] or "it ended without a word"}
        return json.loads(result.read_bytes())


def add_features(
    found: Status, environment: Environment, command_line: Sequence[str], environ: Mapping[str, str]
) -> None:
    if found.state is not State.PATCHED:
        return
    if REPORT.name not in found.replaced:
        found.notes.append(
            f"The features for a model are known only where the {REPORT.name} is replaced."
        )
        return
    answer = _ask(environment.python, command_line, environ)
    if "error" in answer:
        found.obstacles.append(f"With this model and these flags: {answer['error']}")
    else:
        found.features = {name: Verdict(*fields) for name, fields in answer["features"].items()}
        found.obstacles += if_strict(environ, answer["warnings"] + warnings_in(found.features))
        found.notes.insert(0, _CAVEAT)
    if found.obstacles:
        found.state = State.BLOCKED
