"""`prefill_step` against float64, and against vLLM's own prefill."""

from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gdn_decode import decode_step, prefill, prefill_step, reference
from gdn_decode.prefill.chunks import scratch_for
from gdn_patch.measure.accuracy import in_float64
from gdn_patch.measure.ops.prefill import RECORD, output_error, stock_prefill
from gdn_patch.measure.peers import installed_stock
from support.numerics import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    QWEN,
    Inputs,
    Layer,
    assert_close,
    assert_pool_is_right,
    cloned,
    same_bits,
    slots,
    with_checkpoints,
)

NAN = float("nan")
WRITTEN = ("out", "state", "conv_state")
ONE_HEAD = Layer(1, 1)


def inputs(layer, lengths, width=4):
    return Inputs(layer, DEVICE).prefill(lengths, width)


def assert_prefill_is_right(x):
    limit = RECORD.product_error(Layer(dtype=x["mixed_qkv"].dtype))
    before, exact = cloned(x), in_float64(x)
    reference.prefill_step(**exact)
    assert prefill_step(**x) is x["out"]
    first, end = x["cu_seqlens"][[0, -1]].tolist()
    error = output_error(x["out"][first:end], exact["out"][first:end], limit)
    assert error.passed, error
    assert all(same_bits(x["out"][r], before["out"][r]) for r in (slice(first), slice(end, None)))
    assert_pool_is_right(x["state"], exact["state"], before["state"], limit)
    assert same_bits(x["conv_state"], exact["conv_state"].to(x["conv_state"].dtype))
    assert same_bits(x["mixed_qkv"], before["mixed_qkv"])


@pytest.mark.parametrize(("dtype", "state_dtype"), [(BF16, FP32), (FP16, BF16), (FP32, FP32)])
def test_dtypes(dtype, state_dtype):
    assert_prefill_is_right(inputs(replace(QWEN, dtype=dtype, state_dtype=state_dtype), [130, 64]))


@settings(max_examples=8)
@given(
    H=st.integers(1, 2),
    ratio=st.integers(1, 2),
    K=st.integers(24, 256),
    V=st.integers(24, 256),
    width=st.integers(2, 4),
    spare=st.integers(0, 2),
    first_slot=st.integers(0, 1),
    flags=st.tuples(st.booleans(), st.booleans()),
)
def test_any_shape_and_history(H, ratio, K, V, width, spare, first_slot, flags):
    channels_first, bias = flags
    source = Inputs(layer := Layer(H, H * ratio, K, V), DEVICE)
    x = source.prefill([40, 2], width)
    history = source.normal(len(x["state"]), width - 1 + spare, layer.qkv_width).mT
    x |= {
        "conv_state": history.contiguous() if channels_first else history,
        "conv_bias": source.normal(layer.qkv_width) if bias else None,
        "indices": slots(2, 0),
        "first_slot": first_slot,
    }
    assert_prefill_is_right(x)


@settings(max_examples=10)
@given(
    rows=st.lists(
        st.tuples(
            st.sampled_from([0, 1, 2, 3, 63, 64, 65, 131]),
            st.sampled_from([-1, 0, 1, 2, 63, 64, 65, 128]),
            st.booleans(),
        ),
        min_size=1,
        max_size=3,
    ),
    lead=st.sampled_from([0, 5, 64]),
)
def test_any_lengths_and_checkpoints_between_rows_of_others(rows, lead):
    lengths, offsets, resumes = zip(*rows, strict=True)
    x = with_checkpoints(inputs(ONE_HEAD, [lead, *lengths, 20, 3]), [0, *offsets, 0, 0])
    x["has_initial_state"][1:-2] = torch.tensor(resumes)
    tables = ("indices", "has_initial_state", "checkpoint_offsets", "checkpoint_indices")
    assert_prefill_is_right(x | {name: x[name][1:-1] for name in (*tables, "cu_seqlens")})


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("checkpoint", [0, 100, 500, 530])
def test_a_split_prompt_has_the_bits_of_one_that_is_walked_whole(checkpoint, dtype):
    """Beside an empty sequence it is not split."""
    whole = with_checkpoints(inputs(Layer(1, 2, 32, 32, dtype=dtype), [530, 0]), [checkpoint, 0])
    whole["mixed_qkv"] *= 2**-12 if dtype == FP16 and checkpoint == 100 else 1  # so it is scaled
    split = RECORD.rows.first(1, cloned(whole))
    split["workspace"] = prefill.new_workspace(split["mixed_qkv"], split["state"]).fill_(NAN)
    prefill_step(**whole)
    prefill_step(**split)
    assert all(same_bits(split[name], whole[name]) for name in WRITTEN)
    counters = scratch_for(1, 2, 32, 32, dtype).counters
    assert split["workspace"][counters:][:4].view(torch.int32).gt(0).all()  # the lead has run


