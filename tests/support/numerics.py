"""Shared by the kernels' tests."""

import torch

from gdn_decode import fused_recurrent_gated_delta_rule_packed_decode as packed
from gdn_decode import reference
from gdn_patch.measure.check import worst_head_error
from gdn_patch.measure.inputs import Layer, in_float64

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

# The interpreter takes 50 ms a head, so there the same tests run with fewer.
QWEN = Layer(16, 32) if ON_GPU else Layer(1, 2)


def slots(*numbers):
    return torch.tensor(numbers, dtype=torch.int32, device=DEVICE)


def same_bits(x, y):
    return torch.equal(x.contiguous().view(torch.uint8), y.contiguous().view(torch.uint8))


def cloned(arguments):
    return {name: x.clone() if torch.is_tensor(x) else x for name, x in arguments.items()}


def shifted(tensor):
    """A copy that starts one element past an aligned address."""
    flat = tensor.new_empty(tensor.numel() + 1)
    return flat[1:].view(tensor.shape).copy_(tensor)


def assert_close(got, exact, head_dims):
    error = worst_head_error(got, exact, head_dims)
    assert error.passed, error


def assert_packed_is_right(arguments, function=packed):
    """Run one step. Live rows match float64; slots that no row names keep their bits."""
    before = arguments["initial_state"].clone()
    exact_out, exact_state = reference.fused_recurrent_gated_delta_rule_packed_decode(
        **in_float64(arguments)
    )
    out, state = function(**arguments)
    assert out is arguments["out"] and state is arguments["initial_state"]
    named = set(arguments["ssm_state_indices"].tolist())
    live = [s for s in range(arguments.get("first_slot", 1), len(state)) if s in named]
    others = [s for s in range(len(state)) if s not in live]
    assert_close(out, exact_out, 1)
    if live:
        assert_close(state[live], exact_state[live], 2)
    assert same_bits(state[others], before[others])


def with_schedule(ladder):
    """The packed function, held to a ladder of schedules."""
    from gdn_decode.packed import launcher

    def function(scale, use_qk_l2norm_in_kernel, first_slot=1, prefetch_state=False, **tensors):
        order = [
            "mixed_qkv",
            "a",
            "b",
            "A_log",
            "dt_bias",
            "initial_state",
            "out",
            "ssm_state_indices",
        ]
        options = (use_qk_l2norm_in_kernel, first_slot, prefetch_state, ladder)
        launcher([tensors[name] for name in order], (scale,), options)
        return tensors["out"], tensors["initial_state"]

    return function
