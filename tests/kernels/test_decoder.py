"""`ReplayDecoder` against plain steps in float64."""

import pytest
import torch

from gdn_decode import ReplayDecoder, reference
from gdn_patch.measure.accuracy import in_float64
from gdn_patch.measure.delta_rule.layer import Layer
from gdn_patch.measure.ops.replay import HALF_READS_ERROR, RING_ERROR
from gdn_patch.measure.ops.verify import exact_step, step_inputs
from support.numerics import BF16, DEVICE, QWEN, Inputs, assert_close, same_bits, slots

both_ways = pytest.mark.parametrize("half_reads", [False, True])


def start(batch, **options):
    source = Inputs(QWEN, DEVICE)
    fixed = source.weights_and_state(batch)
    del fixed["ssm_state_indices"]
    return source, fixed, ReplayDecoder(fixed.pop("initial_state"), QWEN.H, **options)


@both_ways
def test_requests_that_come_and_go_and_are_flushed_at_any_time(half_reads):
    source, fixed, decoder = start(3, ring_length=3, half_reads=half_reads)
    exact = in_float64(fixed | {"initial_state": decoder.state})
    limit = HALF_READS_ERROR if half_reads else RING_ERROR
    for step, rows in enumerate([(1, 2), (2, 0), (3, 2), (2, 1), (-1, 9), (1, 3), (3, 2)]):
        token, indices = source.token(2), slots(*rows)
        expected, _ = reference.fused_recurrent_gated_delta_rule_packed_decode(
            **exact, **in_float64(token), ssm_state_indices=indices
        )
        assert_close(decoder.step(**fixed, **token, indices=indices), expected, 1, limit)
        if step == 3:
            assert_close(decoder.flush(slots(1, 0))[1], exact["initial_state"][1], 2, limit)
            decoder.state[1] = exact["initial_state"][1] = 0  # a new request takes the slot
    assert_close(decoder.flush(), exact["initial_state"], 2, limit)
    settled = decoder.state.clone()
    assert same_bits(decoder.flush(), settled)


@both_ways
def test_drafts_are_kept_only_as_far_as_they_are_accepted(half_reads):
    source, fixed, decoder = start(2, ring_length=4, drafts=3, half_reads=half_reads)
    exact = in_float64(fixed | {"state": decoder.state})
    limit, indices = HALF_READS_ERROR if half_reads else RING_ERROR, slots(2, 1)
    del fixed["use_qk_l2norm_in_kernel"]
    # (lengths, what `accept` is told, what that keeps)
    for lengths, told, kept in [
        ((4, 2), (3, 9), (3, 2)),
        ((1, 1), "step", (1, 1)),
        ((3, 0), None, (1, 0)),
        ((4, 3), (0, 3), (1, 3)),
    ]:
        x = fixed | step_inputs(source, lengths) | {"indices": indices}
        expected = exact_step(exact, x, slots(*kept))
        if told == "step":
            del x["cu_seqlens"]
            decoder.step(**x | {"out": x["out"][:, None]})
        else:
            decoder.verify(**x)
            for _ in range(2 * bool(told)):
                decoder.accept(indices, slots(*told))
        assert_close(x["out"], expected, 1, limit)
    assert_close(decoder.flush(), exact["state"], 2, limit)
    with pytest.raises(ValueError, match="make the decoder with `drafts`"):
        start(2)[2].verify(**x)


@pytest.mark.parametrize(("size", "normalise"), [(1e5, True), (1e-7, True), (1, False)])
def test_the_rings_have_the_range_of_fp32(size, normalise):
    source, fixed, decoder = start(1)
    decoder.state.mul_(size)
    fixed |= {"use_qk_l2norm_in_kernel": normalise}
    exact = in_float64(fixed | {"initial_state": decoder.state})
    for _ in range(3):
        token = source.token(1)
        token["mixed_qkv"][:, : 2 * QWEN.H * QWEN.K] /= 8
        token["mixed_qkv"][:, 2 * QWEN.H * QWEN.K :] *= size
        expected, _ = reference.fused_recurrent_gated_delta_rule_packed_decode(
            **exact, **in_float64(token), ssm_state_indices=slots(1)
        )
        assert_close(decoder.step(**fixed, **token, indices=slots(1)), expected, 1, 3e-4)
    assert_close(decoder.flush(), exact["initial_state"], 2, 3e-4)


def test_a_slot_that_is_named_twice_is_flushed_once():
    flushed = []
    for named in (slots(1), slots(1, 0, 1, 1)):
        source, fixed, decoder = start(1)
        decoder.step(**fixed, **source.token(1), indices=slots(1))
        flushed.append(decoder.flush(named))
    assert same_bits(*flushed)


def test_a_refused_step_loses_nothing():
    source, fixed, decoder = start(1, half_reads=True)
    before, token = decoder.state.clone(), source.token(1)
    with pytest.raises(ValueError, match="`a`"):
        decoder.step(**fixed, **token | {"a": token["b"][:, :1]}, indices=slots(1))
    assert same_bits(decoder.flush(), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key_heads": 3}, "divisor of 4"),
        ({"ring_length": 33}, "1 to 32"),
        ({"ring_length": 4, "drafts": 4}, "0 to 3"),
        ({"half_reads": True}, "float32 state"),
    ],
)
def test_bad_options(options, message):
    state = Inputs(Layer(2, 4, state_dtype=BF16), DEVICE).packed(1)["initial_state"]
    with pytest.raises(ValueError, match=message):
        ReplayDecoder(state, **{"key_heads": 2} | options)


@pytest.mark.gpu
@both_ways
def test_a_captured_step_equals_eager_ones(half_reads):
    (source, fixed, eager), (_, _, captured) = (start(4, half_reads=half_reads) for _ in range(2))
    x = fixed | source.token(4) | {"indices": slots(4, 0, 1, 2)}
    for _ in range(20):
        eager.step(**x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.step(**x)
    for _ in range(20):
        graph.replay()
    assert same_bits(captured.flush(), eager.flush())


@pytest.mark.gpu
@both_ways
def test_captured_speculation_equals_eager(half_reads):
    pair = (start(3, half_reads=half_reads, drafts=3) for _ in range(2))
    (source, fixed, eager), (_, _, captured) = pair
    del fixed["use_qk_l2norm_in_kernel"]
    x, accepted = (
        fixed | step_inputs(source, [4, 1, 3]) | {"indices": slots(3, 0, 1)},
        slots(3, 1, 2),
    )
    for _ in range(20):
        eager.verify(**x)
        eager.accept(x["indices"], accepted)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.verify(**x)
        captured.accept(x["indices"], accepted)
    for _ in range(20):
        graph.replay()
    assert same_bits(captured.flush(), eager.flush())
