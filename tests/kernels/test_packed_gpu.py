"""What only a GPU shows: graphs, streams, grid limits, compiles and allocations."""

import pytest
import torch

from gdn_decode import fused_recurrent_gated_delta_rule_packed_decode as packed
from gdn_decode.delta_rule.reference import prepare_token, recur
from gdn_patch.measure.accuracy import in_float64, worst_head_error
from gdn_patch.measure.delta_rule.layer import Layer
from support.numerics import Inputs, assert_packed_is_right, cloned, same_bits, slots

pytestmark = pytest.mark.gpu


def test_more_heads_than_a_grids_second_axis_holds():
    source = Inputs(Layer(16, 64), "cuda")
    x = source.token(1024) | source.weights_and_state(1)
    assert_packed_is_right(x | {"ssm_state_indices": slots(*[0] * 1023, 1)})


@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("pools", [1, 2], ids=["one state", "two states in turn, prefetched"])
def test_overlapping_launches_equal_launches_one_at_a_time(batch, pools):
    def run(after_each):
        layers = [Inputs(Layer(), "cuda", seed).packed(batch) for seed in range(pools)]
        torch.cuda.synchronize()

        def steps():
            for _ in range(100):
                for x in layers:
                    packed(**x, prefetch_state=pools > 1)
                    after_each()

        return layers, steps

    expected, steps = run(torch.cuda.synchronize)
    steps()
    layers, steps = run(lambda: None)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        steps()
    graph.replay()
    for got, wanted in zip(layers, expected, strict=True):
        assert same_bits(got["initial_state"], wanted["initial_state"])


def test_slow_decays_do_not_drift_over_20_000_steps():
    """vLLM's kernel reaches 3.7e-6 on such inputs, and an exp() that errs to one side 6e-6."""
    source = Inputs(Layer(8, 8), "cuda")
    x = source.packed(1) | {"A_log": torch.zeros(8, device="cuda")}
    x["dt_bias"] = torch.tensor([-40.0, -30, -17, -16, -14, -12, -10, -6], device="cuda")
    exact = in_float64(x)
    exact["initial_state"] = exact["initial_state"][1:]
    weights = exact["A_log"], exact["dt_bias"], x["scale"]
    for _ in range(20_000):
        token = source.token(1)
        packed(**x | token)
        row = prepare_token(*list(token.values())[:3], *weights, exact["initial_state"], True)
        exact["initial_state"] = recur(exact["initial_state"], row).state
    assert worst_head_error(x["initial_state"][1:], exact["initial_state"], 2).value < 2e-6


def test_it_runs_on_the_current_stream():
    x = Inputs(Layer(), "cuda").packed(2)
    expected = cloned(x)
    packed(**expected)
    packed(**Inputs(Layer(), "cuda").packed(2))  # remembered from the default stream
    qkv = x["mixed_qkv"].clone()
    x["mixed_qkv"].zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        x["mixed_qkv"].copy_(qkv)
        packed(**x)
    torch.cuda.synchronize()
    assert same_bits(x["out"], expected["out"])


def test_torch_compile_does_not_copy_the_pool():
    x = Inputs(Layer(), "cuda").packed(64)
    compiled = torch.compile(packed, fullgraph=True)
    compiled(**x)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    compiled(**x)
    assert torch.cuda.max_memory_allocated() - before < Layer().state_bytes
