"""vLLM's own output handler, with a backlog of steps."""

import asyncio
import os
import sys
from types import SimpleNamespace as Bag
from unittest import mock

import pytest

from gdn_patch.hosts import vllm
from gdn_patch.server.seam import Loaded
from gdn_patch.server.vllm import streams
from support import stub_worker, stubs
from support.envs import edit

pytestmark = pytest.mark.download

USERS, STEPS = 256, 5
GDN = Bag(linear_num_value_heads=32)


async def turns_of_the_streams(engine_class, model):
    """Until the backlog is gone. In each turn, a stream sends all that it has as one piece."""
    backlog, processed = asyncio.Queue(), []
    for _ in range(STEPS):
        backlog.put_nowait(mock.Mock(outputs=[None] * USERS))

    def process(outputs, *_, **__):
        processed.extend(outputs)
        return Bag(request_outputs=[], reqs_to_abort=[])

    engine = mock.Mock(output_handler=None, logger_manager=None)
    engine.renderer.mm_processor_cache = None
    engine.vllm_config.scheduler_config.max_num_seqs = USERS
    engine.vllm_config.model_config.hf_text_config = model
    engine.engine_core.get_output_async = backlog.get
    engine.output_processor.process_outputs = process
    getattr(engine_class, vllm.OUTPUT_HANDLER)(engine)
    for turn in range(100):
        if len(processed) == USERS * STEPS:
            return turn
        await asyncio.sleep(0)


def test_a_backlog_merges_unless_the_user_chose_otherwise(env, monkeypatch):
    with stub_worker.among_stubs(env, monkeypatch):
        base = type("EngineClient", (), {})  # a stub's subclass would be no class of vLLM's
        monkeypatch.setitem(stubs.REAL, "EngineClient", base)
        sys.meta_path.insert(0, stubs.Finder("vllm.v1.metrics", "vllm.engine"))
        path = vllm.VLLM.source_path(env.package, stub_worker.ROW.modules["frontend"])
        edit(path, "import asyncio\n", "from __future__ import annotations\nimport asyncio\n")
        frontend = stub_worker.module("frontend")
        streams.attach(Loaded(vllm.VLLM, stub_worker.ROW, [], vars(frontend)))
        assert asyncio.run(turns_of_the_streams(frontend.AsyncLLM, GDN)) == 1
        assert asyncio.run(turns_of_the_streams(frontend.AsyncLLM, Bag())) > STEPS
        os.environ[vllm.OUTPUTS_AT_ONCE] = "128"
        assert asyncio.run(turns_of_the_streams(frontend.AsyncLLM, GDN)) > STEPS
