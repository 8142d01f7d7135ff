"""Paged attention with shared prefixes: it is right, and it reads a prefix once."""

import math
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gdn_decode import attention, paged_attention
from gdn_decode.attention import prefixes
from gdn_decode.attention.prefixes import scratch
from gdn_decode.attention.prefixes.schedules import ONE
from gdn_decode.launch import gpu_of
from gdn_patch.measure.attention.layer import Inputs, Layer
from gdn_patch.measure.ops.prefixes import RECORD
from support import attending, interpreter
from support.attending import SMALL, places, right
from support.numerics import BF16, DEVICE, FP16, ON_GPU, same_bits

NAN = float("nan")


def batch(queries, lengths, copies=(), layer=SMALL, **changes):
    """Each of `copies` is (request, an earlier one, the keys with which both begin)."""
    x = attending.batch(queries, lengths, layer, share_prefixes=True, **changes)
    for row, source, keys in copies:
        blocks = slice(keys // layer.block)
        x["block_table"][row, blocks] = x["block_table"][source, blocks]
    sizes = {"max_query_len": x["max_query_len"], "share_prefixes": True}
    return x | {"workspace": attention.new_workspace(x["q"], x["k_cache"], **sizes).fill_(NAN)}


def noted(x):
    return x["workspace"][: scratch.CELLS.value].view(torch.int32).tolist()


def groups(x):
    """Each one's keys and requests."""
    words, found = noted(x), {}
    for number in range(words[scratch.TO_JOIN.value]):
        if (group := words[scratch.SHARED_SEGMENT.value + number]) >= 0:
            row = words[scratch.REQUEST_OF.value + words[scratch.JOINED.value + number]]
            found.setdefault(group, set()).add(row)
    keys = words[scratch.HIGH.value :: scratch.RECORD.value]
    return [(keys[group], sorted(rows)) for group, rows in found.items()]


def divided(programs, rows):
    schedule = ONE.schedules(SMALL.shape, gpu_of(torch.device(DEVICE))).at(1)
    return prefixes.launcher.held_to(schedule._replace(programs=programs, rows=rows))


def test_it_finds_several_groups_among_other_requests():
    copies = (3, 0, 256), (5, 0, 256), (4, 1, 128)
    right(x := batch([1, 4, 2, 16, 1, 3], [300, 200, 310, 280, 129, 400], copies))
    assert groups(x) == [(256, [0, 3, 5]), (128, [1, 4])]
    own_keys_from = noted(x)[scratch.LOW.value :: scratch.RECORD.value][2:8]  # after the groups
    assert own_keys_from == [256, 128, 0, 256, 128, 256]


@pytest.mark.parametrize(
    ("copies", "staying"),
    [
        ([(1, 0, 512), (2, 0, 512), (3, 0, 128)], [0, 1, 2]),
        ([(1, 0, 128), (2, 1, 512), (3, 1, 512)], [1, 2, 3]),
    ],
)
def test_one_that_leaves_early_does_not_shorten_the_prefix_of_the_others(copies, staying):
    right(x := batch([1] * 4, [520] * 4, copies))
    assert groups(x) == [(512, staying)]


def test_equal_blocks_after_a_difference_are_no_prefix():
    x = batch([1, 1], [400, 400], [(1, 0, 384)])
    x["block_table"][1, 12] = 0
    right(x)
    assert groups(x) == [(192, [0, 1])]


def test_keys_that_some_query_must_not_see_stay_its_own():
    right(x := batch([1, 16], [400, 260], [(1, 0, 400)]))
    ((keys, rows),) = groups(x)
    assert 260 - 16 - 64 < keys <= 260 - 16 and rows == [0, 1]


@pytest.mark.parametrize(("programs", "rows"), [(1, 64), (3, 64), (40, 64), (7, 128), (40, 128)])
def test_any_division_of_the_work_counts_each_key_and_the_sink_once(programs, rows):
    """A group of two tiles, with a token that lies in both, or of one whose steps cost more."""
    layer, sinks = Layer(6, 1, 64, FP16, block=16), torch.full([6], math.log(99), device=DEVICE)
    x = batch([7, 5, 1], [270, 330, 500], [(1, 0, 256)], layer, sinks=sinks)
    with divided(programs, rows):
        right(x, layer)
        x["q"].zero_(), x["v_cache"].fill_(1)
        seen = torch.tensor([*range(264, 271), *range(326, 331), 500], device=DEVICE)
        found = paged_attention(**x | {"out": x["out"].float()})
    torch.testing.assert_close(found[:, 5, 0], seen / (seen + 99))


def test_nans_of_one_request_reach_no_other_in_its_group():
    x = batch([2, 2, 2], [300, 300, 300], [(1, 0, 256), (2, 0, 256)])
    sound = right(x)[2:].clone()
    x["q"][:2] = NAN
    for cache in (x["k_cache"], x["v_cache"]):
        for stale in (places(x, 0, 256, 304), places(x, 1, 300, 304), 0):
            cache[stale] = NAN
    assert same_bits(paged_attention(**x)[2:], sound)


@pytest.mark.parametrize("q_is_fp8", [True, False])
def test_each_request_of_a_group_keeps_its_own_scales(q_is_fp8):
    layer = Layer(4, 2, 64, FP16, fp8=True, block=16)
    if not RECORD.applies(ONE, layer):
        pytest.skip("needs FP8")
    x = batch([2, 9], [200, 140], [(1, 0, 128)], layer)
    per_head = torch.tensor([[0.5, 0.25], [1, 0.5]], device=DEVICE)
    x |= {"q_scale": per_head, "k_scale": per_head.T, "v_scale": 3 * per_head}
    right(x if q_is_fp8 else x | {"q": x["q"].half()}, layer)
    assert groups(x) == [(128, [0, 1])]


def test_padding_and_queries_without_keys_give_zero():
    x = batch([2, 4, 0, 3], [9, 1, 0, 9])
    x["cu_seqlens_q"][0], x["cu_seqlens_q"][-1] = 1, 6
    x["q"][6:] = NAN
    assert right(x).flatten(1).any(1).tolist() == [False, True] + [False] * 3 + [True] + [False] * 3


def test_a_bound_on_the_queries_that_is_too_low_skips_nothing():
    x = batch([40, 1, 5], [300] * 3, [(1, 0, 256), (2, 0, 256)], max_query_len=1)
    right(x)
    assert groups(x) == [(256, [1, 2])]


def test_tables_that_make_no_sense_reach_no_memory_outside_the_tensors():
    x = batch([3] * 4, [200] * 4, [(1, 0, 128), (3, 2, 128)])
    x["block_table"] = x["block_table"][:, :13].clone()
    x["seq_lens"][0], x["cu_seqlens_q"][-1] = 10**6, 99
    x["block_table"][2:, :2] = x["block_table"].new_tensor([len(x["k_cache"]), -1])
    with nullcontext() if ON_GPU else interpreter.watched_memory():
        right(x)
        x["cu_seqlens_q"].copy_(x["seq_lens"].new_tensor([0, 12, 0, 12, 0]))
        assert paged_attention(**x).isnan().all()


def test_later_layers_use_the_first_ones_groups():
    x = batch([1, 3], [300, 280], [(1, 0, 256)])
    right(x)
    other = Inputs(SMALL, DEVICE, seed=1).batch([1, 3], [300, 280])
    x |= {name: other[name] for name in ("q", "k_cache", "v_cache")}
    again = right(x | {"same_batch": True}).clone()
    assert same_bits(again, paged_attention(**x))


def test_a_workspace_without_groups_for_these_shapes_gives_nan_and_no_wrong_number():
    x = batch([1, 3], [300, 280], [(1, 0, 256)])
    assert paged_attention(**x, same_batch=True).isnan().all()
    right(x)
    assert paged_attention(**RECORD.rows.first(1, x), same_batch=True).isnan().all()
    right(x | {"share_prefixes": False})
    assert paged_attention(**x, same_batch=True).isnan().all()


@pytest.mark.parametrize("changes", [{"workspace": None}, {"share_prefixes": False}])
def test_same_batch_needs_what_it_refers_to(changes):
    with pytest.raises(ValueError, match=r"^`same_batch`"):
        paged_attention(**batch([1], [20]) | changes, same_batch=True)


def test_an_ordinary_workspace_is_too_small():
    x = batch([1], [20])
    x["workspace"] = attention.new_workspace(x["q"], x["k_cache"], max_query_len=1)
    with pytest.raises(ValueError, match=r"^`workspace`"):
        paged_attention(**x)


@pytest.mark.parametrize("changes", [{"window": 200}, {"splits": 2}, {"max_query_len": 17}])
def test_where_it_shares_nothing_it_gives_the_ordinary_bits(changes):
    x = batch([1, 3], [300, 280], [(1, 0, 256)], **changes) | {"workspace": None}
    assert same_bits(right(x).clone(), paged_attention(**x | {"share_prefixes": False}))


def test_groups_and_prefixes_may_be_longer_than_one_scan():
    queries = [int(row in (3, 17, 40)) for row in range(41)]
    right(x := batch(queries, [330 * n for n in queries], [(17, 3, 320), (40, 3, 320)]))
    assert groups(x) == [(320, [3, 17, 40])]


def test_any_strides():
    layer = Layer(4, 2, 64, FP16, block=16, sinks=True)
    x = batch([3, 7], [150, 140], [(1, 0, 128)], layer) | {"workspace": None}
    right(attending.reversed_with_gaps(x), layer)


@settings(max_examples=8)
@given(
    sizes=st.lists(st.tuples(st.integers(0, 16), st.integers(0, 300)), min_size=2, max_size=4),
    common=st.randoms(use_true_random=False),
    group=st.sampled_from([1, 4, 7]),
    dtype=st.sampled_from([BF16, FP16]),
    block=st.sampled_from([48, 64]),
)
def test_any_tree_of_prefixes_is_close_to_float64(sizes, common, group, dtype, block):
    layer = Layer(group, 1, 64, dtype, block=block, sinks=True)
    queries, lengths = [1] + [n for n, _ in sizes], [500] + [200 + keys for _, keys in sizes]
    copies = [(n, common.randrange(n), common.randint(128, 500)) for n in range(1, len(queries))]
    right(batch(queries, lengths, copies, layer), layer)


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 4])
def test_a_graph_captured_on_short_requests_finds_the_groups_of_later_ones(queries):
    copies = (1, 0, 16384), (4, 0, 16384), (3, 2, 2400)
    x = batch([queries] * 8, [40000, 17000, 3000, 3000, 18000, 64, 65, 1], copies, Layer())
    lengths = x["seq_lens"].clone()
    x["seq_lens"].fill_(1)
    paged_attention(**x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = [paged_attention(**x | {"out": None}, same_batch=n > 0) for n in range(3)]
    x["seq_lens"].copy_(lengths)[-2:] = 0
    x["cu_seqlens_q"][-2:] = 6 * queries
    expected = right(x | {"workspace": None}, Layer())
    for _ in range(300):
        x["workspace"].fill_(NAN)
        graph.replay()
        assert all(same_bits(found, expected) for found in captured)
    assert groups(x) == [(16128, [0, 1, 4]), (2304, [2, 3])]


@pytest.mark.gpu
@pytest.mark.parametrize("requests", [33, prefixes.MOST_REQUESTS, prefixes.MOST_REQUESTS + 1])
def test_large_uneven_batches_stay_inside_the_workspace(requests):
    draw = torch.rand(3, requests, generator=torch.Generator().manual_seed(requests))
    queries, lengths = (draw[0] * 16).int() + 1, (600 + draw[1] ** 9 * 9000).int()
    copies = [(row, row % 5, int(draw[2, row] * 3) * 256) for row in range(5, requests)]
    x = batch(queries.tolist(), lengths.tolist(), copies)
    memory = torch.full([2 * (size := len(x["workspace"]))], 7.0, device=DEVICE)
    right(x | {"workspace": memory[:size]})
    assert (memory[size:] == 7).all()
