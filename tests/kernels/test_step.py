"""`decode_step` against float64."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gdn_decode import decode_step, reference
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
    slots,
)

NO_NORM = {"z": None, "norm_weight": None}
WRITTEN = ("out", "state", "conv_state")


def inputs(layer, batch, width=4, seed=0):
    return Inputs(layer, DEVICE, seed).step(batch, width)


def assert_step_is_right(x):
    before, exact = cloned(x), in_float64(x)
    reference.decode_step(**exact)
    assert decode_step(**x) is x["out"]
    assert_close(x["out"], exact["out"], 1, extra=4e-6)
    assert_pool_is_right(x["state"], exact["state"], before["state"])
    assert same_bits(x["conv_state"], exact["conv_state"].to(x["conv_state"].dtype))
    assert same_bits(x["mixed_qkv"], before["mixed_qkv"])
    assert x["workspace"] is None or not x["workspace"].any()


@pytest.mark.parametrize("norm", [{}, {"gate": "sigmoid", "norm_eps": 0.01}, NO_NORM], ids=str)
@pytest.mark.parametrize(("dtype", "state_dtype"), [(BF16, FP32), (FP16, BF16), (FP32, FP16)])
def test_dtypes_and_gates(dtype, state_dtype, norm):
    assert_step_is_right(inputs(replace(QWEN, dtype=dtype, state_dtype=state_dtype), 2) | norm)


@given(
    H=st.integers(1, 2),
    ratio=st.integers(1, 3),
    K=st.integers(8, 256),
    V=st.integers(8, 256),
    width=st.integers(2, 4),
    spare=st.integers(0, 2),
    indices=st.lists(st.integers(-1, 4), min_size=1, max_size=2, unique=True),
    first_slot=st.integers(0, 1),
    flags=st.tuples(*[st.booleans()] * 4),
)
def test_any_shape_history_and_padding(H, ratio, K, V, width, spare, indices, first_slot, flags):
    channels_first, bias, norm, workspace = flags
    layer = Layer(H, H * ratio, K, V)
    source = Inputs(layer, DEVICE)
    x = source.step(len(indices), width)
    history = source.normal(len(x["state"]), width - 1 + spare, layer.qkv_width).mT
    x |= {
        "conv_state": history.contiguous() if channels_first else history,
        "conv_bias": source.normal(layer.qkv_width) if bias else None,
        "workspace": x["workspace"] if workspace else None,
        "indices": slots(*indices),
        "first_slot": first_slot,
        "out": x["out"][:, 0],
    }
    assert_step_is_right(x if norm else x | NO_NORM)


def test_a_fresh_row_starts_from_zero_whatever_its_slot_holds():
    x = inputs(QWEN, 3) | NO_NORM
    zeroed, fresh = cloned(x), x["indices"][1]
    for name in ("state", "conv_state"):
        x[name][fresh], zeroed[name][fresh] = float("nan"), 0
    x["has_initial_state"] = torch.tensor([True, False, True], device=DEVICE)
    exact = in_float64(x)
    reference.decode_step(**exact)
    decode_step(**x)
    decode_step(**zeroed)
    assert_close(x["out"], exact["out"], 1, extra=4e-6)
    assert all(torch.equal(x[name], zeroed[name]) for name in WRITTEN)


@pytest.mark.parametrize("layer", [Layer(1, 16, 16, 16), Layer(1, 1, 1, 1)], ids=str)
def test_extreme_heads(layer):
    assert_step_is_right(inputs(layer, 1) | NO_NORM)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("conv_weight", lambda t: t[:, :1], "width of 2, 3 or 4, got 1"),
        ("conv_weight", lambda t: t[1:], "expected shape"),
        ("conv_state", lambda t: t[..., :2], "at least 3 for width 4, got 2"),
        ("conv_state", lambda t: t[:1].expand_as(t), "do not overlap"),
        ("conv_bias", lambda _: torch.zeros(3, device=DEVICE), "expected shape"),
        ("z", lambda _: None, "both or neither"),
        ("gate", lambda _: "relu", "'silu' or 'sigmoid'"),
        ("workspace", lambda t: t[:1], r"\[B=2, H=1\]"),
        ("workspace", torch.Tensor.long, "int32"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(name, spoil, message):
    x = inputs(Layer(1, 2, 16, 16), 2)
    before = cloned(x)
    with pytest.raises(ValueError, match=f"`{name}`.*{message}"):
        decode_step(**x | {name: spoil(x.get(name))})
    assert all(same_bits(x[name], before[name]) for name in WRITTEN)


def test_torch_compile_without_a_workspace():
    backend = "inductor" if ON_GPU else "aot_eager"
    x, eager = inputs(QWEN, 2), inputs(QWEN, 2)
    torch.compile(decode_step, fullgraph=True, backend=backend)(**x | {"workspace": None})
    decode_step(**eager)
    assert all(same_bits(x[name], eager[name]) for name in WRITTEN)


@pytest.mark.gpu
@pytest.mark.parametrize("norm", [{}, NO_NORM], ids=["norm", "no norm"])
@pytest.mark.parametrize("layer", [Layer(1, 16), Layer(2, 6)], ids=str)
def test_the_shared_history_has_no_data_race(layer, norm):
    start = inputs(layer, 512) | norm
    assert_step_is_right(first := cloned(start))
    for _ in range(20):
        decode_step(**(x := cloned(start)))
        assert all(same_bits(x[name], first[name]) for name in WRITTEN)


@pytest.mark.gpu
def test_graph_replays_on_two_streams_equal_eager_steps():
    eager, replayed = ([inputs(Layer(2, 16), 24, seed=s) for s in (0, 1)] for _ in range(2))
    graphs = [torch.cuda.CUDAGraph() for _ in replayed]
    for x, y, graph in zip(eager, replayed, graphs, strict=True):
        for _ in range(200):
            decode_step(**x)
        with torch.cuda.graph(graph):
            for _ in range(10):
                decode_step(**y)
    streams = [torch.cuda.Stream() for _ in graphs]
    torch.cuda.synchronize()
    for _ in range(20):
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    for x, y in zip(eager, replayed, strict=True):
        assert all(same_bits(x[name], y[name]) for name in WRITTEN)
