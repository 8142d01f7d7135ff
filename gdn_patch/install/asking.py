"""Puts a question about a model and its flags to code that needs the server's Python."""

import json
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import vllm_config

SECONDS = 600  # it takes half a minute, unless the Hub or a disk hangs

# A folder named vllm in the current one must not stand in for the package.
_PRELUDE = "import sys\nsys.path[:] = filter(None, sys.path)\n"


def ask(
    python: str, program: str, command_line: Sequence[str], environ: Mapping[str, str]
) -> dict[str, Any]:
    """The program writes JSON to its first argument. A failure's text is under "error"."""
    with tempfile.TemporaryDirectory(prefix="gdn-decode-") as folder:
        result = Path(folder, "answer.json")
        command = [python, "-B", "-c", _PRELUDE + program, str(result), *command_line]
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "capture_output": True}
        try:
            done = subprocess.run(command, env=environ, timeout=SECONDS, **streams)
        except subprocess.TimeoutExpired:
            return {"error": f"vLLM did not read the model in {SECONDS} s. Can it reach the files?"}
        if result.exists():
            return json.loads(result.read_bytes())
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return {"error": last_line or "it ended without a word"}  # as when vLLM's parser exits


def ask_vllm(
    python: str, question: str, command_line: Sequence[str], environ: Mapping[str, str]
) -> dict[str, Any]:
    """`question` names a function of vllm_config.py."""
    program = f"import runpy\nrunpy.run_path({vllm_config.__file__!a}, run_name='__main__')"
    return ask(python, program, [question, *command_line], environ)
