"""Runs one of gpu_commands.py in the server's Python, and installs nothing there."""

import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import rich

from . import gpu_commands
from .install import private

_START = """
import json, sys
_, links, command, options = sys.argv
sys.path[:] = [links, *filter(None, sys.path)]
from gdn_patch import errors, gpu_commands
errors.print_any_text()
sys.exit(gpu_commands.run(command, json.loads(options)))
"""


def run(python: str, command: str, options: dict[str, Any]) -> int:
    """Return the exit code."""
    if python == sys.executable:
        return gpu_commands.run(command, options)
    # Not our whole site-packages, which could lend that Python a torch or a host.
    with tempfile.TemporaryDirectory() as links:
        for package in (Path(__file__).parent, private.kernels_folder(), Path(rich.__path__[0])):
            Path(links, package.name).symlink_to(package.absolute())
        child = subprocess.Popen([python, "-c", _START, links, command, json.dumps(options)])
        while child.returncode is None:
            with contextlib.suppress(KeyboardInterrupt):  # the child got it too, and winds up
                child.wait()
    return child.returncode if child.returncode >= 0 else 128 - child.returncode