def test_a_fresh_slot_and_the_workspace_may_hold_anything():
    x = with_checkpoints(inputs(QWEN, [2, 70]), [1, 64])
    x["has_initial_state"][:] = False
    x["workspace"] = prefill.new_workspace(x["mixed_qkv"], x["state"])
    for name in ("state", "conv_state"):
        x[name][1:] = NAN
    x["workspace"].fill_(NAN)
    exact = in_float64(x)
    reference.prefill_step(**exact)
    prefill_step(**x)
    assert output_error(x["out"], exact["out"], RECORD.product_error(QWEN)).passed
    assert_close(x["state"], exact["state"], 2, RECORD.product_error(QWEN))
    assert torch.equal(x["conv_state"].double(), exact["conv_state"])


@pytest.mark.parametrize("slot", [0, -1, 99])
def test_a_checkpoint_whose_slot_is_padding_is_skipped(slot):
    x = inputs(ONE_HEAD, [70])
    assert_prefill_is_right(
        x | {"checkpoint_offsets": slots(64), "checkpoint_indices": slots(slot)}
    )


def test_a_prompt_that_resumes_from_a_checkpoint_gets_the_same_bits():
    x = with_checkpoints(inputs(QWEN, [150]), [64])
    prefill_step(**x)
    rest = cloned(x) | {"cu_seqlens": slots(64, 150), "indices": x["checkpoint_indices"]}
    prefill_step(**rest | {"checkpoint_offsets": None, "checkpoint_indices": None})
    assert same_bits(rest["out"], x["out"])
    assert all(same_bits(rest[name][2], x[name][1]) for name in ("state", "conv_state"))


def test_decoding_goes_on_where_a_prefill_ended():
    x = inputs(QWEN, [30])
    exact = in_float64(x)
    reference.prefill_step(**exact)
    prefill_step(**x | {"cu_seqlens": slots(0, 29)})
    last = {name: x[name][29:] for name in ("mixed_qkv", "a", "b", "out")}
    decode_step(**{name: t for name, t in x.items() if name != "cu_seqlens"} | last)
    assert output_error(x["out"][29:], exact["out"][29:], RECORD.product_error(QWEN)).passed
    assert torch.equal(x["conv_state"].double(), exact["conv_state"])


@pytest.mark.filterwarnings("ignore:overflow")  # the interpreter's, in a branch that is not taken
@pytest.mark.parametrize("name", ["a", "b"])
@pytest.mark.parametrize("value", [-60, 3e4])
def test_extreme_gates_among_ordinary_ones(name, value):
    x = inputs(ONE_HEAD, [70])
    x[name][::9] = value
    assert_prefill_is_right(x)


@pytest.mark.parametrize("size", [7e4, 1e-7])
def test_fp16_inputs_leave_an_fp32_state_its_range(size):
    x = inputs(replace(ONE_HEAD, dtype=FP16), [70])
    x["has_initial_state"][:] = True
    x["state"].mul_(size / x["state"].abs().max())
    x["dt_bias"].fill_(-8)  # so that it lasts
    x["conv_weight"][-ONE_HEAD.V :] = 0  # and no value drowns it
    assert_prefill_is_right(x | {"out": x["out"].float()})


def test_large_fp16_values_after_a_checkpoint_build_a_state_past_their_range():
    x = with_checkpoints(inputs(replace(Layer(1, 2), dtype=FP16), [140]), [3])
    x["conv_weight"].copy_(torch.tensor([0, 0, 0, 1]))
    x["mixed_qkv"][:, 128:256] = 4 * torch.eye(128)[0]  # one key, and then one that is near it
    x["mixed_qkv"][1::2, 129] = 0.5
    x["mixed_qkv"][70::2, -128:] = 6e4  # the last head must tell the two apart
    x["mixed_qkv"][:, :128] = 4 * torch.eye(128)[1]  # q reads where they differ, so nothing cancels
    x["dt_bias"].fill_(-8), x["b"].fill_(4)
    assert_prefill_is_right(x | {"out": x["out"].float()})
    assert x["state"].abs().max() > torch.finfo(FP16).max


PLACES = {"q": ("mixed_qkv", 0), "k": ("mixed_qkv", 128), "v": ("mixed_qkv", 256), "a": ("a", 0)}


