"""Merged streams: a frontend that has fallen behind the engine catches up, also past 128 requests.

vLLM merges a request's waiting tokens into one piece of its stream. But after every 128 outputs it
lets the streams send, so in larger batches nothing merges, and the backlog grows without end.
"""

import os
from types import ModuleType
from typing import Any

from ....hosts.vllm.names import OUTPUT_HANDLER, OUTPUTS_AT_ONCE
from ... import patching
from ...patching import Function
from .. import host


def _start_handler(stock: Function, engine: Any) -> None:
    config, variables = engine.vllm_config, host.module("frontend").envs
    has_started = engine.output_handler is not None
    if has_started or OUTPUTS_AT_ONCE in os.environ or not host.is_served(config):
        return stock(engine)
    most = max(getattr(variables, OUTPUTS_AT_ONCE), config.scheduler_config.max_num_seqs)
    vars(variables)[OUTPUTS_AT_ONCE] = most  # the handler reads it once, as it starts
    try:
        return stock(engine)
    finally:
        del vars(variables)[OUTPUTS_AT_ONCE]


def install(frontend: ModuleType) -> None:
    patching.replace(patching.class_with(frontend, OUTPUT_HANDLER), OUTPUT_HANDLER, _start_handler)
