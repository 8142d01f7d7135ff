"""Merged streams: a frontend that has fallen behind the engine catches up, and admits requests.

vLLM merges a request's waiting tokens into one piece of its stream. But after every 128 outputs it
lets the streams send, so in larger batches nothing merges, and the backlog grows without end.

A new request also needs many turns of the event loop to reach the engine. If all streams send in
every other turn, it waits for them as often.
"""

import asyncio
import os
from types import ModuleType
from typing import Any

from ....features import MERGED_STREAMS
from ....hosts.vllm.names import NEXT_OUTPUTS, OUTPUT_HANDLER, OUTPUTS_AT_ONCE
from ... import patching
from ...fallback import attempt
from ...patching import Function
from .. import host

FREE_TURNS = 32  # between two rounds of sending. An idle one takes some microseconds.


async def _next_outputs(stock: Function) -> Any:
    loop, turns = asyncio.get_running_loop(), 0

    def count() -> None:
        nonlocal turns
        turns += 1
        if turns < FREE_TURNS:
            loop.call_soon(count)

    counting = loop.call_soon(count)
    outputs = await stock()
    counting.cancel()
    while 0 < turns < FREE_TURNS:  # at 0 these were a backlog, which must merge with the last ones
        await asyncio.sleep(0)
    return outputs


def _prepare(engine: Any) -> int | None:
    """Gives how many outputs the handler should take at once, unless that stays as it is."""
    config, variables = engine.vllm_config, host.module("frontend").envs
    if engine.output_handler is not None or not host.is_served(config):
        return None
    patching.replace_on(engine.engine_core, NEXT_OUTPUTS, _next_outputs)
    if OUTPUTS_AT_ONCE in os.environ:
        return None
    return max(getattr(variables, OUTPUTS_AT_ONCE), config.scheduler_config.max_num_seqs)


def _start_handler(stock: Function, engine: Any, *others: Any, **named: Any) -> None:
    if not (most := attempt(MERGED_STREAMS, _prepare, engine)):
        return stock(engine, *others, **named)
    variables = vars(host.module("frontend").envs)
    variables[OUTPUTS_AT_ONCE] = most  # the handler reads it once, as it starts
    try:
        return stock(engine, *others, **named)
    finally:
        del variables[OUTPUTS_AT_ONCE]


def install(frontend: ModuleType) -> None:
    patching.replace(patching.class_with(frontend, OUTPUT_HANDLER), OUTPUT_HANDLER, _start_handler)
