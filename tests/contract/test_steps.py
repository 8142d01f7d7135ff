"""Steps without drafts, scored by transformers."""

import re
from collections import Counter
from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as home
from vllm.v1.worker import gpu_worker

import gdn_decode
import gdn_patch
from gdn_patch.server.core import deferring, prompts
from gdn_patch.server.core.rings import Rings
from gdn_patch.server.vllm import facts
from gdn_patch.server.vllm.engine import prefill_tables, step_reuse
from support import cache_audit, tiny
from support.driving import mtp
from support.tiny import RIGHT, SPOILT, Engine


def count_calls(*names):
    calls = Counter()
    for name in names:

        def spy(*arguments, name=name, kernel=getattr(gdn_decode, name), **named):  # noqa: B008
            calls[name, "z" in named] += 1
            return kernel(*arguments, **named)

        setattr(gdn_decode, name, spy)
    return calls


def hit_on_a_block_that_decoding_filled(engine):
    first = [engine.add(engine.prompt(engine.block - 5), 8, frequency_penalty=2) for _ in "ab"]
    engine.run()
    found = engine.outputs[first[0]]
    name = engine.add((found["prompt"] + found["tokens"])[: engine.block + 2], 3)
    engine.run()
    assert engine.outputs[name]["cached"] == engine.block
    return engine.worst_error()


def test_a_default_engine_answers_rightly_through_all_our_features(log):
    deferring.fewest_rows = lambda *_: 2
    engine, calls = Engine(), count_calls("decode_step", "deferred_step", "prefill_step")
    allocations = cache_audit.audit(engine.scheduler.kv_cache_manager)
    step_reuse.copy = repeats = mock.Mock(wraps=step_reuse.copy)
    engine.litter()
    for length, tokens in ((9, 22), (1, 9), (70, 9)):  # the batch grows and shrinks
        engine.add(engine.prompt(length), tokens)
        engine.run(3)
    engine.run()
    assert engine.worst_error() < RIGHT
    assert len(calls) == 5 and repeats.copy.call_count > 5 and allocations["skipped"] > 5

    engine.take_turns([(5, 5), (1, 3)], tokens=4)
    assert engine.worst_error() < RIGHT
    assert hit_on_a_block_that_decoding_filled(engine) < RIGHT
    with mock.patch.object(Rings, "fold"):
        assert hit_on_a_block_that_decoding_filled(engine) > SPOILT

    on = re.findall(r"\| (.*?)  +on ", log())
    assert on == ["packed decode", "fused step", "lean step", "deferred writes", "paged attention"]
    assert "WARNING" not in log()
    assert engine.layers[0].kv_cache[2].dtype is torch.float16
    assert facts.of_unbuilt_layer(engine.config) == facts.of_layer(engine.layers[0], engine.config)


def test_vllm_can_take_any_prompts_back_beside_deferred_rows():
    engine = Engine()
    prefill_tables.Later = postponed = mock.Mock(wraps=prefill_tables.Later)
    engine.add(engine.prompt(5), 9)
    engine.run(2)
    engine.add(engine.prompt(3), 3)
    with (
        mock.patch.object(prompts, "host_is_faster", return_value=True),
        mock.patch.object(home, "scatter_states", wraps=home.scatter_states) as stock,
    ):
        engine.run(2)
    assert stock.call_count == len(engine.layers) and postponed.called
    gdn_patch.unpatch()  # the rings stay ours
    engine.run()
    assert engine.worst_error() < RIGHT


@pytest.mark.parametrize("options", [{}, mtp()], ids=["plain", "drafts"])
def test_prompts_are_alone_until_another_request_decodes(options):
    engine = Engine(**options)
    for others_wait in (False, True):
        engine.add(engine.prompt(5), 20)
        with mock.patch.object(prompts, "host_is_faster", return_value=False) as choice:
            engine.run(3)
        assert {call.args[2] for call in choice.call_args_list} == {others_wait}


def test_the_warm_up_runs_vllms_prefill_and_attention_besides_ours():
    """vLLM sizes its cache by the memory that it takes, and forbids later compiles."""

    def serve_a_prompt(runner, execute_model, sample_tokens):
        runner._dummy_run(12, uniform_decode=False)

    calls = count_calls("prefill_step")
    gpu_worker.warmup_kernels, home.scatter_states = serve_a_prompt, mock.Mock()
    gpu_worker.kernel_warmup = mock.Mock()
    kernel_config = tiny.OPTIONS["kernel_config"] | {"enable_jit_warmup": True}
    engine = Engine(kernel_config=kernel_config)
    in_the_warm_up = home.scatter_states.call_count
    assert in_the_warm_up >= len(engine.layers) and calls["prefill_step", False] > in_the_warm_up
    engine.add(engine.prompt(5), 1)
    engine.run()
    assert home.scatter_states.call_count == in_the_warm_up


def test_a_plugin_that_would_see_the_cores_output_keeps_the_norm_separate(log):
    owner = home.QwenGatedDeltaNetAttention
    owner.forward = lambda *given, stock=owner.forward, **named: stock(*given, **named)
    engine, calls = Engine(use_replayssm=False), count_calls("decode_step")
    engine.add(engine.prompt(5), 3)
    engine.run()
    assert engine.worst_error() < RIGHT and list(calls) == [("decode_step", False)]
    assert "runs without fused norm: other code has replaced forward" in log()
