"""Deferred writes and half reads against float64."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gdn_decode
from gdn_decode import UnsupportedError, reference
from gdn_decode import fused_recurrent_gated_delta_rule_replayssm as replay
from gdn_decode.delta_rule.schedule import Schedule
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

RINGS = ("d_cache", "k_cache", "g_cache")
WRITTEN = ("out", "initial_state", *RINGS)
# (position, flush): each path through the kernel
PATHS = [(0, False), (0, True), (5, False), (15, True)]


def inputs(layer, rows, length=16, half_reads=False):
    """With NaNs in the rings past each row's position, as a reused page may hold anything."""
    x = Inputs(layer, DEVICE).replay(len(rows), length)
    positions, flushes = zip(*rows, strict=True)
    x |= {"write_pos": slots(*positions), "is_flush": slots(*flushes).char()}
    for slot, position in zip(x["ssm_state_indices"], positions, strict=True):
        for name in RINGS:
            x[name][slot, :, position:] = float("nan")
        if half_reads and position:
            x["initial_state"][slot] = reference.split_halves(x["initial_state"][slot])
    return x | {"half_reads": half_reads}


def assert_replay_is_right(x):
    before, plain = cloned(x), cloned(x)
    rows = list(zip(x["ssm_state_indices"], x["write_pos"], x["is_flush"], strict=True))
    if x["half_reads"]:  # the same step on an ordinary pool, with what it gets to read
        for slot, position, flush in rows:
            if position:
                split = x["initial_state"][slot]
                plain["initial_state"][slot] = reference.join_halves(split, high_only=not flush)
    exact = in_float64(plain) | {"half_reads": False}
    reference.fused_recurrent_gated_delta_rule_replayssm(**exact)
    out, pool = replay(**x)
    assert out is x["out"] and pool is x["initial_state"]
    assert_close(out, exact["out"], 1, extra=1e-5)
    for name in RINGS:
        assert torch.equal(x[name].isnan(), exact[name].isnan())
        assert_close(x[name].nan_to_num(), exact[name].nan_to_num(), 1, extra=1e-5)
    if x["half_reads"]:
        for slot, position, flush in rows:
            if not flush:
                old = before["initial_state"][slot]
                assert same_bits(pool[slot], old if position else reference.split_halves(old))
            else:
                assert_close(pool[slot], exact["initial_state"][slot], 2)
    else:
        assert_pool_is_right(pool, exact["initial_state"], before["initial_state"])


@pytest.mark.parametrize(
    ("dtype", "state_dtype"), [(BF16, FP32), (BF16, BF16), (FP16, FP16), (FP32, FP32)]
)
def test_every_path_in_one_batch(dtype, state_dtype):
    assert_replay_is_right(inputs(replace(QWEN, dtype=dtype, state_dtype=state_dtype), PATHS))


@pytest.mark.parametrize("layer", [QWEN, Layer(1, 3, 128, 40)], ids=str)
def test_every_path_with_half_reads(layer):
    assert_replay_is_right(inputs(layer, PATHS, half_reads=True))


@given(
    H=st.integers(1, 2),
    ratio=st.integers(1, 3),
    K=st.integers(8, 256),
    V=st.integers(8, 256),
    length=st.integers(1, 32),
    rows=st.lists(st.tuples(st.integers(0, 31), st.booleans()), min_size=1, max_size=2),
    state_dtype=st.sampled_from([FP32, BF16]),
)
def test_any_shape_ring_and_position(H, ratio, K, V, length, rows, state_dtype):
    rows = [(position % length, flush) for position, flush in rows]
    assert_replay_is_right(inputs(Layer(H, H * ratio, K, V, state_dtype), rows, length))


@pytest.mark.parametrize("half_reads", [False, True])
def test_a_full_ring_of_32(half_reads):
    assert_replay_is_right(inputs(QWEN, [(31, False), (32, True)], 32, half_reads))


def test_a_fast_decay_does_not_spoil_the_entries_after_it():
    x = inputs(replace(QWEN, dtype=FP32), [(9, False), (9, True)])
    x["g_cache"][:, :, 1] = -3e4
    assert_replay_is_right(x)


@pytest.mark.parametrize(("state_dtype", "half"), [(FP32, False), (FP32, True), (BF16, False)])
def test_the_h100s_schedules_give_the_same_right_bits(state_dtype, half):
    layer, results = replace(QWEN if ON_GPU else Layer(1, 1), state_dtype=state_dtype), []
    for schedule in schedules_on(90, "replay, half reads" if half else "replay", layer):
        results.append(x := inputs(layer, PATHS, half_reads=half))
        with gdn_decode.replay.launcher.held_to(schedule):
            assert_replay_is_right(x)
        # The interpreter's matrix products take their order of summation from their size.
        assert not ON_GPU or all(same_bits(x[name], results[0][name]) for name in WRITTEN)


@pytest.mark.parametrize("half_reads", [False, True])
@pytest.mark.parametrize("every", [1, 9, 40])
def test_each_row_gets_its_turn_however_many_flush(every, half_reads):
    rows = [PATHS[row % 4] if row % every == 0 else (1 + row % 14, False) for row in range(35)]
    x = inputs(QWEN if ON_GPU else Layer(1, 1, 128, 32), rows, half_reads=half_reads)
    with gdn_decode.replay.launcher.held_to(Schedule(16, 2, 4, spare=3)):
        assert_replay_is_right(x)


def awkward_floats():
    """Every high half with the low halves at which rounding turns, and random patterns."""
    high = torch.arange(1 << 16, dtype=torch.int64)[:, None] << 16
    edges = (high + torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])).flatten()
    others = torch.randint(1 << 32, (1 << 17,), generator=torch.Generator().manual_seed(0))
    return torch.cat([edges, others]).int().view(torch.float32).to(DEVICE).view(-1, 128)


def test_splitting_and_joining_return_every_value_and_keep_nans():
    values = awkward_floats()
    split = reference.split_halves(values)
    number = ~values.isnan()
    assert same_bits(reference.join_halves(split)[number], values[number])
    for high_only in (False, True):
        assert torch.equal(reference.join_halves(split, high_only=high_only).isnan(), ~number)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_kernel_splits_as_the_reference_does():
    x = inputs(Layer(1, 16, 128, 256), [(0, False)], half_reads=True)
    x["initial_state"][1] = values = awkward_floats().view(16, 256, 128)
    assert same_bits(replay(**x)[1][1], reference.split_halves(values))


@pytest.mark.parametrize(
    ("layer", "length", "half_reads", "message"),
    [
        (Layer(1, 1, 16, 16), 33, False, "length L of 1 to 32, got 33"),
        (Layer(1, 1, state_dtype=BF16), 4, True, "a torch.bfloat16 state"),
        (Layer(1, 1, dtype=FP16), 4, True, "torch.float16 inputs"),
        (Layer(1, 1, 64, 64), 4, True, "K=64"),
    ],
)
def test_past_the_limits(layer, length, half_reads, message):
    with pytest.raises(UnsupportedError, match=message):
        replay(**inputs(layer, [(0, False)], length, half_reads))


@pytest.mark.parametrize("name", [*RINGS, "write_pos", "is_flush"])
def test_an_argument_that_is_too_short_is_named(name):
    x = inputs(Layer(1, 1, 16, 16), PATHS)
    with pytest.raises(ValueError, match=f"`{name}`: expected shape"):
        replay(**x | {name: x[name][1:]})
