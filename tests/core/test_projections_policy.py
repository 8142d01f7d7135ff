"""Which steps our projections take. tests/contract has them in vLLM's layers."""

import math
import os

import torch

from gdn_decode import tuning
from gdn_decode.linear.batched.schedules import BATCHED
from gdn_decode.linear.schedules import PROJECTIONS, Shape
from gdn_decode.schedule import Gpu
from gdn_patch.server.core import projections

SPARK = Gpu("cuda", 121, 32, "GB10")
QWEN = Shape(2560, 12288, 4096, 9216, 1, torch.bfloat16)
FP8, CUTLASS = QWEN._replace(weights=torch.float8_e4m3fn), "vLLM's CutlassKernel"


def taken(shape=QWEN, rival="vllm", gpu=SPARK):
    wins = projections.wins_at(shape, rival, gpu)
    return [size for size in (0, 1, 2, 3, 4, 5, 8, 16, 17, 64, 65) if wins.takes(size)]


def tune(shape, rival, *ranges, variant=PROJECTIONS):
    comparison = tuning.Comparison("0.36.0", tuning.Ranges([*ranges, (math.inf, False)]))
    tuning.users()[variant.key(shape, SPARK)] = tuning.Entry(None, {rival: comparison})


def test_figures_hold_only_for_their_gpu_sizes_and_rival():
    assert not taken() and "no figures" in projections.verdict(QWEN, "vllm", SPARK).why
    tune(FP8, CUTLASS, (4, True))
    assert taken(FP8, CUTLASS) == [1, 2, 3, 4]
    assert not taken() and not taken(FP8, "vLLM's DeepGemmKernel")
    assert not taken(FP8._replace(ranks=2), CUTLASS)
    assert not taken(FP8, CUTLASS, SPARK._replace(name="NVIDIA H20"))


def test_a_step_goes_by_the_kernel_that_it_would_run():
    tune(QWEN, "vllm", (1, True), (2, False), (6, True))
    assert taken() == [1, 3, 4]
    assert projections.verdict(QWEN, "vllm", SPARK).why == "they take some steps of up to 4 tokens"


def test_larger_steps_need_figures_for_the_batched_kernel():
    tuning.users()[PROJECTIONS.key(QWEN, SPARK)] = tuning.Entry(
        None, {"vllm": tuning.Comparison("0.36.0", tuning.always(True))}
    )
    assert taken()[-1] == 16 and not projections.wins_at(QWEN, "vllm", SPARK).batched
    assert [need.operation for need in projections.needs(QWEN, SPARK, False)] == ["batched"]
    assert not projections.needs(QWEN, SPARK, True)
    tune(QWEN, "vllm", (32, True), variant=BATCHED)
    wins = projections.wins_at(QWEN, "vllm", SPARK)
    assert taken()[-1] == 17 and [*filter(wins.batches, (8, 9, 32, 33))] == [9, 32]


def test_asking_gives_64_tokens_even_where_they_lost():
    tune(QWEN, "vllm")
    assert not taken() and "not measured faster" in projections.verdict(QWEN, "vllm", SPARK).why
    os.environ["GDN_DECODE_PROJECTIONS"] = "1"
    assert taken() == [1, 2, 3, 4, 5, 8, 16, 17, 64]


def test_a_compiled_model_gives_up_only_its_smallest_steps_unless_asked():
    tune(QWEN, "vllm", (16, True))
    assert projections.forecast(QWEN, SPARK, True).why == "they take steps of up to 4 tokens"
    os.environ["GDN_DECODE_PROJECTIONS"] = "1"
    assert projections.wins_at(QWEN, "vllm", SPARK, True).takes(16)
