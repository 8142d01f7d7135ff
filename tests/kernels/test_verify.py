"""`verify_tokens` and `RingFolder` against plain steps in float64."""

import copy
import functools
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gdn_decode import RingFolder, UnsupportedError, reference, verify_tokens
from gdn_decode.delta_rule.reference import gated_norm
from gdn_patch.measure.accuracy import error_limit, in_float64, worst_head_error
from gdn_patch.measure.ops.replay import HALF_READS_ERROR, RING_ERROR
from gdn_patch.measure.ops.verify import (
    POOLS,
    accept,
    conv_arguments,
    conv_error,
    exact_step,
    settle,
    step_inputs,
)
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
    shifted,
    slots,
)

ONE_HEAD = QWEN if ON_GPU else Layer(1, 1)
NAN = float("nan")
SHARED_WITH_A_STEP = "A_log", "dt_bias", "scale", "state"
both_ways = pytest.mark.parametrize("half_reads", [False, True])


class Run:
    """Its rings start out as NaN, as a host's may."""

    def __init__(self, layer, rows, window=4, most=4, half_reads=False):
        self.inputs = Inputs(layer, DEVICE)
        self.x = self.inputs.verify([1] * rows, window, most) | {"half_reads": half_reads}
        for name in POOLS[1:]:
            self.x[name].fill_(NAN)
        self.exact = in_float64(self.x)
        self.limit = HALF_READS_ERROR if half_reads else RING_ERROR
        self.rounding = error_limit(layer.state_dtype)

    def step(self, lengths, accepted, change=lambda _: None, check=True):
        x, accepted = self.x, slots(*accepted)
        x |= step_inputs(self.inputs, lengths)
        change(x)
        expected = exact_step(self.exact, x, accepted)
        self.limit += self.rounding  # a fold may round the checkpoint
        out = verify_tokens(**x)
        if check and sum(lengths):
            assert_close(out, expected, 2, self.limit)
        accept(x, accepted)

    def assert_state_is_right(self):
        settle(self.x)
        assert_close(self.x["state"], self.exact["state"], 2, self.limit + self.rounding)


@st.composite
def cases(draw):
    H, ratio = draw(st.sampled_from([(1, 1), (1, 3), (2, 1)]))
    K, V = (draw(st.sampled_from([5, 16, 24, 64, 256])) for _ in range(2))
    state, inputs = (draw(st.sampled_from([FP32, BF16, FP16])) for _ in range(2))
    most = draw(st.sampled_from([1, 3, 8, 16]))
    window = draw(st.sampled_from([most, most + 1, 32]))
    row = st.integers(0, most).flatmap(lambda n: st.tuples(st.just(n), st.integers(0, n)))
    steps = draw(st.lists(st.tuples(row, row), min_size=2, max_size=2))
    return Layer(H, H * ratio, K, V, state, inputs), window, most, steps


@settings(max_examples=8)
@given(cases())
def test_any_sizes_lengths_and_rejections(case):
    layer, window, most, steps = case
    run = Run(layer, 2, window, most)
    run.x["ring_start"].fill_(window + most - 1)
    for rows in [[(most, most)] * 2, *steps]:
        run.step(*zip(*rows, strict=True))
    run.assert_state_is_right()


@both_ways
def test_rows_of_0_to_8_tokens_go_round_the_ring(half_reads):
    run = Run(ONE_HEAD, 3, 8, 8, half_reads)
    for step in range(5):
        lengths = [8, step, (5 * step + 3) % 9]
        run.step(lengths, [7, min(step, 1), lengths[2]])
    run.assert_state_is_right()


@pytest.mark.parametrize(
    ("values", "keys"), [(2e4, 1), (1e-6, 1), (1e25, 1e10), (1e-25, 1), (1, 1e-9)]
)
def test_fp16_rings_have_the_range_of_fp32(values, keys):
    run = Run(ONE_HEAD, 1)
    for pool in (run.x["state"], run.exact["state"]):
        pool.zero_()

    def scale(x):
        x["mixed_qkv"][:, : 2 * ONE_HEAD.H * 128] *= keys
        x["mixed_qkv"][:, 2 * ONE_HEAD.H * 128 :] *= values

    for lengths in ([2], [2], [3]):
        run.step(lengths, lengths, scale)
    run.assert_state_is_right()


