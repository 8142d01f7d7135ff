"""The screened head in vLLM's runner."""

import os
import re
from unittest import mock

import pytest
import torch

import gdn_decode
from gdn_decode.schedule import Gpu
from gdn_patch.server.vllm import workers
from gdn_patch.server.vllm.head import building
from support import tiny
from support.driving import mtp, runner_of, worker_of
from support.head_scenarios import OURS, STOCKS, answer, compared
from support.tiny import Engine


@pytest.fixture(autouse=True)
def asked(monkeypatch):
    monkeypatch.setenv("GDN_DECODE_HEAD", "1")


def spy_on(name):
    own = getattr(gdn_decode.ScreenedHead, name)
    return mock.patch.object(gdn_decode.ScreenedHead, name, autospec=True, side_effect=own)


def test_it_draws_stocks_tokens_and_leaves_it_what_needs_all_logits(log):
    engine = Engine(async_scheduling=False, use_replayssm=False)
    assert re.search("screened head +on +it samples steps of up to 32 tokens: its copies", log())
    with compared(engine) as pairs:
        answer(engine, OURS, 5)
        assert len(pairs) >= 15 and all(ours == stock for ours, stock in pairs)
        pairs.clear()
        for kind in STOCKS:
            answer(engine, [kind], 2)
        assert not pairs

    runner = runner_of(engine)
    weight = runner.model.lm_head.weight
    changes = (
        lambda: engine.engine.collective_rpc("reload_weights"),
        lambda: runner.model.load_weights([]),
        lambda: setattr(weight, "data", -weight.data),
    )
    for change in changes:
        with spy_on("refresh") as refresh:
            change()
            answer(engine, [{}], 1)
        assert refresh.call_count == 1
    assert refresh.call_args.args[0].weight.data_ptr() == weight.data_ptr()
    assert "WARNING" not in log()


def test_it_picks_drafts_and_verifies_them_as_stock_does(log):
    engine = Engine(**mtp(2))
    assert re.search("screened head +on .* and picks drafts", log())
    with compared(engine) as pairs, spy_on("draft") as draft:
        answer(engine, OURS, 7)
    assert draft.called and all(ours == stock for ours, stock in pairs)
    assert {len(tokens) for (tokens, *_), _ in pairs} >= {1, 3}  # none of the drafts, and all
    assert "WARNING" not in log()


def test_a_made_up_rejection_of_the_only_allowed_token_keeps_that_token():
    engine = Engine(**mtp(1, rejection_sample_method="synthetic", synthetic_acceptance_length=1))
    only = OURS[1] | {"allowed_token_ids": [7]}
    with compared(engine) as pairs, mock.patch.object(gdn_decode.ScreenedHead, "draft") as draft:
        draft.side_effect = lambda x: torch.full([len(x)], 7)
        answer(engine, [only, OURS[1]], 4)
    assert pairs and all(ours == stock for ours, stock in pairs)
    assert [7] * 4 in [each["tokens"] for each in engine.outputs.values()]


def test_its_copies_come_out_of_a_measured_cache_only_if_the_context_still_fits():
    engine = Engine(enforce_eager=True)
    worker = worker_of(engine)
    engine.config.cache_config.kv_cache_memory_bytes = None
    least = workers.least_cache_bytes(engine.config, engine.block)
    cost = (1 << 30) - building.settle(worker, 1 << 30)
    assert cost > 256 << 20 and building.settle(worker, least + cost) == least
    assert building.settle(worker, least + cost - 1) == least + cost - 1


def test_settings_that_it_cannot_serve_leave_it_out():
    def why(**options):
        return building._unserved_setting(tiny.config(**options))

    tiny.gdn_patch.patch()
    assert why() is why(tensor_parallel_size=1) is None
    assert "LoRA" in why(enable_lora=True) and "16-bit" in why(dtype=torch.float32)
    assert building._picks_drafts(tiny.config(**mtp()))
    for own in ({"draft_lm_head_quantization": "fp8"}, {"draft_sample_method": "probabilistic"}):
        assert not building._picks_drafts(tiny.config(**mtp(**own)))

    del os.environ["GDN_DECODE_HEAD"]
    start = building.Start(config=tiny.config(), is_running=False)
    assert building.decide(start, gpu := Gpu("cuda", 89, 32, "new")).state == "off"
    assert [str(need) for need in building.needs(start, gpu)] == ["head"]
