"""The start-up block's facts in `/metrics`. Workers append them to a file, which a scrape reads.

The file lies in the first process's memory, so that nothing can clean it away or leave it behind.
"""

import contextlib
import functools
import importlib
import json
import os
import uuid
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
from ..states import STATES
from . import host

_FILE = "_GDN_DECODE_REPORTS"  # a variable, which all of a server's processes inherit


def make_file() -> None:
    if not _file():
        descriptor = os.memfd_create(name := f"gdn-decode-{uuid.uuid4().hex}")
        os.environ[_FILE] = f"/proc/{os.getpid()}/fd/{descriptor} {name}"


def _file() -> Path | None:
    """On another node, or once its owner has ended, that path may lead to any other file."""
    path, _, name = os.environ.get(_FILE, "").partition(" ")
    with contextlib.suppress(OSError):
        return Path(path) if name and name in str(Path(path).readlink()) else None
    return None


def publish(verdicts: Mapping[str, Verdict]) -> None:
    if file := _file():
        asked_in_vain = {name for name, verdict in verdicts.items() if verdict.warns}
        report = {
            "worker": os.getpid(),
            "features": [[name, found.state, found.reason] for name, found in verdicts.items()],
            "fallbacks": len(STATES.fallbacks),
            "lost": sorted(STATES.locked_out | STATES.fallbacks | asked_in_vain),
            "unreviewed": STATES.standings(verdicts),
            "in use": STATES.in_use(verdicts),
        }
        with contextlib.suppress(OSError), file.open("ab", buffering=0) as appended:
            appended.write(f"{json.dumps(report)}\n".encode())


def latest_reports() -> list[dict[str, Any]]:
    """One for each worker."""
    *whole_lines, _ = (file.read_bytes() if (file := _file()) else b"").split(b"\n")
    return list({report["worker"]: report for report in map(json.loads, whole_lines)}.values())


class _Collector:
    def collect(self) -> Iterator[Any]:
        families, reports = importlib.import_module("prometheus_client.core"), latest_reports()
        labels = ["version", "feature", "state", "reason"]
        info = families.GaugeMetricFamily("gdn_decode_info", "What gdn-decode runs.", labels=labels)
        for feature in sorted({tuple(f) for report in reports for f in report["features"]}):
            info.add_metric([__version__, *feature], 1)
        yield info
        unreviewed = families.GaugeMetricFamily(
            "gdn_decode_unreviewed",
            "Features on code of vLLM's that gdn-decode has not reviewed.",
            labels=["feature", "standing"],
        )
        for labelled in sorted({pair for r in reports for pair in r["unreviewed"].items()}):
            unreviewed.add_metric(labelled, 1)
        yield unreviewed
        yield families.CounterMetricFamily(
            "gdn_decode_fallbacks",
            "Parts of gdn-decode that failed or left calls to vLLM, summed over the workers.",
            value=sum(report["fallbacks"] for report in reports),
        )
        yield families.GaugeMetricFamily(
            "gdn_decode_lost_features",
            "Features that do not match this vLLM, have failed, or were asked for in vain.",
            value=len({name for report in reports for name in report["lost"]}),
        )


@functools.cache  # vLLM asks for the same registry again
def _register(registry: Any) -> None:
    registry.register(_Collector())


def _read_flags(stock: Function, *arguments: Any, **named: Any) -> Any:
    attempt(METRICS, make_file)
    return stock(*arguments, **named)


def _get_registry(stock: Function, *arguments: Any, **named: Any) -> Any:
    attempt(METRICS, _register, registry := stock(*arguments, **named))
    return registry


def install_in_arguments(arguments: ModuleType) -> None:
    """A server reads its arguments before it starts any other process."""
    patching.replace(getattr(arguments, names.ARGUMENTS[0]), "from_cli_args", _read_flags)


def install_in_frontend(_: ModuleType) -> None:
    patching.replace_everywhere(host.module("metrics"), names.REGISTRY, _get_registry)