@pytest.mark.parametrize("rate", [0, 1e-7, 90, 1e30])
def test_the_slowest_and_fastest_decays(rate):
    run = Run(ONE_HEAD, 1)
    for x in (run.x, run.exact):
        x["A_log"].fill_(rate).log_(), x["dt_bias"].zero_()
    run.exact["A_log"] = run.x["A_log"].double()
    for _ in range(2):  # only the second token decays
        run.step([4], [3], lambda x: x["a"].fill_(-100 if rate > 1 else 0)[1].fill_(1))
    run.assert_state_is_right()


@both_ways
def test_a_rejected_token_leaves_no_trace_even_if_it_is_nan(half_reads):
    found = []
    for value in (NAN, 1):
        run = Run(ONE_HEAD, 1, half_reads=half_reads)
        outputs = []
        for _ in range(2):
            run.x |= step_inputs(run.inputs, [4])
            for name in ("mixed_qkv", "a", "b"):
                run.x[name][2] = value
            outputs.append(verify_tokens(**run.x)[:2])
            accept(run.x, 2)
        settle(run.x)
        found.append([*outputs, run.x["state"]])
    assert all(x.isfinite().all() and same_bits(x, y) for x, y in zip(*found, strict=True))


@pytest.mark.parametrize("function", [verify_tokens, reference.verify_tokens])
def test_empty_rows_overlong_rows_and_tokens_outside_change_nothing(function):
    x = Inputs(ONE_HEAD, DEVICE).verify([1, 0, 5, 1]) | {"half_reads": True}
    x |= {"cu_seqlens": x["cu_seqlens"][1:4], "indices": x["indices"][1:]}
    x["ring_count"][x["indices"][1]] = 16
    before = cloned(x)
    function(**x)
    assert x["out"][1:6].isnan().all() and same_bits(x["out"][::6], before["out"][::6])
    assert all(same_bits(x[name], before[name]) for name in (*POOLS, "ring_start", "ring_count"))


@pytest.mark.parametrize("function", [verify_tokens, reference.verify_tokens])
@pytest.mark.parametrize("gate", ["silu", "sigmoid"])
def test_the_fused_norm(function, gate):
    inputs = Inputs(QWEN, DEVICE)
    x, z, weight = inputs.verify([3]), inputs.normal(3, 2, QWEN.HV, 128)[:, 1], inputs.normal(128)
    expected = gated_norm(exact_step(in_float64(x), x, slots(3)), z, weight, 1e-3, gate)
    out = function(**x, z=z, norm_weight=weight, norm_eps=1e-3, gate=gate)
    assert_close(out, expected, 1, 3e-5)


@pytest.mark.parametrize(
    ("change", "error", "said"),
    [
        (lambda x: {"window": 20}, UnsupportedError, "room for 0"),
        (lambda x: {"window": 9}, UnsupportedError, "no more than the window"),
        (lambda x: {"ring_count": x["ring_count"][1:]}, ValueError, "`ring_count`.*slots=3"),
        (lambda x: {"indices": x["indices"][1:]}, ValueError, "`indices`"),
        (lambda x: {"d_cache": x["d_cache"].bfloat16()}, UnsupportedError, "`d_cache`.*float16"),
        (lambda x: {"z": x["out"]}, ValueError, "both or neither"),
        (lambda x: {"half_reads": True, "state": x["state"].half()}, ValueError, "float32 state"),
    ],
)
def test_bad_arguments(change, error, said):
    x = Inputs(QWEN, DEVICE).verify([1, 2])
    with pytest.raises(error, match=said):
        verify_tokens(**x | change(x))


