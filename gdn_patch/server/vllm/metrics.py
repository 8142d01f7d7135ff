"""The start-up block's facts in `/metrics`. Each worker keeps a file, which a scrape reads."""

import atexit
import contextlib
import functools
import importlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from ... import __version__
from ...features import METRICS
from ...hosts.vllm import names
from ...verdicts import Verdict
from .. import patching
from ..fallback import attempt
from ..patching import Function
from . import host

FOLDER = "_GDN_DECODE_REPORTS"  # a variable, which all of a server's processes inherit
_FORMAT = 1


def publish(verdicts: Mapping[str, Verdict], fallbacks: int) -> None:
    if folder := os.environ.get(FOLDER):
        features = [[name, verdict.state, verdict.why] for name, verdict in verdicts.items()]
        report = {"format": _FORMAT, "features": features, "fallbacks": fallbacks}
        with contextlib.suppress(OSError):  # a full disk must not fail a request
            draft = Path(folder, f"{os.getpid()}.draft")
            draft.write_text(json.dumps(report))
            draft.replace(draft.with_suffix(".json"))


class _Collector:
    def collect(self) -> Iterator[Any]:
        families = importlib.import_module("prometheus_client.core")
        files = Path(folder).glob("*.json") if (folder := os.environ.get(FOLDER)) else ()
        reports = [json.loads(file.read_bytes()) for file in files]
        labels = ["version", "feature", "state", "reason"]
        info = families.GaugeMetricFamily("gdn_decode_info", "What gdn-decode runs.", labels=labels)
        for feature in sorted({tuple(f) for report in reports for f in report["features"]}):
            info.add_metric([__version__, *feature], 1)
        yield info
        yield families.CounterMetricFamily(
            "gdn_decode_fallbacks",
            "Parts of gdn-decode that failed or left calls to vLLM, summed over the workers.",
            value=sum(report["fallbacks"] for report in reports),
        )


@functools.cache  # vLLM asks for the same registry again
def _register(registry: Any) -> None:
    registry.register(_Collector())


def _make_folder() -> None:
    if FOLDER not in os.environ:
        os.environ[FOLDER] = folder = tempfile.mkdtemp(prefix="gdn-decode-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)


def _read_flags(stock: Function, owner: type, args: Any) -> Any:
    attempt(METRICS, _make_folder)
    return stock(owner, args)


def _get_registry(stock: Function) -> Any:
    attempt(METRICS, _register, registry := stock())
    return registry


def install_in_arguments(arguments: ModuleType) -> None:
    """A server reads its arguments before it starts any other process."""
    patching.replace(getattr(arguments, names.ARGUMENTS[0]), "from_cli_args", _read_flags)


def install_in_frontend(_: ModuleType) -> None:
    patching.replace_everywhere(host.module("metrics"), names.REGISTRY, _get_registry)
