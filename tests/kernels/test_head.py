"""`topk` must give what a pass over all rows would, whatever is done to mislead its screen."""

from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gdn_decode import ScreenedHead, UnsupportedError, head, reference
from gdn_decode.head import copies
from gdn_decode.head.scratch import scratch_for
from gdn_patch.measure.head.layer import USUAL_SHARE, Layer, head_and_tokens
from support.numerics import BF16, DEVICE, FP16, FP32, ON_GPU, same_bits

INF, NAN = torch.inf, torch.nan
V, C = (20000, 1000) if ON_GPU else (600, 40)


def drawn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def whole(*shape, most, seed=0):
    """Their products sum exactly in fp32, so that the reference has our very bits, ties too."""
    return (drawn(*shape, seed=seed) * most / 2).round().clamp(-most, most)


def assert_exact(x, weight, k, bias=None, dtype=BF16):
    x, weight = x.to(dtype), weight.to(dtype)
    built = ScreenedHead(weight, drafts=False, most_tokens=16 if len(x) <= 16 else 32)
    values, ids = built.topk(x, k, bias)
    exact_values, exact_ids = reference.head_topk(x, weight, k, bias)
    assert ids.tolist() == exact_ids.tolist()
    torch.testing.assert_close(values, exact_values, rtol=0, atol=0, equal_nan=True)


def survivors(function, *arguments):
    with mock.patch.object(head, "launcher", wraps=head.launcher) as spy:
        function(*arguments)
    return spy.call_args.args[0].scratch[0].item()


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_a_worked_example(dtype):
    weight = torch.tensor([[1, 0], [0, 2], [1, 1], [2, 0]], dtype=dtype, device=DEVICE)
    x = torch.tensor([[1, 2], [3, 1]], dtype=dtype, device=DEVICE)
    bias = torch.tensor([[2, 0, 0, 0.5], [0, 0, 0, -INF]], device=DEVICE)
    values, ids = (built := ScreenedHead(weight)).topk(x, 4, bias)
    assert values.tolist() == [[4, 3, 3, 2.5], [4, 3, 2, -INF]]
    assert ids.tolist() == [[1, 0, 2, 3], [2, 0, 1, 3]]
    assert built.draft(x).tolist() == [1, 3]


@settings(max_examples=6)
@example(32, 2, 9, True, 0)  # the last token has the sign bit of a word
@given(st.integers(1, 32), st.integers(1, 64), st.integers(1, 100), st.booleans(), st.integers(0))
def test_any_batch_and_k(B, k, most, has_bias, seed):
    seed, k = seed % 2**31, k if ON_GPU or B < 3 else min(k, 3)  # the interpreter takes its time
    bias = whole(B, V, most=most, seed=seed + 2) if has_bias else None
    assert_exact(whole(B, C, most=most, seed=seed), whole(V, C, most=most, seed=seed + 1), k, bias)


def misleading():
    """One x and rows whose roundings all point along it, so that Cauchy-Schwarz is tight.

    In the copy the last row has nothing and the others have more. In truth it is the best.
    """
    weight = torch.zeros(256, 256, device=DEVICE)
    weight[:, :2] = torch.tensor([[127.0, -127], [-127, 127]], device=DEVICE).repeat(128, 1)
    weight[:, 2:] = 0.5 + 2**-7
    weight[:, 2:40] = -0.5 + 2**-7
    weight[-1, 2:] = 0.5 - 2**-7
    x = torch.ones(1, 256, device=DEVICE).index_fill(1, torch.arange(2, device=DEVICE), 0)
    return x, weight


@pytest.mark.parametrize("margin", [copies._MARGIN, 0.8], ids=["the bound", "a smaller one"])
def test_the_bound_holds_where_it_is_tight(monkeypatch, margin):
    def plain(columns, weight, fill=copies.fill_columns):
        fill(columns, weight)
        columns[0], columns[1] = 1, 0

    monkeypatch.setattr(copies, "fill_columns", plain)  # the proof holds for any gains and mean
    monkeypatch.setattr(copies, "_MARGIN", margin)
    x, weight = (each.bfloat16() for each in misleading())
    assert reference.head_draft(x, weight).item() == 255
    assert (ScreenedHead(weight).topk(x, 1)[1].item() == 255) == (margin > 1)


def test_columns_of_x_that_its_rounding_drops_still_count():
    x, weight = torch.ones(1, C, device=DEVICE), whole(V, C, most=1)
    x[0, 0], weight[:, 0], weight[:, 1] = 2**20, weight[:, 0].abs().neg(), 0
    weight[::2, 0] = 0
    assert_exact(x, weight, 5)


@pytest.mark.parametrize(("of_x", "of_weight"), [(-120, 0), (-60, -60), (40, -40), (-50, 50)])
def test_numbers_at_the_ends_of_the_range(of_x, of_weight):
    assert_exact(whole(1, C, most=9) * 2.0**of_x, whole(V, C, most=9, seed=1) * 2.0**of_weight, 3)