@functools.cache
def layers_to_fold(half_reads):
    """Three layers, whose slots 1 and 2 hold 3 tokens, with the state after each number of them."""
    runs, states = [Run(ONE_HEAD, 5, half_reads=half_reads) for _ in range(3)], []
    for layer, run in enumerate(runs):
        run.x["state"] *= layer + 1
        run.exact["state"] *= layer + 1
        run.x["indices"], run.x["ring_start"][:] = slots(1, 2), 6
        run.x |= step_inputs(run.inputs, [3, 3])
        after = [run.exact | {"state": run.exact["state"].clone()} for _ in range(4)]
        for count, exact in enumerate(after):
            exact_step(exact, run.x, slots(count, count))
        reference.verify_tokens(**run.x)
        states.append([exact["state"] for exact in after])
    return [[run.x[name] for name in POOLS] for run in runs], states


@pytest.mark.parametrize(
    ("half_reads", "way"),
    [
        (False, "copied"),
        (False, "unaligned"),
        (True, "table"),
        (True, "compiled"),
        (True, "reference"),
    ],
)
def test_a_fold_changes_only_the_destinations_of_all_layers(half_reads, way):
    pools, states = copy.deepcopy(layers_to_fold(half_reads))
    if way == "unaligned":
        pools = [[shifted(tensor) for tensor in pool] for pool in pools]
    folder = copy.deepcopy(RingFolder(pools)) if way == "copied" else RingFolder(pools)
    pools, before = folder.pools, copy.deepcopy(pools)
    fold = {
        "compiled": torch.compile(folder.fold, fullgraph=True, backend="aot_eager"),
        "reference": lambda *rows, **named: reference.fold(pools, *rows, **named),
    }.get(way, folder.fold)
    # (source, destination, count): a snapshot, in place, a copy, and four that are skipped
    rows = [(1, 3, 2), *[(1, 1, -1)] * 16, (2, 2, 3), (4, 5, 0), (0, 4, 1), (1, 0, 1), (1, 6, 1)]
    source, destination, count = (slots(*column) for column in zip(*rows, strict=True))
    start = torch.full_like(count, 6)
    fold(source.expand(3, -1), destination.repeat(3, 1), start, count, half_reads=half_reads)
    limit = HALF_READS_ERROR if half_reads else RING_ERROR
    for (state, *rings), (old, *old_rings), exact in zip(pools, before, states, strict=True):
        assert_close(state[3], exact[2][1], 2, limit)
        assert_close(state[2], exact[3][2], 2, limit)
        assert same_bits(state[[0, 1, 4, 5]], old[[0, 1, 4, 4]])
        assert all(map(same_bits, rings, old_rings))


def test_a_folder_refuses_layers_that_differ_and_tables_that_do_not_fit():
    x = Inputs(QWEN, DEVICE).verify([1])
    pool, one = [x[name] for name in POOLS], slots(1)
    with pytest.raises(ValueError, match="expected all layers as"):
        RingFolder([pool, [x["state"].half(), *pool[1:]]])
    with pytest.raises(ValueError, match="`pools`"):
        RingFolder([])
    with pytest.raises(ValueError, match=r"`source`.*layers=2"):
        RingFolder([pool, pool]).fold(one[None], one[None], one, one)


@pytest.mark.gpu
@both_ways
def test_the_states_error_stays_flat_over_4096_steps(half_reads):
    """Half of the rows pass through SiLU, which makes their keys alike."""
    run, errors = Run(Layer(2, 8), 4, 16, 4, half_reads), []
    run.x["A_log"].copy_(torch.logspace(-6, -1, 8).log()), run.x["dt_bias"].zero_()
    run.x["state"].zero_()
    run.exact = in_float64(run.x)
    accepted = torch.randint(1, 5, (4096, 4), generator=torch.Generator().manual_seed(0))
    for step, counts in enumerate(accepted.tolist(), 1):
        silu = torch.nn.functional.silu
        run.step([4] * 4, counts, lambda x, f=silu: f(x["mixed_qkv"][:8], True), check=False)
        if step % 512 == 0:
            settle(settled := cloned(run.x))
            errors.append(worst_head_error(settled["state"], run.exact["state"], 2).value)
    print("state errors:", *(f"{error:.2e}" for error in errors))
    assert max(errors) <= (2e-3 if half_reads else 1e-3)
    assert max(errors[4:]) <= 1.25 * max(errors[:4])


