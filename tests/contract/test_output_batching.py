"""Merged streams: vLLM's own output handler, behind an engine that is faster than it."""

import asyncio
import itertools
import os
from unittest import mock

from vllm.v1.engine.async_llm import AsyncLLM

import gdn_patch
from gdn_patch.hosts.vllm.names import OUTPUTS_AT_ONCE
from gdn_patch.server.vllm.engine.output_batching import FREE_TURNS
from support import tiny

USERS, STEPS = 256, 5


def start_handler(config, next_outputs):
    """Gives the list of the outputs that it has processed."""
    processed = []

    def process(outputs, *_, **__):
        processed.extend(outputs)
        return mock.Mock(request_outputs=[], reqs_to_abort=[])

    engine = mock.Mock(output_handler=None, logger_manager=None, vllm_config=config)
    engine.renderer.mm_processor_cache = None
    engine.engine_core.get_output_async = next_outputs
    engine.output_processor.process_outputs = process
    AsyncLLM._run_output_handler(engine)
    return processed


async def turns_of_the_streams(config):
    """Until the backlog is gone. In each turn, a stream sends all that it has as one piece."""
    backlog = asyncio.Queue()
    for _ in range(STEPS):
        backlog.put_nowait(mock.Mock(outputs=[None] * USERS))
    processed = start_handler(config, backlog.get)
    for turn in range(100):
        if len(processed) == USERS * STEPS:
            return turn
        await asyncio.sleep(0)


def test_a_backlog_merges_unless_the_user_chose_otherwise():
    gdn_patch.patch()
    config = tiny.config(max_num_seqs=USERS, max_num_batched_tokens=USERS)
    assert asyncio.run(turns_of_the_streams(config)) == 1
    with mock.patch.object(config.model_config.hf_text_config, "model_type", "alice_ai"):
        assert asyncio.run(turns_of_the_streams(config)) > STEPS
    os.environ[OUTPUTS_AT_ONCE] = "128"
    assert asyncio.run(turns_of_the_streams(config)) > STEPS


async def steps_during(turns, config):
    """The steps that are sent while a request takes its turns. The next one is always ready."""
    steps = itertools.count()

    async def next_outputs():
        await asyncio.sleep(0)
        return mock.Mock(outputs=[next(steps)])

    processed = start_handler(config, next_outputs)
    for _ in range(turns):
        await asyncio.sleep(0)
    return list(processed)


def test_a_new_request_does_not_wait_for_the_streams_at_each_of_its_turns():
    config = tiny.config()
    assert len(asyncio.run(steps_during(20, config))) == 19
    gdn_patch.patch()
    assert asyncio.run(steps_during(20, config)) == []
    assert asyncio.run(steps_during(5 * FREE_TURNS + 20, config)) == [0, 1, 2, 3, 4]


def test_an_engine_that_is_slower_than_the_frontend_is_not_kept_waiting():
    async def processed_a_turn_later(config):
        arrived = asyncio.Queue()
        processed = start_handler(config, arrived.get)
        for _ in range(2 * FREE_TURNS):
            await asyncio.sleep(0)
        arrived.put_nowait(mock.Mock(outputs=["a token"]))
        await asyncio.sleep(0)
        return list(processed)

    gdn_patch.patch()
    assert asyncio.run(processed_a_turn_later(tiny.config())) == ["a token"]
