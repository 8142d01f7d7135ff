"""`fused_sigmoid_gating_delta_rule_update` against float64."""

import inspect
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gdn_decode
from gdn_decode import UnsupportedError, reference
from gdn_decode import fused_sigmoid_gating_delta_rule_update as update
from gdn_patch.hosts.vllm.names import TOKENS_PARAMETERS
from gdn_patch.measure.accuracy import in_float64
from gdn_patch.measure.delta_rule.layer import Layer
from support.numerics import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    ON_GPU,
    QWEN,
    Inputs,
    assert_close,
    assert_pool_is_right,
    cloned,
    same_bits,
    schedules_on,
    slots,
)

SMALL = Layer(1, 2, 16, 16)


def inputs(layer, lengths, width):
    return Inputs(layer, DEVICE).tokens(lengths, width)


def assert_update_is_right(x):
    before = x["initial_state"].clone()
    exact_out, exact_state = reference.fused_sigmoid_gating_delta_rule_update(**in_float64(x))
    out, state = update(**x)
    assert state is x["initial_state"] and (out.shape, out.dtype) == (x["v"].shape, x["q"].dtype)
    if out.numel():
        assert_close(out, exact_out, 1, extra=4e-6)
    assert_pool_is_right(state, exact_state, before)
    return out


def test_the_signature_is_vllms_plus_a_keyword():
    expected = [*TOKENS_PARAMETERS, "beta_scale", "first_slot"]
    assert list(inspect.signature(update).parameters) == expected


@pytest.mark.parametrize(("dtype", "state_dtype"), [(BF16, FP32), (FP16, BF16), (FP32, FP16)])
def test_dtypes(dtype, state_dtype):
    layer = replace(QWEN, dtype=dtype, state_dtype=state_dtype)
    assert_update_is_right(inputs(layer, [3, 1], 3))


@pytest.mark.parametrize("starts", [[2, 3, 4], [1, 1, 3], [5, 5, 5]])
def test_tokens_outside_every_request_give_zero(starts):
    x = inputs(SMALL, [2, 3], 3) | {"cu_seqlens": slots(*starts)}
    x["q"].new_empty = lambda size, **on: x["v"].new_full(size or [0], torch.nan, **on)
    out = assert_update_is_right(x)[0]
    assert not out[: starts[0]].any() and not out[starts[-1] :].any()


@given(
    H=st.integers(1, 2),
    ratio=st.integers(1, 3),
    K=st.integers(8, 256),
    V=st.integers(8, 256),
    requests=st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4)), min_size=1, max_size=2),
    padded=st.sets(st.integers(0, 5), max_size=2),
    beta_scale=st.sampled_from([1.0, 2.0]),
)
def test_any_shape_lengths_counts_and_padding(H, ratio, K, V, requests, padded, beta_scale):
    lengths, accepted = zip(*requests, strict=True)
    x = inputs(Layer(H, H * ratio, K, V), lengths, 3)
    table = x["ssm_state_indices"].view(-1)
    table[[place for place in padded if place < len(table)]] = 0
    assert_update_is_right(x | {"num_accepted_tokens": slots(*accepted), "beta_scale": beta_scale})


def test_each_tokens_state_is_what_packed_steps_give():
    x = inputs(replace(SMALL, dtype=FP32), [16], 16) | {"num_accepted_tokens": slots(7)}
    table, fixed = x["ssm_state_indices"][0], (x["A_log"], x["dt_bias"], x["scale"])
    state = x["initial_state"][table[6]][None].double()
    out, pool = update(**x)
    for t in range(16):
        qkv = torch.cat([x[name][0, t].flatten() for name in "qkv"])[None]
        exact = state.new_empty(1, 1, 2, 16)
        reference.fused_recurrent_gated_delta_rule_packed_decode(
            qkv,
            x["a"][t, None],
            x["b"][t, None],
            *fixed,
            state,
            exact,
            slots(0),
            True,
            first_slot=0,
        )
        assert_close(out[0, t], exact[0, 0], 1, extra=4e-6)
        assert_close(pool[table[t]], state[0], 2)


@pytest.mark.parametrize("accepted", [0, -1, 5, 17, 2**31 - 1, -(2**31)])
def test_an_accepted_count_out_of_range_skips_only_its_request(accepted):
    x = inputs(SMALL, [2, 2], 4) | {"num_accepted_tokens": slots(accepted, 4)}
    out = assert_update_is_right(x)
    assert not out[0, :2].any() and out[0, 2:].any()


def test_a_mixed_batchs_call():
    """One token each, and more indices than requests, as a column of the block table."""
    x = inputs(QWEN, [1, 1], 2) | {"num_accepted_tokens": None}
    table = torch.stack([slots(3, 1, 4, 2)] * 7, dim=1)
    assert_update_is_right(x | {"ssm_state_indices": table[:, 0]})


def test_with_a_bf16_state_too_a_requests_bits_do_not_depend_on_its_batch():
    whole = inputs(replace(QWEN, state_dtype=BF16), [1] + [2] * (33 if ON_GPU else 1), 2)
    alone = cloned(whole) | {name: whole[name][:, :1] for name in "qkv"}
    (out, pool), (own_out, own_pool) = (
        update(**whole),
        update(**alone | {"cu_seqlens": slots(0, 1)}),
    )
    slot = whole["ssm_state_indices"][0, 0]
    assert same_bits(out[:, :1], own_out) and same_bits(pool[slot], own_pool[slot])


def test_equal_lengths_without_offsets_and_the_default_scale():
    x = inputs(SMALL, [3, 3], 3) | {"cu_seqlens": None, "scale": None}
    x |= {name: x[name][0].unflatten(0, (2, 3)) for name in "qkv"}
    x |= {name: x[name].unflatten(0, (2, 3)) for name in "ab"}
    assert_update_is_right(x | {"use_qk_l2norm_in_kernel": False})


def test_vllms_warm_up_call():
    x = inputs(QWEN, [1], 1) | {"ssm_state_indices": slots(0)[None], "num_accepted_tokens": None}
    page = torch.ones(1, QWEN.HV * 128 * 128 + 64, device=DEVICE)
    out, _ = update(**x | {"initial_state": page, "a": x["a"][None], "b": x["b"][None]})
    assert not out.any() and page.eq(1).all()


@pytest.mark.parametrize("state_dtype", [FP32, BF16])
def test_the_h100s_schedules_give_the_same_right_bits(state_dtype):
    layer, results = Layer(1, 1, state_dtype=state_dtype), []
    schedules = schedules_on(90, "tokens", layer) + schedules_on(90, "tokens, single", layer)
    for schedule in dict.fromkeys(schedules):
        x = inputs(layer, [2, 0], 2)
        with gdn_decode.tokens.launcher.held_to(schedule):
            results.append((assert_update_is_right(x), x["initial_state"]))
        assert all(map(same_bits, results[0], results[-1]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"is_kda": True}, "is_kda"),
        ({"beta": 2.0}, "`beta`=1"),
        ({"inplace_final_state": False}, "inplace_final_state"),
        ({"ssm_state_indices": None}, "got None"),
        ({"ssm_state_indices": slots(*range(17))[None]}, "1 to 16 slots a request, got 17"),
    ],
)
def test_other_modes_are_refused_and_nothing_is_written(change, message):
    x = inputs(SMALL, [2], 2)
    before = cloned(x)
    with pytest.raises(UnsupportedError, match=message):
        update(**x | change)
    assert same_bits(x["initial_state"], before["initial_state"])
