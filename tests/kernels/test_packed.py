"""The packed kernel against float64: on the GPU if there is one, else in the interpreter."""

import inspect
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gdn_decode
from gdn_decode import fused_recurrent_gated_delta_rule_packed_decode as packed
from gdn_decode import reference
from gdn_decode.delta_rule.schedule import tiling
from gdn_decode.schedule import Gpu
from gdn_patch.hosts.vllm.names import PACKED_PARAMETERS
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
    assert_packed_is_right,
    cloned,
    same_bits,
    schedules_on,
    shifted,
    slots,
)

NAN = float("nan")


def inputs(layer, batch, seed=0):
    return Inputs(layer, DEVICE, seed).packed(batch)


def test_the_signature_is_vllms_plus_two_keywords():
    expected = [*PACKED_PARAMETERS, "first_slot", "prefetch_state"]
    assert list(inspect.signature(packed).parameters) == expected


@pytest.mark.parametrize("state_dtype", [FP32, BF16, FP16])
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_every_pair_of_dtypes(dtype, state_dtype):
    assert_packed_is_right(inputs(replace(QWEN, dtype=dtype, state_dtype=state_dtype), 2))


@pytest.mark.parametrize(
    "layer",
    [
        Layer(16, 48),
        Layer(2, 6),
        Layer(1, 2, 96, 192),
        Layer(1, 1, 256, 256),
        Layer(1, 5, 1, 8),
        Layer(1, 3, 121, 147),
        Layer(1, 2, 206, 167, BF16),
    ],
    ids=str,
)
def test_head_ratios_and_sizes(layer):
    assert_packed_is_right(inputs(layer, 1))


@given(
    H=st.integers(1, 2),
    ratio=st.integers(1, 3),
    K=st.integers(8, 256),
    V=st.integers(8, 256),
    state_dtype=st.sampled_from([FP32, BF16, FP16]),
    indices=st.lists(st.integers(-2, 5), min_size=1, max_size=3, unique=True),
    first_slot=st.integers(0, 2),
    l2_norm=st.booleans(),
)
def test_any_shape_and_padding(H, ratio, K, V, state_dtype, indices, first_slot, l2_norm):
    x = inputs(Layer(H, H * ratio, K, V, state_dtype), len(indices))
    x |= {"ssm_state_indices": slots(*indices), "use_qk_l2norm_in_kernel": l2_norm}
    assert_packed_is_right(x | {"first_slot": first_slot})


@pytest.mark.parametrize("arch", [80, 90, 100, 121])
@pytest.mark.parametrize(
    "layer", [Layer(1, 2), Layer(1, 1, state_dtype=BF16), Layer(1, 1, 72, 80)], ids=str
)
def test_every_gpus_schedules_give_the_same_right_bits(layer, arch):
    schedules, results = schedules_on(arch, "packed", layer), []
    assert len({schedule.family for schedule in schedules}) == 1
    for schedule in schedules:
        results.append(x := inputs(layer, 1))
        with gdn_decode.packed.launcher.held_to(schedule):
            assert_packed_is_right(x)
        assert all(same_bits(x[name], results[0][name]) for name in ("out", "initial_state"))


def test_the_gb10_gets_one_program_per_head():
    assert [schedule[:3] for schedule in schedules_on(121, "packed", Layer(16, 16))] == [(32, 4, 4)]


@pytest.mark.parametrize(("state_dtype", "rows"), [(FP32, [4, 8]), (BF16, [4, 32])])
def test_sm_100_gets_vllms_rows(state_dtype, rows):
    layer, gpu = Layer(state_dtype=state_dtype), Gpu("cuda", 100, 32)
    tilings = [tiling(layer.shape, gpu, s) for s in schedules_on(100, "packed", layer)]
    assert [found.band * found.bands for found in tilings] == rows


def test_slot_zero_is_live_with_first_slot_zero():
    x = inputs(QWEN, 2) | {"ssm_state_indices": slots(0, -1), "first_slot": 0}
    assert_packed_is_right(x)
    assert x["out"][0].any()


