"""Paged attention: what it must do, and the faults that such kernels tend to have."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gdn_decode import UnsupportedError, attention, paged_attention, reference
from gdn_decode.attention.schedules import ONE, PROMPTS
from gdn_decode.launch import gpu_of
from gdn_decode.schedule import Gpu
from gdn_patch.measure.attention.layer import Inputs, Layer
from gdn_patch.measure.ops.attention import RECORD
from support.attending import SMALL, batch, places, reversed_with_gaps, right
from support.numerics import BF16, DEVICE, FP16, FP32, assert_close, cloned, same_bits

NAN = float("nan")


def alone(x, row):
    first, end = x["cu_seqlens_q"][row : row + 2].tolist()
    own = {name: x[name][row : row + 1] for name in ("block_table", "seq_lens")}
    own |= {"q": x["q"][first:end], "cu_seqlens_q": x["seq_lens"].new_tensor([0, end - first])}
    return x | own | {"out": None, "max_query_len": end - first}


def with_programs(count):
    """Few take each request whole; many take a piece each."""
    schedule = ONE.schedules(SMALL.shape, gpu_of(torch.device(DEVICE))).at(1)
    return attention.launcher.held_to(schedule._replace(programs=count))


def test_the_reference_is_torchs_attention():
    x = batch([5], [40], Layer(6, 2, 64, FP32, block=16))
    k, v = (x[name][places(x, 0, 0, 40)].transpose(0, 1) for name in ("k_cache", "v_cache"))
    visible = torch.ones(5, 40, device=DEVICE).tril(35).triu(35 - 9).bool()
    expected = torch.nn.functional.scaled_dot_product_attention(
        x["q"].transpose(0, 1).double(), k.double(), v.double(), visible, enable_gqa=True
    )
    found = reference.paged_attention(**x | {"window": 10, "out": x["out"].double()})
    torch.testing.assert_close(found, expected.transpose(0, 1))


@pytest.mark.parametrize(("HQ", "H"), [(10, 2), (24, 4), (28, 4), (48, 8), (56, 8), (40, 1)])
def test_each_query_head_reads_its_own_kv_head(HQ, H):
    x = batch([1, 17], [20, 20], Layer(HQ, H, 64, FP16, block=16))
    x["v_cache"][:] = torch.arange(H, device=DEVICE)[:, None] + 1
    expected = (torch.arange(HQ, device=DEVICE) // (HQ // H) + 1)[:, None].expand(18, HQ, 64)
    torch.testing.assert_close(paged_attention(**x), expected.half(), rtol=1e-3, atol=0)


def test_a_prefill_in_blocks_reads_its_own_layers_cache_and_writes_none():
    layers = [Inputs(SMALL, DEVICE, seed).batch([40], [40]) for seed in (0, 1)]
    for x in layers:
        before, whole = cloned(x), right(x)
        for first, end in ((0, 17), (17, 40)):
            sizes = {"cu_seqlens_q": [0, end - first], "seq_lens": [end]}
            part = {name: x["seq_lens"].new_tensor(value) for name, value in sizes.items()}
            part |= {"q": x["q"][first:end], "out": None, "max_query_len": end - first}
            assert same_bits(paged_attention(**x | part), whole[first:end])
        assert all(same_bits(x[name], before[name]) for name in ("k_cache", "v_cache"))


@pytest.mark.parametrize("window", [None, 150])
@pytest.mark.parametrize("blocks", [1, 2, 3])
def test_blocks_of_keys_queries_and_heads_agree(blocks, window):
    layer = Layer(6, 3, 64, FP16, block=16)
    x = batch([6], [260], layer, window=window)
    exact = reference.paged_attention(**x | {"out": x["out"].double()})
    by_keys = paged_attention(**x | {"splits": blocks, "out": None})
    by_queries = x | {
        "cu_seqlens_q": torch.arange(0, 7, 6 // blocks, device=DEVICE),
        "seq_lens": 254 + torch.arange(6 // blocks, 7, 6 // blocks, device=DEVICE),
        "block_table": x["block_table"].expand(blocks, -1),
        "out": None,
    }
    for heads in torch.arange(3).tensor_split(blocks):
        kv, own = slice(heads[0], heads[-1] + 1), slice(2 * heads[0], 2 * heads[-1] + 2)
        part = {name: x[name][:, :, kv] for name in ("k_cache", "v_cache")}
        paged_attention(**x | part | {name: x[name][:, own] for name in ("q", "out")})
    for found in (by_keys, paged_attention(**by_queries), x["out"]):
        assert_close(found, exact, 1, RECORD.product_error(layer))


@pytest.mark.parametrize("queries", [1, 17])
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_a_sink_is_one_more_key_without_a_value(dtype, queries):
    x = batch([queries], [max(queries, 3)], sinks=torch.zeros(4, dtype=dtype, device=DEVICE))
    x["q"].zero_(), x["v_cache"].fill_(1)
    x["sinks"][3] = -math.inf
    sees_three = paged_attention(**x)[min(queries - 1, 2)]
    assert (sees_three[:3] == 0.75).all() and (sees_three[3] == 1).all()


@pytest.mark.parametrize("queries", [1, 17])
def test_a_window_may_span_one_more_block(queries):
    x = batch([queries], [130], Layer(4, 1, 64, FP16, block=128, window=128))
    x["q"].zero_()
    x["v_cache"][places(x, 0, 0, 130)] = torch.arange(130, device=DEVICE).half()[:, None, None]
    assert (paged_attention(**x)[-1] == 65.5).all()


@pytest.mark.parametrize("splits", [1, 8])
def test_a_sink_counts_once_however_the_keys_are_split(splits):
    sinks = torch.full([4], math.log(128), device=DEVICE)
    x = batch([1], [999], window=128, sinks=sinks, splits=splits)
    x["q"].zero_(), x["v_cache"].fill_(1)
    assert (paged_attention(**x) == 0.5).all()


@pytest.mark.parametrize("block", [16, 64])
@pytest.mark.parametrize("queries", [3, 20])
def test_stale_nans_change_nothing(queries, block):
    """Past the length, behind the window, in block 0 and in scratch."""
    x = batch([queries, 1], [300, 5], Layer(4, 1, 64, FP16, block=block, window=170))
    expected, behind = right(x).clone(), 300 - queries + 1 - 170
    for cache in (x["k_cache"], x["v_cache"]):
        for stale in (places(x, 0, 0, behind), places(x, 0, 300, 304), places(x, 1, 5, 16), 0):
            cache[stale] = NAN
    x["block_table"][0, : behind // block] = 0
    workspace = attention.new_workspace(x["q"], x["k_cache"], max_query_len=queries).fill_(NAN)
    assert same_bits(paged_attention(**x, workspace=workspace), expected)


def test_each_request_of_a_ragged_batch_is_as_it_is_alone():
    x = batch([1, 4, 0, 16, 19], [1, 900, 0, 16, 70])
    out = right(x)
    for row, tokens in enumerate(out.split([1, 4, 0, 16, 19])):
        assert same_bits(paged_attention(**alone(x, row)), tokens)


def test_pieces_give_the_same_bits_whoever_joins_them():
    x = batch([3, 6], [700, 200], sinks=torch.randn(4, device=DEVICE))
    found, lines = [], []
    for programs in (1, 5, 64):
        workspace = attention.new_workspace(x["q"], x["k_cache"], max_query_len=6)
        with with_programs(programs):
            found.append(right(x | {"workspace": workspace}).clone())
        lines.append(workspace[:1].view(torch.int32).item())
    assert lines[0] == 0 < lines[1] < lines[2]
    assert same_bits(found[0], found[1]) and same_bits(found[0], found[2])


def test_a_batch_longer_than_one_scan_finds_every_request():
    queries = [int(row in (3, 255, 256, 299)) for row in range(299)] + [18]
    lengths = [400 if row == 256 else 30 * bool(count) for row, count in enumerate(queries)]
    right(batch(queries, lengths))


def test_blocks_need_not_be_a_power_of_two():
    layer = Layer(4, 1, 64, FP16, block=528)
    right(batch([1, 20], [1100, 1100], layer), layer)


@pytest.mark.xdist_group("tens of gigabytes")
def test_a_blocks_offset_may_pass_32_bits():
    layer = Layer(16, 4, 256, BF16, block=576)
    x = batch([1, 17], [30, 30], layer)
    expected, pool = paged_attention(**x).clone(), x["q"].new_empty(2002, 576, 4, 512)
    far = {"k_cache": pool[..., :256], "v_cache": pool[..., 256:]}
    for name, cache in far.items():
        cache[2000:] = x[name][1:]
    x["block_table"][:, 0] += 1999
    assert same_bits(paged_attention(**x | far), expected)


@pytest.mark.parametrize("q_is_fp8", [True, False])
def test_fp8_scales_are_applied(q_is_fp8):
    layer = Layer(4, 2, 64, FP16, fp8=True, block=16)
    if not RECORD.applies(ONE, layer):
        pytest.skip("needs FP8")
    x = batch([2, 17], [200, 40], layer)
    per_head = torch.tensor([[0.5, 0.25], [1, 0.5]], device=DEVICE)
    x |= {"q_scale": per_head, "k_scale": 2.0, "v_scale": x["v_scale"].expand(2, 2)}
    rows = per_head.repeat_interleave(x["cu_seqlens_q"].diff(), 0).repeat_interleave(2, 1)
    plain = {"q": x["q"].double() * rows[..., None], "out": x["out"].double()}
    plain |= {"k_cache": x["k_cache"].double() * 2, "v_cache": x["v_cache"].double() * 3}
    exact = reference.paged_attention(**x | plain)
    found = paged_attention(**x if q_is_fp8 else x | {"q": plain["q"].half()})
    assert_close(found, exact, 1, RECORD.product_error(layer))


def test_scales_mean_nothing_for_other_dtypes():
    x = batch([1], [20])
    scales = dict.fromkeys(("q_scale", "k_scale", "v_scale"), torch.tensor(7.0, device=DEVICE))
    assert same_bits(right(x).clone(), paged_attention(**x | scales))


def test_padding_and_queries_without_keys_give_zero():
    x = batch([2, 4, 0, 3], [9, 1, 0, 9])  # a capture's lengths are below its query counts
    x["cu_seqlens_q"][0], x["cu_seqlens_q"][-1] = 1, 6
    x["q"][6:] = NAN
    assert right(x).flatten(1).any(1).tolist() == [False, True] + [False] * 3 + [True] + [False] * 3


@pytest.mark.parametrize(("queries", "block"), [(2, 16), (2, 64), (18, 16)])
def test_what_lies_past_a_tensor_is_cut_and_harms_no_other_request(queries, block):
    x = batch([queries] * 4, [70] * 4, Layer(4, 1, 64, FP16, block=block))
    x["block_table"] = x["block_table"][:, : 128 // block]
    sound = paged_attention(**x)[queries : 2 * queries].clone()
    x["seq_lens"][0] = 10**6
    x["block_table"][2, :2] = x["block_table"].new_tensor([len(x["k_cache"]), -1])
    x["cu_seqlens_q"][-1] += 5
    assert same_bits(right(x)[queries : 2 * queries], sound)


def test_a_bound_on_the_queries_that_is_too_low_skips_nothing():
    right(batch([40, 1, 5], [300, 300, 300], max_query_len=1))


def test_any_strides():
    layer = Layer(4, 2, 64, FP16, block=16, sinks=True)
    x = batch([3, 17], [150, 40], layer)
    right(reversed_with_gaps(x), layer)


@settings(max_examples=8)
@given(
    sizes=st.lists(st.tuples(st.integers(0, 20), st.integers(0, 250)), min_size=1, max_size=3),
    group=st.integers(1, 8),
    D=st.sampled_from([64, 96, 256]),
    dtype=st.sampled_from([BF16, FP16, FP32]),
    block=st.sampled_from([16, 48, 64]),
    window=st.sampled_from([0, 1, 33, 128]),
    sinks=st.booleans(),
)
def test_any_batch_is_close_to_float64(sizes, group, D, dtype, block, window, sinks):
    layer = Layer(group, 1, D, dtype, block=block, window=window, sinks=sinks)
    queries = [1] + [count for count, _ in sizes]
    right(batch(queries, [1] + [sum(pair) for pair in sizes], layer), layer)


def _empty(*shape, dtype=FP16):
    return torch.empty(shape, dtype=dtype, device=DEVICE)


def _caches(*shape, **dtype):
    return dict.fromkeys(("k_cache", "v_cache"), _empty(*shape, **dtype))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"splits": 2, "max_query_len": 17}, "splits"),
        ({"splits": 0}, "splits"),
        ({"window": 0}, "window"),
        ({"max_query_len": -1}, "max_query_len"),
        ({"q": _empty(17, 7, 64)} | _caches(3, 16, 2, 64), "q"),
        ({"q": _empty(17, 4, 64, dtype=BF16)}, "q"),
        ({"q": _empty(17, 256)}, "q"),
        (_caches(3, 24, 1, 64), "k_cache"),
        (_caches(3, 16, 1, 512), "k_cache"),
        (_caches(3, 16, 1, 8, 8), "k_cache"),
        (_caches(3, 16, 1, 64, dtype=torch.uint8), "k_cache"),
        ({"v_cache": _empty(3, 16, 1, 32)}, "v_cache"),
        ({"sinks": _empty(1)}, "sinks"),
        ({"out": _empty(1, 4, 64).expand(17, 4, 64)}, "out"),
        ({"seq_lens": _empty(2, dtype=torch.int32)}, "seq_lens"),
        ({"block_table": _empty(1, 2)}, "block_table"),
        ({"workspace": _empty(8, dtype=FP32)}, "workspace"),
        ({"k_scale": _empty(3)} | _caches(3, 16, 1, 64, dtype=torch.float8_e4m3fn), "k_"),
    ],
)
def test_what_it_cannot_serve_raises(changes, named):
    with pytest.raises(ValueError, match=f"^`{named}"):
        paged_attention(**batch([17], [20]) | changes)


def test_fp8_is_refused_on_a_gpu_without_it():
    x = Inputs(Layer(fp8=True), "cpu").batch([1], [1])
    with pytest.raises(UnsupportedError, match="needs sm_89"):
        attention.launcher.compile_for(Gpu("cuda", 80, 32), lambda: paged_attention(**x))


def test_a_schedule_on_trial_leaves_the_other_kernels_alone():
    gpu = Gpu("cuda", 90, 32)
    for tried, other in ((ONE, PROMPTS), (PROMPTS, ONE)):
        held = gpu._replace(held=tried.schedules(SMALL.shape, gpu).at(1)._replace(stages=9))
        assert tried.schedules(SMALL.shape, held).values == [held.held]
        assert other.schedules(SMALL.shape, held) == other.schedules(SMALL.shape, gpu)


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 4])
def test_a_graph_captured_on_short_requests_serves_long_ones(queries):
    layer = Layer()
    x = batch([queries] * 8, [40000, 900, 5, 3000, 12000, 64, 65, 1], layer)
    lengths = x["seq_lens"].clone()
    x["seq_lens"].fill_(1)
    paged_attention(**x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = paged_attention(**x | {"out": None})
    x["seq_lens"].copy_(lengths)[-2:] = 0
    x["cu_seqlens_q"][-2:] = 6 * queries
    graph.replay()
    assert same_bits(captured, right(x, layer))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(4))
def test_large_uneven_batches_stay_inside_the_workspace(seed):
    draw = torch.rand(2, 40 * 3**seed, generator=torch.Generator().manual_seed(seed))
    queries = (draw[0] ** 4 * 20).int() + 1
    x = batch(queries.tolist(), (queries + draw[1] ** 9 * 9000).int().tolist())
    size = len(attention.new_workspace(x["q"], x["k_cache"], max_query_len=20))
    memory = torch.full([2 * size], 7.0, device=DEVICE)
    out = right(x | {"workspace": memory[:size]})
    assert (memory[size:] == 7).all()
    for row, tokens in list(enumerate(out.split(queries.tolist())))[:40]:
        assert same_bits(paged_attention(**alone(x, row)), tokens)
