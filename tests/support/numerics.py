"""Shared by the kernels' tests."""

import torch

from gdn_decode import fused_recurrent_gated_delta_rule_packed_decode as packed
from gdn_decode import reference
from gdn_decode.schedule import Gpu
from gdn_decode.tuning import VARIANTS
from gdn_patch.measure.accuracy import in_float64, worst_head_error
from gdn_patch.measure.delta_rule import inputs
from gdn_patch.measure.delta_rule.layer import Layer
from gdn_patch.measure.ops import prefill, recurrent, replay, step, tokens, verify

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

# The interpreter takes 50 ms a head, so there the same tests run with fewer.
QWEN = Layer(16, 32) if ON_GPU else Layer(1, 2)


class Inputs(inputs.Inputs):
    step, tokens, verify = step.arguments, tokens.arguments, verify.arguments
    replay, recurrent, prefill = replay.arguments, recurrent.arguments, prefill.arguments


def slots(*numbers):
    return torch.tensor(numbers, dtype=torch.int32, device=DEVICE)


def with_checkpoints(x, offsets):
    """A prefill's arguments, with a new slot for each sequence's checkpoint."""
    first, pools = len(x["state"]), {}
    for name in ("state", "conv_state"):
        shape = first + len(offsets), *x[name].shape[1:]
        pools[name] = x[name].new_empty_strided(shape, x[name].stride()).fill_(7)
        pools[name][:first] = x[name]
    targets = slots(*range(first, first + len(offsets)))
    return x | pools | {"checkpoint_offsets": slots(*offsets), "checkpoint_indices": targets}


def same_bits(x, y):
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return torch.equal(x.view(integers[x.itemsize]), y.view(integers[y.itemsize]))


def cloned(arguments):
    return {name: x.clone() if torch.is_tensor(x) else x for name, x in arguments.items()}


def shifted(tensor):
    """A copy that starts one element past an aligned address."""
    flat = tensor.new_empty(tensor.numel() + 1)
    return flat[1:].view(tensor.shape).copy_(tensor)


def assert_close(got, exact, head_dims, extra=0):
    error = worst_head_error(got, exact, head_dims, extra)
    assert error.passed, error


def assert_pool_is_right(pool, exact, before, extra=0):
    """Slots that the reference changed match it; all others keep their bits."""
    kept = ((exact == before) | before.isnan()).flatten(1).all(dim=1)
    assert same_bits(pool[kept], before[kept])
    if not kept.all():
        assert_close(pool[~kept], exact[~kept], 2, extra)


def assert_packed_is_right(arguments, function=packed):
    before = arguments["initial_state"].clone()
    exact_out, exact_state = reference.fused_recurrent_gated_delta_rule_packed_decode(
        **in_float64(arguments)
    )
    out, state = function(**arguments)
    assert out is arguments["out"] and state is arguments["initial_state"]
    assert_close(out, exact_out, 1)
    assert_pool_is_right(state, exact_state, before)


def schedules_on(arch, variant, layer):
    found = VARIANTS[variant].schedules(layer.shape, Gpu("cuda", arch, 32))
    return list(dict.fromkeys(found.values))
