"""For `status`: whether this machine's GPUs have measured schedules. Imports no torch."""

import importlib.util
import subprocess
from collections.abc import Mapping
from typing import Any

from . import private
from .locate import Installed

_TUNE = "run `tune MODEL` with the server's Python"


def _tuning() -> Any:
    spec: Any = importlib.util.spec_from_file_location("_", private.kernels_folder() / "tuning.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _gpus() -> list[str]:
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        names = subprocess.check_output(command, text=True, timeout=10, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.SubprocessError):
        return []
    return list(dict.fromkeys(names.strip().splitlines()))


def notes(installed: Installed, environ: Mapping[str, str]) -> list[str]:
    tuning, gpus = _tuning(), _gpus()
    table, warning = tuning.load(environ)
    found = [warning] if warning else []
    for gpu in sorted({key.gpu for key in table}):
        entries = {key: entry for key, entry in table.items() if key.gpu == gpu}
        shapes = {
            f"{k.H},{k.HV} heads with {k.state} state" for k in entries if k.kernel == "packed"
        }
        which = f": {'; '.join(sorted(shapes))}" if shapes else ""
        found.append(f"{tuning.path(environ)} has schedules for the {gpu}{which}.")
        contests = (entry.hosts.get(installed.host.package) for entry in entries.values())
        if others := {contest.version for contest in contests if contest} - {installed.version}:
            beside = f"{installed.host.title} {', '.join(sorted(others))}"
            found.append(f"They were timed beside {beside}. For this release, {_TUNE}.")
    shipped = sorted({key.gpu for key in tuning.shipped()})
    known = {*shipped, *(key.gpu for key in table)}
    found += [f"There are no figures for the {gpu}: {_TUNE}." for gpu in gpus if gpu not in known]
    if not gpus and not table:
        found.append(f"On any GPU but the {' and the '.join(shipped)}, {_TUNE}.")
    return found
