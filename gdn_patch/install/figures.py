"""For `status`: whether this machine's GPUs have measured schedules. Imports no torch."""

import importlib
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from .. import settings
from ..features import CALIBRATION
from . import private
from .locate import Installed

_TUNE = "run `tune MODEL` with the server's Python"


def _tuning() -> Any:
    """`gdn_decode.tuning` with every operation's variants, past the `__init__`s that need torch."""
    root = private.kernels_folder()

    def name_of(path: Path) -> str:
        return ".".join(["_gdn_decode_tables", *path.relative_to(root).parts])

    for folder in (init.parent for init in root.rglob("__init__.py")):
        name = name_of(folder)
        sys.modules.setdefault(name, ModuleType(name)).__path__ = [str(folder)]
    for schedules in root.rglob("schedules.py"):
        importlib.import_module(name_of(schedules.with_suffix("")))
    return importlib.import_module(name_of(root / "tuning"))


def gpus() -> list[str]:
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        names = subprocess.check_output(command, text=True, timeout=10, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.SubprocessError):
        return []
    return list(dict.fromkeys(names.strip().splitlines()))


def table_warning(environ: Mapping[str, str]) -> str | None:
    return _tuning().load(environ)[1]


def notes(installed: Installed, environ: Mapping[str, str]) -> list[str]:
    tuning, present = _tuning(), gpus()
    table, warning = tuning.load(environ)
    found = [warning] if warning else []
    for gpu in sorted({key.gpu for key in table}):
        entries = {key: entry for key, entry in table.items() if key.gpu == gpu}
        shapes = {str(key) for key in entries if key == key.main}
        which = f": {'; '.join(sorted(shapes))}" if shapes else ""
        found.append(f"{tuning.path(environ)} has schedules for the {gpu}{which}.")
        comparisons = (entry.hosts.get(installed.host.package) for entry in entries.values())
        if others := {c.version for c in comparisons if c} - {installed.version}:
            beside = f"{installed.host.title} {', '.join(sorted(others))}"
            found.append(f"They were timed beside {beside}. For this release, {_TUNE}.")
    shipped = sorted({key.gpu for key in tuning.shipped()})
    known = {*shipped, *(key.gpu for key in table)}
    remedy = _TUNE
    if CALIBRATION in installed.host.features and not settings.is_off(environ, settings.CALIBRATE):
        remedy = f"a server calibrates at its first start. For a wider search, {_TUNE}"
    unknown = (gpu for gpu in present if gpu not in known)
    found += [f"There are no figures for the {gpu}: {remedy}." for gpu in unknown]
    if not present and not table:
        found.append(f"On any GPU but the {' and the '.join(shipped)}, {remedy}.")
    return found