@pytest.mark.parametrize(("width", "channels_first"), [(4, False), (2, True)])
def test_with_its_conv_it_gives_what_decode_steps_of_the_accepted_tokens_do(width, channels_first):
    layer = Layer(2, 6) if ON_GPU else Layer(1, 2, 16, 16)
    inputs = Inputs(replace(layer, dtype=FP16, channels_first=channels_first), DEVICE)
    x = inputs.verify([1, 1], 4, 4) | conv_arguments(inputs, 2, width)
    x |= {"conv_bias": inputs.normal(layer.qkv_width), "num_accepted_tokens": slots(1, 1)}
    x["workspace"] = torch.zeros(2, layer.H, dtype=torch.int32, device=DEVICE)
    plain = in_float64({n: x[n] for n in x if n.startswith("conv") or n in SHARED_WITH_A_STEP})
    for lengths, accepted in (([4, 2], [3, 1]), ([1, 4], [1, 4]), ([3, 3], [2, 1])):
        out, first = verify_tokens(**(x := x | step_inputs(inputs, lengths))), 0
        for row, count in enumerate(accepted):
            for t in range(first, first + count):
                token = {name: x[name][t, None].double() for name in ("mixed_qkv", "a", "b", "out")}
                exact = reference.decode_step(**token, **plain, indices=x["indices"][row, None])
                assert_close(out[t, None], exact, 2, 2 * torch.finfo(FP16).eps)
            first += lengths[row]
        accept(x, counts := slots(*accepted))
        x["num_accepted_tokens"] = counts
        assert not x["workspace"].any()


def test_the_conv_stays_inside_its_history_whatever_the_counts():
    inputs = Inputs(ONE_HEAD, DEVICE)
    x = inputs.verify([2, 3, 1, 2], 4, 4) | conv_arguments(inputs, 4, most=2)
    x["num_accepted_tokens"], x["indices"][3] = slots(99, 1, -5, 1), 0
    exact = cloned(x)
    out, expected = verify_tokens(**x), reference.verify_tokens(**exact)
    assert out[2:5].isnan().all() and not out[6:].any()  # too long for the history, and padding
    assert_close(out[[0, 1, 5]], expected[[0, 1, 5]].double(), 2, 2 * torch.finfo(BF16).eps)
    assert same_bits(x["conv_state"], exact["conv_state"])
    with pytest.raises(ValueError, match="got a part"):
        verify_tokens(**x | {"num_accepted_tokens": None})


@pytest.mark.gpu
@pytest.mark.parametrize("most", [4, 16])
def test_the_heads_that_share_a_history_never_see_each_others_writes(most):
    inputs = Inputs(Layer(16, 48), DEVICE)
    x = inputs.verify([most, 1, 3] * 8, 16, most) | conv_arguments(inputs, 24, most=most)
    history = x["conv_state"].clone()
    assert conv_error(x).passed
    expected = x["out"].clone(), x["conv_state"].clone()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        x["conv_state"].copy_(history)
        x["mixed_qkv"].neg_()
        verify_tokens(**x)  # it leaves other numbers in the scratch memory
        x["conv_state"].copy_(history)
        x["mixed_qkv"].neg_()
        verify_tokens(**x)
        wrong = (x["out"] != expected[0]).sum() + (x["conv_state"] != expected[1]).sum()
    assert not sum(graph.replay() or wrong.clone() for _ in range(2000))


@pytest.mark.parametrize("function", [verify_tokens, reference.verify_tokens])
def test_rings_may_lie_apart_from_the_slots(function):
    by_slot = Inputs(ONE_HEAD, DEVICE).verify([3] * 3, 4, 4)
    apart = cloned(by_slot) | {name: by_slot[name][:2].clone() for name in POOLS[1:]}
    apart["ring_indices"] = slots(1, 0, -1)
    for _ in range(3):
        found = [function(**x) for x in (by_slot, apart)]
        assert same_bits(found[0][:6], found[1][:6]) and found[1][6:].isnan().all()
        for x in (by_slot, apart):
            accept(x, slots(2, 3, 1))
