"""`qualify`, past its flags."""

import json
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from .. import settings
from ..errors import PatchError
from ..features import FEATURES, REPORT, Tier
from ..install import lending, qualifications
from ..install.compatibility import check_compatibility
from ..install.locate import Environment
from ..install.qualifications import Qualification
from ..privacy import Secrets
from . import judging, models, runs
from .judging import Outcome
from .runs import Run
from .scenarios import SCENARIOS

FORMAT = 1

Tell = Callable[[str], object]

_TIERS = {feature.name: feature.tier for feature in FEATURES}
_SMALL = ("--kv-cache-memory-bytes", "2G", "--gpu-memory-utilization", "0.05")
_MTP = ("--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": 3}))
# Speed is not the question here, so each feature runs wherever it can.
_EVERYWHERE = {settings.CALIBRATE: "0"} | dict.fromkeys(
    (
        *(settings.ATTENTION, settings.DEFERRED_WRITES, settings.LEAN_STEP),
        *(settings.MOE, settings.PROJECTIONS, settings.HEAD),
    ),
    "1",
)
_IN_ONE_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", settings.STRICT: "0"}
_NO_AUTOTUNING = {"VLLM_TRITON_FORCE_FIRST_CONFIG": "1"}  # of the prefill, which takes minutes


def flags_to_try(model: str | None, flags: Sequence[str]) -> list[list[str]]:
    return [list(flags)] if model or flags else [[], list(_MTP)]


def most_steps(model: str | None, flags: Sequence[str]) -> int:
    return 1 + len(flags_to_try(model, flags)) * 2 * (1 + len(SCENARIOS))


def _compare(
    command_line: Sequence[str], environ: Mapping[str, str], with_reviewed_tier: bool, tell: Tell
) -> tuple[Run, dict[str, Outcome], list[str]]:
    """Ours, how it did, and why an engine stopped."""
    environ = {**environ, settings.QUALIFYING: str(int(with_reviewed_tier))}
    ours = runs.run_engine(command_line, environ, None, lambda text: tell(f"patched: {text}"))
    answers = {name: found["answers"] for name, found in ours.scenarios.items()}
    environ = lending.switched(environ, patched=False)
    stock = runs.run_engine(command_line, environ, answers, lambda text: tell(f"stock: {text}"))
    if not stock.scenarios:
        raise PatchError(f"{stock.failure('stock')}. Check the model, the flags and free memory.")
    found = judging.outcomes(ours, stock)
    if not ours.todo:
        found["start"] = Outcome("differs", "only stock started")
    stops = [
        run.failure(name) for name, run in {"patched": ours, "stock": stock}.items() if run.error
    ]
    return ours, found, stops


def _has(outcomes: Mapping[str, Outcome], state: str) -> bool:
    return any(outcome.state == state for outcome in outcomes.values())


def _last(run: Run, what: str) -> set[str]:
    return {name for found in [*run.scenarios.values()][-1:] for name in found[what]}


def try_engine(
    command_line: Sequence[str], environ: Mapping[str, str], tell: Tell
) -> dict[str, Any]:
    """A mismatch is laid to the reviewed tier, unless it is still there without that."""
    ours, outcomes, notes = _compare(command_line, environ, True, tell)
    used, state = _last(ours, "used"), "untested" if _has(outcomes, "untested") else "passed"
    verdicts = dict.fromkeys(used, state)
    if _has(outcomes, "differs"):
        again, without, stops = _compare(command_line, environ, False, tell)
        suspects = Tier.CHECKED if _has(without, "differs") else Tier.REVIEWED
        state = "untested" if suspects is Tier.CHECKED or _has(without, "untested") else "passed"
        verdicts = dict.fromkeys(used, "untested") | dict.fromkeys(_last(again, "used"), state)
        everything = used | _last(again, "used") if ours.scenarios else _TIERS
        verdicts |= {name: "failed" for name in everything if _TIERS[name] is suspects}
        notes += stops
    if withdrawn := _last(ours, "withdrawn"):  # those comparisons see more than the scenarios do
        doubted = (name for name in verdicts if _TIERS[name] is Tier.REVIEWED)
        verdicts |= dict.fromkeys(doubted, "failed") | dict.fromkeys(withdrawn, "failed")
    return {
        "engine": ours.engine,
        "passed": {"passed"} == {*verdicts.values()},
        "features": {feature.name: verdicts.get(feature.name, "unused") for feature in FEATURES},
        "scenarios": {name: outcome._asdict() for name, outcome in outcomes.items()},
        "notes": notes,
    }


def qualify(
    environment: Environment, model: str | None, flags: Sequence[str], tell: Tell
) -> dict[str, Any]:
    installed, file = environment.require_host(), qualifications.path(os.environ)
    if REPORT.name not in check_compatibility(installed).accepted:
        raise PatchError(
            f"`qualify` learns what ran from the {REPORT.name}, which {installed} does not get. "
            "`status` says why, and what to install."
        )
    qualifications.save(file, [])  # now, so that a file that is not writable costs no time
    lending.require_this_build(installed)
    identity, tried = qualifications.identity(installed), flags_to_try(model, flags)
    given = _EVERYWHERE | _NO_AUTOTUNING | os.environ | _IN_ONE_PROCESS | {settings.QUALIFYING: "1"}
    with (
        tempfile.TemporaryDirectory(prefix="gdn-decode-") as folder,
        lending.with_us(environment, given) as environ,
        ThreadPool(len(tried)) as pool,  # unlike an executor, it lets Ctrl-C end us at once
    ):
        tell("Reading the model" if model else "Making a model")
        start = (
            [model]
            if model
            else [str(models.as_published(Path(folder), **models.AS_THE_4B)), *_SMALL]
        )

        def attempt(more: Sequence[str]) -> dict[str, Any]:
            label = "With drafts, " * (more == [*_MTP])
            found = try_engine([*start, *more], environ, lambda text: tell(label + text))
            return {"flags": Secrets(more, environ).shown(more), **found}

        engines = list(pool.imap(attempt, tried))

    def having(found: Mapping[str, Any], verdict: str) -> list[str]:
        return [name for name, given in found["features"].items() if given == verdict]

    results = [
        Qualification(
            installed.version,
            *identity,
            x["engine"] or {},
            having(x, "passed"),
            having(x, "failed"),
        )
        for x in engines
    ]
    qualifications.save(file, results)
    return {
        "format": FORMAT,
        "host": str(installed),
        "model": model and Secrets([model], os.environ).hide(model),
        "passed": all(engine["passed"] for engine in engines),
        "stored": str(file),
        "engines": engines,
    }