def with_a_nan(x, part, token):
    name, column = PLACES[part]
    x = cloned(x)
    x[name][token, column] = NAN
    return x


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("part", PLACES)
def test_a_nan_spoils_its_sequence_from_its_chunk_on_and_nothing_else(part):
    sound = with_checkpoints(inputs(ONE_HEAD, [74, 3]), [64, 0])
    x = with_a_nan(sound, part, 73)
    prefill_step(**sound), prefill_step(**x)
    for rows in (slice(73 if part == "q" else 64), slice(74, None)):
        assert same_bits(x["out"][rows], sound["out"][rows])
    others = torch.arange(len(x["state"]), device=DEVICE) != x["indices"][0]
    assert x["out"][73].isnan().any() and same_bits(x["state"][others], sound["state"][others])


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("cu_seqlens", lambda t: t[:0], r"\[N \+ 1\]"),
        ("cu_seqlens", torch.Tensor.float, "int32"),
        ("indices", lambda t: t[:1], "N=2"),
        ("has_initial_state", torch.Tensor.float, "bool"),
        ("checkpoint_offsets", lambda _: None, "both or neither"),
        ("checkpoint_indices", lambda t: t[:1], "N=2"),
        ("conv_weight", lambda t: t[:, :1], "width of 2, 3 or 4, got 1"),
        ("out", lambda t: t[1:], "T=5"),
        ("workspace", lambda t: t[:-2], "new_workspace"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(name, spoil, message):
    x = with_checkpoints(inputs(Layer(1, 2, 16, 16), [2, 3]), [1, 1])
    x["workspace"] = prefill.new_workspace(x["mixed_qkv"], x["state"])
    before = cloned(x)
    with pytest.raises(ValueError, match=f"`{name}`.*{message}"):
        prefill_step(**x | {name: spoil(x[name])})
    assert all(same_bits(x[name], before[name]) for name in WRITTEN)


@pytest.mark.gpu
def test_a_replayed_graph_follows_new_lengths():
    x = with_checkpoints(inputs(QWEN, [500, 3, 200]), [128, 0, 64])
    prefill_step(**cloned(x))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        prefill_step(**x)
    x["cu_seqlens"].copy_(slots(7, 7, 650, 700))
    prefill_step(**(eager := cloned(x)))
    graph.replay()
    assert all(same_bits(x[name], eager[name]) for name in WRITTEN)


@pytest.mark.gpu
def test_the_launches_have_no_data_race():
    start = with_checkpoints(inputs(QWEN, [1, 2, 700, 3] * 8), [0, 1, 576, 0] * 8)
    prefill_step(**(first := cloned(start)))
    for _ in range(20):
        prefill_step(**(x := cloned(start)))
        assert all(same_bits(x[name], first[name]) for name in WRITTEN)


@pytest.mark.gpu
@pytest.mark.xdist_group("FLA")
@pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM installed")
@pytest.mark.parametrize(
    ("length", "dt_bias", "repeats"),
    [(1000, None, False), (1000, -12, False), (1000, -12, True), (32768, -12, False)],
    ids=["usual", "slow decay", "one token over and over", "32K with slow decay"],
)
def test_it_is_as_close_to_float64_as_vllms_prefill(length, dt_bias, repeats):
    x = inputs(QWEN, [length])
    if dt_bias:
        x["dt_bias"].fill_(dt_bias)
    if repeats:
        x["mixed_qkv"].mul_(0.05).add_(x["mixed_qkv"][0] * 20)
    exact, stocks = in_float64(x), cloned(x)
    reference.prefill_step(**exact)
    stock_prefill(installed_stock(), x)(**stocks)
    prefill_step(**x)
    for name in ("out", "state"):
        ours, stock = ((y[name] - exact[name]).norm() / exact[name].norm() for y in (x, stocks))
        print(f"{name}: ours {ours:.2e}, vLLM's {stock:.2e}")
        # With one token, the roundings of q, k and v that both share decide: 2.88e-3 to 2.87e-3.
        assert ours <= stock * (1.01 if repeats else 1)


@pytest.mark.gpu
@pytest.mark.xdist_group("FLA")
@pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM installed")
@pytest.mark.parametrize("part", PLACES)
def test_a_nan_spoils_no_row_that_vllms_prefill_keeps(part):
    x = inputs(QWEN, [74])
    name, column = PLACES[part]
    x[name][73, column * QWEN.H] = NAN
    stock_prefill(installed_stock(), x)(**(stocks := cloned(x)))
    ours, stock = (out.isnan().flatten(1).any(1) for out in (prefill_step(**x), stocks["out"]))
    print(part, "spoils", int(ours.sum()), "rows, and in vLLM", int(stock.sum()))
    assert not (ours & ~stock).any()
