"""Merged streams: a frontend that has fallen behind the engine catches up, also past 128 requests.

vLLM merges a request's waiting tokens into one piece of its stream. But after every 128 outputs it
lets the streams send, so in larger batches nothing merges, and the backlog grows without end.
"""

import os
from types import ModuleType
from typing import Any

from ....features import MERGED_STREAMS
from ....hosts.vllm.names import OUTPUT_HANDLER, OUTPUTS_AT_ONCE
from ... import patching
from ...fallback import attempt
from ...patching import Function
from .. import host


def _outputs_at_once(engine: Any) -> int | None:
    config, variables = engine.vllm_config, host.module("frontend").envs
    has_started = engine.output_handler is not None
    if has_started or OUTPUTS_AT_ONCE in os.environ or not host.is_served(config):
        return None
    return max(getattr(variables, OUTPUTS_AT_ONCE), config.scheduler_config.max_num_seqs)


def _start_handler(stock: Function, engine: Any, *others: Any, **named: Any) -> None:
    if not (most := attempt(MERGED_STREAMS, _outputs_at_once, engine)):
        return stock(engine, *others, **named)
    variables = vars(host.module("frontend").envs)
    variables[OUTPUTS_AT_ONCE] = most  # the handler reads it once, as it starts
    try:
        return stock(engine, *others, **named)
    finally:
        del variables[OUTPUTS_AT_ONCE]


def install(frontend: ModuleType) -> None:
    patching.replace(patching.class_with(frontend, OUTPUT_HANDLER), OUTPUT_HANDLER, _start_handler)
