"""Which batches our experts take. test_real_vllm.py has them behind vLLM's layers."""

import math
import os
from types import SimpleNamespace as Bag
from unittest import mock

import pytest
import torch

from gdn_decode import tuning
from gdn_decode.moe.schedules import EXPERTS, Shape
from gdn_decode.schedule import H100, Gpu
from gdn_patch.hosts import vllm
from gdn_patch.server.vllm import moe_choice, served
from gdn_patch.server.vllm.moe_choice import DECISION, NEVER, Decision
from gdn_patch.server.vllm.moe_layer import Site
from support import stub_worker

SWITCH, HOPPER, SPARK = "GDN_DECODE_MOE", Gpu("cuda", 90, 32, H100), Gpu("cuda", 121, 32, "GB10")
QWEN = Site(Shape(256, 8, 2048, 512, 512, torch.float8_e4m3fn), vllm.moe_rival("TRITON"))
CUTLASS = QWEN._replace(rival=vllm.moe_rival("FLASHINFER_CUTLASS"))
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.fixture(autouse=True)
def afresh():
    with mock.patch.dict(os.environ), mock.patch.dict(tuning.users()):
        yield
    served.gdn_layers.clear()


def taken(site, gpu, is_served=True):
    batches = moe_choice.choose(site, gpu, is_served)
    return [size for size in (1, 4, 16, 24, 512) if batches.at(size)]


def tune(site, gpu, most):
    wins = tuning.Ranges([(most, True), (math.inf, False)] if most else [(math.inf, False)])
    entry = tuning.Entry(None, {site.rival: tuning.Comparison("0.35.0", wins)})
    tuning.users()[EXPERTS.key(site.shape, gpu)] = entry


def test_our_figures_hold_only_for_their_gpu_sizes_backend_and_models():
    assert {1, 4} <= set(taken(QWEN, HOPPER)) <= {1, 4, 16, 24}
    assert not taken(QWEN, HOPPER._replace(name="NVIDIA H20")) and not taken(CUTLASS, HOPPER)
    assert not taken(QWEN._replace(shape=QWEN.shape._replace(E=128)), HOPPER)
    assert not taken(QWEN, HOPPER, is_served=False)


def test_the_users_table_decides_over_ours():
    tune(QWEN, HOPPER, 0), tune(CUTLASS, SPARK, 4)
    assert not taken(QWEN, HOPPER) and not taken(QWEN, SPARK)
    assert taken(CUTLASS, SPARK) == [1, 4]


def test_asking_gives_any_model_16_tokens_or_what_the_table_has_beyond():
    os.environ[SWITCH] = "1"
    assert taken(QWEN, SPARK, is_served=False) == [1, 4, 16]
    for most, expected in ((0, [1, 4, 16]), (24, [1, 4, 16, 24])):
        tune(QWEN, SPARK, most)
        assert taken(QWEN, SPARK) == expected
    os.environ["VLLM_BATCH_INVARIANT"] = "1"
    assert not taken(QWEN, SPARK)


def test_the_switch_keeps_them_out_of_a_server(env):
    env.cli("apply")
    assert "experts" in env.status()["replaced"]
    assert env.status(**{SWITCH: "0"})["not_replaced"] == {"experts": f"{SWITCH} is 0"}


def block_says(gpu, *decisions):
    runners = {place: Bag(**{DECISION: each}) for place, each in enumerate(decisions)}
    layer = mock.Mock(vllm_config=stub_worker.config(compilation__static_forward_context=runners))
    served.gdn_layers.add(layer)
    return moe_choice.verdict(layer, gpu)


def test_the_start_up_block_says_what_the_layers_decided():
    def decided(site, gpu):
        return Decision(moe_choice.choose(site, gpu, True), site)

    packed = NEVER._replace(why_not="Marlin has packed them")
    assert "no figures" in block_says(SPARK, decided(QWEN, SPARK)).why
    tune(QWEN, SPARK, 8), tune(QWEN, HOPPER, 0)
    found = block_says(SPARK, packed, decided(QWEN, SPARK))
    assert found[:2] == ("on", f"takes steps of up to 8 tokens from {QWEN.rival}")
    assert "not measured faster" in block_says(HOPPER, decided(QWEN, HOPPER)).why
    assert block_says(SPARK, packed) == ("off", packed.why_not, "", False)
    os.environ[SWITCH] = "1"
    assert block_says(SPARK, packed).warns


def test_status_names_the_backend_that_it_would_need():
    def forecast(gpu, quantised=FP8, expert_parallel=False):
        config = stub_worker.config(
            model__hf_text_config=Bag(**dict(zip(vllm.EXPERT_SIZES, QWEN.shape, strict=False))),
            model__hf_config=Bag(quantization_config=quantised),
            model__quantization=quantised["quant_method"],
            parallel__tensor_parallel_size=1,
            parallel__enable_expert_parallel=expert_parallel,
        )
        config.lora_config = None
        assert moe_choice.has_experts(config)
        return moe_choice.verdict(mock.Mock(vllm_config=config), gpu)

    assert forecast(HOPPER).state == "undecided" and QWEN.rival in forecast(HOPPER).why
    assert "no figures" in forecast(SPARK).why
    assert "block scales" in forecast(HOPPER, {"quant_method": "gptq"}).why
    assert "parallelism" in forecast(HOPPER, expert_parallel=True).why
    assert not moe_choice.has_experts(stub_worker.config())