def test_beta_is_not_rounded():
    x = inputs(Layer(1, 1), 1)
    x["initial_state"].zero_()
    x["mixed_qkv"].zero_()
    x["mixed_qkv"][0, 128] = x["mixed_qkv"][0, 256:] = 1
    x["b"].fill_(0.5)
    assert packed(**x)[1][1, 0, :, 0].tolist() == pytest.approx([0.622459] * 128, abs=1e-6)


def test_gates_over_their_whole_range():
    values = torch.tensor([-200, -30, -14, -5, -0.5, 0, 0.5, 3, 19, 21, 90, 3e4], device=DEVICE)
    x = inputs(Layer(1, len(values), 16, 16, dtype=FP32), 1)
    x["a"][0], x["b"][0] = values, values.clamp(-5, 200)
    x["dt_bias"].zero_()
    x["A_log"] = -torch.nn.functional.softplus(values).clamp_min(1e-3).log()  # no decay near 0
    assert_packed_is_right(x)


def test_row_strides_are_not_assumed():
    x = inputs(Layer(16 if ON_GPU else 1, 48, 128 if ON_GPU else 16, 16), 3)
    x["out"] = torch.cat([x["out"], x["out"]], dim=1)[:, 1:]
    assert x["a"].stride(0) == 96 and not x["mixed_qkv"].is_contiguous()
    dense = {name: t.contiguous() if torch.is_tensor(t) else t for name, t in cloned(x).items()}
    assert all(map(same_bits, packed(**x), packed(**dense)))


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_indices_may_be_a_column_of_a_table(batch, dtype):
    x = inputs(QWEN, batch)
    table = torch.zeros(batch, 7, dtype=dtype, device=DEVICE)
    table[:, 0] = x["ssm_state_indices"]
    assert_packed_is_right(x | {"ssm_state_indices": table[:, 0]})


def test_any_alignment():
    x = inputs(QWEN, 2)
    assert_packed_is_right(cloned(x))  # the aligned kernel must not be taken for the next calls
    for name in [name for name in x if torch.is_tensor(x[name])]:
        assert_packed_is_right(cloned(x) | {name: shifted(x[name])})


@pytest.mark.parametrize("prefetch", [False, True])
@pytest.mark.parametrize("aligned", [True, False])
def test_with_a_bf16_state_too_a_rows_bits_do_not_depend_on_its_batch(prefetch, aligned):
    batches = (1, 2, 33, 257) if ON_GPU else (1, 3)
    layer = replace(QWEN, state_dtype=BF16, dtype=FP32 if prefetch else BF16)
    whole = inputs(layer, batches[-1])
    results = []
    for batch in batches:
        x = cloned(whole)
        x |= {name: x[name][:batch] for name in ("mixed_qkv", "a", "b", "out", "ssm_state_indices")}
        if not aligned:
            x |= {name: shifted(x[name]) for name in ("mixed_qkv", "initial_state")}
        x["a"].neg_()  # so that the kernel just before ours writes no state
        out, state = packed(**x, prefetch_state=prefetch)
        results.append((out[0], state[x["ssm_state_indices"][0]]))
        assert all(map(same_bits, results[0], results[-1]))


@pytest.mark.parametrize("name", ["mixed_qkv", "a", "b"])
def test_a_nan_shows_in_its_own_row_and_no_other(name):
    clean, spoilt = inputs(QWEN, 3), inputs(QWEN, 3)
    spoilt[name][1] = NAN
    (clean_out, clean_state), (out, state) = packed(**clean), packed(**spoilt)
    others = clean["ssm_state_indices"][[0, 2]]
    assert same_bits(out[[0, 2]], clean_out[[0, 2]]) and same_bits(
        state[others], clean_state[others]
    )
    assert out[1].isnan().all()


def test_error_does_not_build_up_over_many_steps():
    source = Inputs(Layer(1, 2, 32, 32, dtype=FP32), DEVICE)
    x = source.packed(1)
    exact = in_float64(x)
    for _ in range(1000 if ON_GPU else 40):
        token = source.token(1)
        packed(**x | token)
        reference.fused_recurrent_gated_delta_rule_packed_decode(**exact | in_float64(token))
    assert_close(x["initial_state"], exact["initial_state"], 2)
