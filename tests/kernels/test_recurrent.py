import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gdn_decode
from gdn_decode import fused_recurrent_gated_delta_rule as recurrent
from gdn_decode import reference
from gdn_patch.measure.accuracy import in_float64
from gdn_patch.measure.delta_rule.layer import Layer
from support.numerics import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    QWEN,
    Inputs,
    assert_close,
    cloned,
    same_bits,
    schedules_on,
)


def assert_right(x):
    before = cloned(x)
    exact_out, exact_state = reference.fused_recurrent_gated_delta_rule(**in_float64(x))
    out, state = recurrent(**x)
    assert (out.dtype, state.dtype) == (x["query"].dtype, FP32) and state.is_contiguous()
    assert_close(out, exact_out, 1, 4e-6)
    assert_close(state, exact_state, 2)
    assert all(torch.equal(x[name], before[name]) for name in x if torch.is_tensor(x[name]))
    return out, state


@given(
    heads=st.sampled_from([(1, 1), (1, 3), (2, 4)]),
    sizes=st.sampled_from([(128, 128), (96, 192), (8, 24), (256, 40)]),
    dtype=st.sampled_from([BF16, FP16, FP32]),
    state=st.sampled_from([FP32, BF16, None]),
    length=st.sampled_from([1, 3]),
)
def test_any_shape_dtype_and_length(heads, sizes, dtype, state, length):
    x = Inputs(Layer(*heads, *sizes, dtype=dtype), DEVICE).recurrent(2, length)
    assert_right(x | {"initial_state": state and x["initial_state"].to(state)})


def test_without_the_l2_norm_and_with_expanded_inputs_and_a_sliced_state():
    x = Inputs(QWEN, DEVICE).recurrent(2)
    x["key"] = (x["key"] * 0.1)[:1].expand(2, -1, -1, -1)
    x["initial_state"] = Inputs(QWEN, DEVICE).recurrent(4)["initial_state"][::2]
    assert_right(x | {"use_qk_l2norm_in_kernel": False})


def test_no_tokens_no_rows_and_no_final_state():
    x = Inputs(QWEN, DEVICE).recurrent(2, 0)
    assert same_bits(recurrent(**x)[1], x["initial_state"])
    assert recurrent(**Inputs(QWEN, DEVICE).recurrent(0))[0].shape == (0, 1, QWEN.HV, 128)
    assert recurrent(**x | {"output_final_state": False})[1] is None


def test_the_h100s_schedules_give_a_row_the_same_right_bits_in_any_batch():
    x = Inputs(QWEN, DEVICE).recurrent(3)
    alone = {name: t[2:] if torch.is_tensor(t) else t for name, t in x.items()}
    results = []
    for schedule in schedules_on(90, "recurrent", QWEN):
        with gdn_decode.recurrent.launcher.held_to(schedule):
            results += [[t[2:] for t in assert_right(x)], recurrent(**alone)]
    assert all(all(map(same_bits, results[0], result)) for result in results)


def test_torch_compile_gives_the_same_bits():
    x = Inputs(QWEN, DEVICE).recurrent(2)
    layer = gdn_decode.layers.fused_recurrent_gated_delta_rule()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert all(map(same_bits, compiled(**x, cu_seqlens=None), recurrent(**x)))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("initial_state", lambda t: t.mT.contiguous()),
        ("initial_state", lambda t: t.mT.contiguous().mT),
        ("g", lambda t: t[..., None]),
        ("key", lambda t: t[0]),
        ("query", lambda t: t.double()),
        ("cu_seqlens", lambda _: torch.arange(4)),
    ],
)
def test_what_it_cannot_read_is_refused_by_name(name, change):
    x = Inputs(Layer(1, 2, 16, 32), DEVICE).recurrent(1, 3)
    with pytest.raises(ValueError, match=f"`{name}`"):
        gdn_decode.layers.fused_recurrent_gated_delta_rule()(**x | {name: change(x.get(name))})
