"""Which batches our experts take. tests/contract has them behind vLLM's layers."""

import math
import os

import torch

from gdn_decode import tuning
from gdn_decode.moe.schedules import EXPERTS, Shape
from gdn_decode.schedule import H100, Gpu
from gdn_patch.expert_layer import Site
from gdn_patch.hosts.vllm.names import moe_rival
from gdn_patch.server.core import experts

SWITCH, HOPPER, SPARK = "GDN_DECODE_MOE", Gpu("cuda", 90, 32, H100), Gpu("cuda", 121, 32, "GB10")
QWEN = Site(Shape(256, 8, 2048, 512, 512, torch.float8_e4m3fn), moe_rival("TRITON"))
CUTLASS = QWEN._replace(rival=moe_rival("FLASHINFER_CUTLASS"))


def taken(site, gpu, is_served=True):
    batches = experts.wins_at(*site, gpu, is_served)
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


def test_the_start_up_block_says_why():
    def verdict(gpu):
        return experts.verdict(*QWEN, experts.wins_at(*QWEN, gpu, True), gpu)

    assert "no figures" in verdict(SPARK).why
    tune(QWEN, SPARK, 8), tune(QWEN, HOPPER, 0)
    assert verdict(SPARK)[:2] == ("on", f"takes steps of up to 8 tokens from {QWEN.rival}")
    assert "not measured faster" in verdict(HOPPER).why
