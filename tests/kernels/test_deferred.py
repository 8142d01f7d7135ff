"""`deferred_step` against plain steps in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gdn_decode import RingFolder, UnsupportedError, deferred, deferred_step, reference
from gdn_patch.measure.accuracy import error_limit, in_float64
from gdn_patch.measure.ops.deferred import POOLS, arguments, plain, settle
from gdn_patch.measure.ops.replay import HALF_READS_ERROR, RING_ERROR
from support.numerics import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    ON_GPU,
    QWEN,
    Inputs,
    Layer,
    assert_close,
    cloned,
    same_bits,
    slots,
)

ONE_HEAD = QWEN if ON_GPU else Layer(1, 1)


class Run:
    """Its rings start out as NaN, as a host's may."""

    def __init__(self, layer, rows, length, half_reads=False, **changes):
        self.inputs, self.rows = Inputs(layer, DEVICE), rows
        self.x = arguments(self.inputs, rows, length) | {"half_reads": half_reads} | changes
        for name in POOLS[1:]:
            self.x[name].fill_(torch.nan)
        self.limit = HALF_READS_ERROR if half_reads else RING_ERROR
        self.rounding = error_limit(layer.state_dtype)

    def check(self, steps, change=lambda _: None, function=deferred_step):
        x, exact = self.x, in_float64(plain(self.x))
        for _ in range(steps):
            change(token := self.inputs.token(self.rows))
            self.limit += self.rounding  # a fold may round the checkpoint
            expected = reference.decode_step(**exact | in_float64(token))
            assert_close(function(**x | token), expected, 1, self.limit)
            x["ages"] += 1
        settle(x)
        assert_close(x["state"], exact["state"], 2, self.limit + self.rounding)
        assert torch.equal(x["conv_state"].double(), exact["conv_state"])


@st.composite
def cases(draw):
    H, ratio = draw(st.sampled_from([(1, 1), (1, 3), (2, 1)]))
    K, V = (draw(st.sampled_from([5, 16, 24, 64, 256])) for _ in range(2))
    state, inputs = (draw(st.sampled_from([FP32, BF16, FP16])) for _ in range(2))
    return Layer(H, H * ratio, K, V, state, inputs), draw(st.sampled_from([2, 3, 32]))


@settings(max_examples=6)
@given(cases(), st.sampled_from(["silu", "sigmoid", None]))
def test_any_sizes_and_norms(case, gate):
    layer, length = case
    norm = {"gate": gate} if gate else {"z": None, "norm_weight": None}
    Run(layer, 1, length, **norm).check(3)


@pytest.mark.parametrize("function", [deferred_step, reference.deferred_step])
@pytest.mark.parametrize("half_reads", [False, True])
def test_a_slot_goes_round_its_ring(half_reads, function):
    Run(ONE_HEAD, 1, 4, half_reads).check(8, function=function)


@pytest.mark.parametrize(("values", "keys"), [(2e4, 1), (1e-6, 1), (1e25, 1e10), (1e-25, 1e-9)])
def test_fp16_rings_have_the_range_of_fp32(values, keys):
    run, first_value = Run(ONE_HEAD, 1, 3, z=None, norm_weight=None), 2 * ONE_HEAD.H * 128
    run.x["state"].zero_(), run.x["conv_state"].zero_()

    def scale(token):
        token["mixed_qkv"][:, :first_value] *= keys
        token["mixed_qkv"][:, first_value:] *= values

    run.check(4, scale)


@given(st.integers(2, 32))
def test_an_age_gives_the_entries_that_a_ring_holds(length):
    start = count = 0
    for age in range(3 * length):
        assert deferred.entries_of(age, length) == (start, count)
        start, count = ((start + count) % length, 1) if count == length - 1 else (start, count + 1)


@pytest.mark.parametrize(
    ("length", "change", "error", "said"),
    [
        (1, lambda x: {}, UnsupportedError, "length L of 2 to 32"),
        (2, lambda x: {"ages": x["ages"][:1]}, ValueError, "`ages`"),
        (2, lambda x: {"z": None}, ValueError, "`z` and `norm_weight`"),
        (2, lambda x: {n: x[n].bfloat16() for n in POOLS[1:3]}, UnsupportedError, "`d_cache`"),
    ],
)
def test_bad_arguments(length, change, error, said):
    x = arguments(Inputs(ONE_HEAD, DEVICE), 2, length)
    with pytest.raises(error, match=said):
        deferred_step(**x | change(x))


@pytest.mark.parametrize("function", [deferred_step, reference.deferred_step])
def test_rings_may_lie_apart_from_the_slots(function):
    by_slot = arguments(Inputs(ONE_HEAD, DEVICE), 3, 3)
    apart = cloned(by_slot) | {name: by_slot[name][:2].clone() for name in POOLS[1:]}
    apart["ring_indices"] = slots(1, 0, 2, 7)
    for age in range(3):
        found = [function(**x | {"ages": slots(age, age, age)}) for x in (by_slot, apart)]
        assert same_bits(found[0][:2], found[1][:2]) and found[1][2].isnan().all()
    before, live = apart["state"].clone(), by_slot["indices"]
    for x in (by_slot, apart):
        rows = live[None], live[None], slots(2, 2, 2), slots(1, 1, 1)
        own = x["ring_indices"][:3] if x is apart else None
        RingFolder([[x[name] for name in POOLS]]).fold(*rows, ring_indices=own)
    assert same_bits(by_slot["state"][live[:2]], apart["state"][live[:2]])
    assert same_bits(before[live[2]], apart["state"][live[2]])
