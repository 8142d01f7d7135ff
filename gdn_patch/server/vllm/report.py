"""Each feature's verdict: for the block that a worker logs after its warm-up, and for `status`."""

import logging
from collections.abc import Sequence
from typing import Any

from ... import verdicts
from ...features import FEATURES, Feature
from ...own_kernels import Gpu, kernels
from ...verdicts import Verdict
from .. import function_named
from ..states import STATES
from . import facts, host, metrics

_STANDINGS = {
    "passed": "matched stock",
    "pending": "to be compared at first use",
    "failed": "withdrawn",
    "qualified": "passed `qualify`",
    "setting": "only settings and reports",
}


def decided(features: Sequence[Feature], start: facts.Start, gpu: Gpu | None) -> dict[str, Verdict]:
    return {
        feature.name: STATES.overruled(feature, verdict)
        for feature in features
        if feature.decide and (verdict := function_named(feature.decide)(start, gpu))
    }


def verdicts_for(engine: facts.Engine, gpu: Gpu | None) -> dict[str, Verdict]:
    """Raises ValueError if the server would refuse to start."""
    found = decided(FEATURES, engine, gpu)
    # A feature without a line of its own gets one when it lets us down.
    others = (STATES.fallbacks & STATES.withdrawn.keys()) - found.keys()
    return found | {name: Verdict("off", STATES.withdrawn[name]) for name in sorted(others)}


def log_block(worker: Any) -> None:
    if not (layers := host.layers_in(worker.vllm_config)):
        return
    engine, gpu = facts.of_engine(worker.vllm_config, layers), kernels.launch.gpu_of(worker.device)
    found = verdicts_for(engine, gpu)
    STATES.warnings += verdicts.warnings_in(found)
    if not worker.rank:
        if STATES.shortfall:
            STATES.log.warning("gdn-decode: %s", STATES.shortfall)
        STATES.log.info("%s runs with:", STATES.heading)
        for line, verdict in zip(verdicts.lines(found), found.values(), strict=True):
            level = logging.WARNING if verdict.warns else logging.INFO
            STATES.log.log(level, "gdn-decode | %s", line)
        for standing, heading in _STANDINGS.items():
            if some := [name for name, x in STATES.standings(found).items() if x == standing]:
                STATES.log.info("gdn-decode | unreviewed code, %s: %s", heading, ", ".join(some))
    STATES.on_change = lambda: metrics.publish(verdicts_for(engine, gpu))
    STATES.on_change()
