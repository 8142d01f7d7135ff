"""Our projections in vLLM's decoder layers."""

import os
import re
from unittest import mock

import pytest
import torch

import gdn_decode
from gdn_decode.schedule import Gpu
from gdn_patch.server.vllm import decoder_layer, projections
from support import scoring, tiny, unseen
from support.driving import mtp
from support.tiny import RIGHT, Engine


@pytest.fixture(autouse=True)
def asked(monkeypatch):
    monkeypatch.setenv("GDN_DECODE_PROJECTIONS", "1")


def calls(engine, tokens):
    """Of `fused_linear`, while it answers one request."""
    with mock.patch.object(gdn_decode, "fused_linear", wraps=gdn_decode.fused_linear) as spy:
        engine.add(engine.prompt(20), tokens)
        engine.run()
    return spy.call_args_list


def launches(engine, tokens=3):
    """Of the kernel for few tokens."""
    return sum(not call.kwargs["batched"] for call in calls(engine, tokens))


def test_decode_steps_are_ours_until_a_layer_computes_something_else(log):
    engine = Engine(enforce_eager=True, async_scheduling=False, use_replayssm=False)
    assert re.search("projections +on +they take steps of up to 64 tokens", log())
    assert launches(engine) == 2 * 3 * 4  # steps after the prompt, layers, and launches
    first, second, attention = projections.SITES
    seen = []
    first.mlp.act_fn.register_forward_hook(lambda *_: seen.append(True))
    with mock.patch.object(gdn_decode, "decode_step", wraps=gdn_decode.decode_step) as step:
        assert launches(engine, 2) == 2 * 4 and len(seen) == 2
    assert [call.kwargs["prefetch_state"] for call in step.call_args_list] == [False, True]

    stock = torch.nn.Module.__call__
    linear = second.linear_attn.out_proj
    changes = {
        "bias": (linear, "bias", torch.nn.Parameter(torch.zeros(len(linear.weight)))),
        "offloaded": (linear.weight, "_vllm_is_uva_offloaded", True),
        "replaced": (linear, "forward", lambda x: stock(linear, x)),
        "WithLoRA": (linear, "__class__", type("WithLoRA", (type(linear),), {})),
        "Awq": (linear, "quant_method", type("AwqMethod", (), {})()),
        "layer_scale": (second, "layer_scale", True),
    }
    for word, (owner, name, value) in changes.items():
        before = getattr(owner, name, None)
        setattr(owner, name, value)
        with pytest.raises(decoder_layer.UnreadableError, match=word):
            decoder_layer.read(second, ())
        delattr(owner, name) if name == "forward" else setattr(owner, name, before)

    for weight in attention.parameters():  # as a reload may, into new memory
        old, weight.data = weight.data, weight.data.clone()
        old.fill_(torch.nan)
    assert launches(engine, 2) == 2 * 4
    assert engine.worst_error() < RIGHT


def test_a_step_of_many_tokens_takes_the_batched_kernel():
    engine = Engine(enforce_eager=True, async_scheduling=False)
    ways = {(len(call.args[0]), call.kwargs["batched"]) for call in calls(engine, 2)}
    assert ways == {(20, True), (1, False)} and engine.worst_error() < RIGHT


@pytest.mark.skipif(tiny.RELEASE != "0.36", reason="one release shows it")
@pytest.mark.parametrize("is_changed", [False, True])
def test_on_unreviewed_code_they_run_only_if_they_match(log, is_changed):
    unseen.hold_out()
    if is_changed:
        unseen.plant("shared expert", "self.down_proj(out)", "self.down_proj(-out)")
    engine = Engine(enforce_eager=True)
    kernels = {call.kwargs["batched"] for call in calls(engine, 2)}
    assert kernels == (set() if is_changed else {False, True})
    assert ("runs without projections: it differs" in log()) == is_changed


@pytest.mark.skipif(tiny.RELEASE != "0.36", reason="one release shows it")
def test_qwen3_next_and_its_drafter_leave_the_compiler_in_small_graphs(log, tmp_path):
    torch.cuda.is_available = bool  # or the compiler would ask the driver
    sizes = tiny.SIZES | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    model = scoring.make_model(str(tmp_path), True, 0.7, torch.float16, **sizes)
    compiled = tiny.OPTIONS["compilation_config"] | {"mode": 2, "backend": "eager"}
    engine = Engine(model, compilation_config=compiled, async_scheduling=False, **mtp(1))
    assert re.search("projections +on +they take steps of up to 64 tokens", log())
    with mock.patch.object(gdn_decode, "verify_tokens", wraps=gdn_decode.verify_tokens) as verify:
        assert launches(engine, 6) == 3 * 4 * 2  # steps, layers with the drafter's, and launches
    assert {"conv_state" in call.kwargs for call in verify.call_args_list} == {True}
    assert max(engine.tokens_at_once[2:]) and "WARNING" not in log()

    next(iter(projections.SITES)).post_attention_layernorm.register_forward_hook(lambda *_: None)
    assert launches(engine, 2) == 2  # the drafter's alone
    assert engine.worst_error() < RIGHT

    del os.environ["GDN_DECODE_PROJECTIONS"]
    nvidia, amd = Gpu("cuda", 90, 32), Gpu("hip", "gfx942", 64)
    assert not isinstance(projections._shape(engine.config, nvidia), str)
    assert "on NVIDIA" in projections._shape(engine.config, amd)
