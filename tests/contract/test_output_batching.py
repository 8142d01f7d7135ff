"""Merged streams: vLLM's own output handler, with a backlog of steps."""

import asyncio
import os
from unittest import mock

from vllm.v1.engine.async_llm import AsyncLLM

import gdn_patch
from gdn_patch.hosts.vllm.names import OUTPUTS_AT_ONCE
from support import tiny

USERS, STEPS = 256, 5


async def turns_of_the_streams(config):
    """Until the backlog is gone. In each turn, a stream sends all that it has as one piece."""
    backlog, processed = asyncio.Queue(), []
    for _ in range(STEPS):
        backlog.put_nowait(mock.Mock(outputs=[None] * USERS))

    def process(outputs, *_, **__):
        processed.extend(outputs)
        return mock.Mock(request_outputs=[], reqs_to_abort=[])

    engine = mock.Mock(output_handler=None, logger_manager=None, vllm_config=config)
    engine.renderer.mm_processor_cache = None
    engine.engine_core.get_output_async = backlog.get
    engine.output_processor.process_outputs = process
    AsyncLLM._run_output_handler(engine)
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
