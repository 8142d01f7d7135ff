"""When a worker has warmed up, it logs what it runs, and refuses to go on if it is strict."""

import logging
import os
import sys
from typing import Any

from ... import board
from ...board import BOARD, Verdict
from ...hosts import vllm
from .. import rebind
from ..fallback import or_stock
from ..rebind import Function
from ..routing import kernels
from ..seam import Loaded
from . import features, metrics
from .layer import layers_in


def _report(loaded: Loaded, worker: Any) -> None:
    if not (layers := layers_in(worker.vllm_config)):
        return
    layer, gpu = layers[0], kernels.launch.gpu_of(worker.device)

    def verdicts() -> dict[str, Verdict]:
        found = features.verdicts(layer, loaded, gpu)
        lesser = (BOARD.fallbacks & BOARD.withdrawn.keys()) - found.keys()
        return found | {name: Verdict("off", BOARD.withdrawn[name]) for name in sorted(lesser)}

    found = verdicts()
    BOARD.warnings += board.warnings_in(found)
    if not worker.rank:
        log = logging.getLogger(vllm.VLLM.logger_name)
        log.info("%s runs with:", BOARD.heading)
        for line, verdict in zip(board.lines(found), found.values(), strict=True):
            log.log(logging.WARNING if verdict.warns else logging.INFO, "gdn-decode | %s", line)
    BOARD.on_change = lambda: metrics.publish(verdicts(), len(BOARD.fallbacks))
    BOARD.on_change()


def layer_init(loaded: Loaded, stock: Function) -> Function:
    report = or_stock(vllm.VLLM, vllm.REPORT, _report, lambda *_: None)

    def reporting(warm_up: Function) -> Function:
        def call(worker: Any, *arguments: Any, **named: Any) -> Any:
            result = warm_up(worker, *arguments, **named)
            BOARD.gathering = False
            report(loaded, worker)
            board.refuse_if_strict(os.environ, BOARD.warnings)
            return result

        return call

    def init(layer: Any, *arguments: Any, **named: Any) -> None:
        if module := sys.modules.get(loaded.row.modules["worker"]):
            owner = rebind.class_with(vars(module), vllm.WARM_UP)
            rebind.method(vars(module), owner, vllm.WARM_UP, reporting)
            BOARD.gathering = True
        stock(layer, *arguments, **named)

    return init