def test_ties_go_to_the_lower_id():
    weight = drawn(4, C).round().repeat(V // 4, 1)
    assert_exact(torch.stack([weight[1], 0 * weight[1]]), weight, 7)


def test_a_nan_or_an_infinity_is_ranked_and_stays_in_its_row():
    x, weight, bias = whole(3, C, most=9), whole(V, C, most=9, seed=1), whole(3, V, most=9, seed=2)
    x[1, 3], x[:, 0], weight[70, 0], weight[90, 0], weight[110, 1] = NAN, 1, INF, -INF, NAN
    bias[2, 300], bias[2, 200], bias[2, 70] = INF, NAN, -INF
    assert_exact(x, weight, 6, bias)


def test_a_mask_that_allows_fewer_than_k_is_still_quick():
    x, weight = whole(1, C, most=9).bfloat16(), whole(V, C, most=9, seed=1).bfloat16()
    bias = torch.full((1, V), -INF, device=DEVICE)
    bias[0, 400:403] = 0
    assert_exact(x, weight, 5, bias)
    assert survivors(ScreenedHead(weight).topk, x, 5, bias) == 3 + 5


def test_a_shared_row_and_a_few_large_columns_do_not_blunt_the_screen():
    """Trained heads have both."""
    sizes = torch.ones(C, device=DEVICE).index_fill(0, torch.arange(2, device=DEVICE), 64)
    weight = ((drawn(5000, C) + 20 * drawn(C, seed=1)) * sizes).half()
    x, built = (drawn(2, C, seed=2) / sizes).half(), ScreenedHead(weight)
    assert survivors(built.topk, x, 1) < 20
    assert survivors(built.draft, x) < 250
    assert torch.equal(built.draft(x), reference.head_draft(x, weight))


def test_a_padding_row_does_not_slow_the_drafts():
    weight, x = drawn(5000, C).half(), drawn(3, C, seed=1).half()
    x[1], x[2] = 0, torch.nan
    built = ScreenedHead(weight)
    ids = built.draft(x)
    assert ids[0] == reference.head_draft(x[:1], weight) and 0 <= ids.min() <= ids.max() < 5000
    assert survivors(built.draft, x) < 250


def test_new_weights_in_the_same_memory_only_slow_it_down_until_a_refresh():
    weight, x = whole(V, C, most=9).bfloat16(), whole(1, C, most=9, seed=1).bfloat16()
    built = ScreenedHead(weight)
    weight.neg_()
    best = reference.head_draft(x, weight)
    assert built.topk(x, 1)[1][0] == best and survivors(built.topk, x, 1) == V
    built.refresh()
    assert survivors(built.topk, x, 1) < V // 10
    assert built.topk(x, 1)[1][0] == best == built.draft(x)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (dict(k=65), UnsupportedError, "at most 64"),
        (dict(k=0), ValueError, "expected 1 to"),
        (dict(x=torch.zeros(17, 8)), UnsupportedError, "at most 16 tokens"),
        (dict(x=torch.zeros(8)), ValueError, r"\[B, C\]"),
        (dict(x=torch.zeros(1, 9, dtype=BF16)), ValueError, "C=8"),
        (dict(x=torch.zeros(1, 8, dtype=FP16)), UnsupportedError, "bfloat16"),
        (dict(bias=torch.zeros(1, 99)), ValueError, "vocabulary=100"),
        (dict(bias=torch.zeros(1, 100, dtype=BF16)), UnsupportedError, "float32"),
    ],
)
def test_it_names_what_is_wrong_with_a_call(change, error, words):
    built = ScreenedHead(torch.zeros(100, 8, dtype=BF16, device=DEVICE))
    call = dict(x=torch.zeros(1, 8, dtype=BF16), k=1) | change
    with pytest.raises(error, match=words):
        built.topk(**{name: x.to(DEVICE) if name != "k" else x for name, x in call.items()})


def test_it_names_what_is_wrong_with_a_head():
    with pytest.raises(UnsupportedError, match="bfloat16"):
        ScreenedHead(torch.zeros(4, 4, dtype=FP32))
    with pytest.raises(UnsupportedError, match="1048576 rows"):
        ScreenedHead(torch.empty(2**20 + 1, 1, dtype=BF16))
    with pytest.raises(ValueError, match="drafts=False"):
        ScreenedHead(x := torch.zeros(4, 4, dtype=BF16), drafts=False).draft(x)
    with pytest.raises(UnsupportedError, match=r"one of \(16, 32\), got 64"):
        ScreenedHead(x, most_tokens=64)
    assert scratch_for(2**20, 2**14, 32).size(32) < 2**31


@pytest.mark.gpu
def test_replays_of_one_graph_give_the_bits_of_a_head_that_rules_nothing_out(monkeypatch):
    built, tokens = head_and_tokens(Layer(C=1024), DEVICE, USUAL_SHARE)
    monkeypatch.setattr(copies, "_MARGIN", INF)
    unscreened = ScreenedHead(built.weight, drafts=False)
    inputs = [tokens[:4], 0 * tokens[:4], drawn(4, 1024).bfloat16(), tokens[4:8] * 2.0**40]
    expected = [unscreened.topk(each, 64) for each in inputs]
    assert survivors(unscreened.topk, inputs[0], 64) == len(built.weight)
    assert survivors(built.topk, tokens[:1], 20) == round(USUAL_SHARE * len(built.weight))
    x = inputs[0].clone()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        built.topk(-x, 64)  # it leaves other numbers in the same scratch memory
        found = built.topk(x, 64)
    for replay in range(1000):
        x.copy_(inputs[replay % 4])
        graph.replay()
        assert all(map(same_bits, found, expected[replay % 4]))
