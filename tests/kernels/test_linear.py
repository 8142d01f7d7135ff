"""The fused projection. test_contracts.py has what it shares with the other operations."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gdn_decode import decode_step, fused_linear, linear, reference
from gdn_decode.launch import gpu_of
from gdn_decode.linear.batched import schedules as batching
from gdn_decode.linear.call import FP8
from gdn_decode.linear.schedules import TOKENS, Schedule
from gdn_patch.measure.linear.layer import Inputs, Layer
from gdn_patch.measure.ops import step
from support.numerics import BF16, DEVICE, FP16, FP32, ON_GPU, assert_close, same_bits, shifted

READS_FP8 = gpu_of(torch.device(DEVICE)).reads_fp8
needs_fp8 = pytest.mark.skipif(not READS_FP8, reason="needs sm_89 or newer")
SMALL = Layer(128, 40, 128, 128, gates=4)
INWARD, OUTWARD, GATED, DOWN = range(4)


def tensor(values, dtype=BF16):
    return torch.tensor(values, dtype=FP32, device=DEVICE).to(dtype)


either_kernel = pytest.mark.parametrize("batched", [False, True], ids=["few", "batched"])


def arguments(layer=SMALL, number=INWARD, batch=2, batched=False):
    inputs = Inputs(layer, DEVICE)
    x = inputs.matrix(*layer.matrices[number]) | inputs.beside_the_weights(number, batch)
    return x | {"prefetch_weights": False, "batched": batched}


def exact(x):
    wide = {name: x[name].double() for name in ("out", "side_out") if x.get(name) is not None}
    reference.fused_linear(**x | wide)
    return wide


def assert_right(x):
    expected = exact(x)
    assert fused_linear(**x) is x["out"]
    for name in expected:
        assert_close(x[name], expected[name], 1, torch.finfo(x["x"].dtype).eps)


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("function", [fused_linear, reference.fused_linear])
@either_kernel
def test_a_worked_example(function, dtype, batched):
    """x has the rms 2, so the norm gives [1, -2]. Then the gate is 3, and the up projection -1."""
    found = function(
        tensor([[1, -3]], dtype),
        tensor([[1, -1], [1, 1]], dtype),
        x_addend=tensor([[1, 1]], dtype),
        norm_weight=tensor([0, 1], dtype),
        activation="silu_mul",
        residual=tensor([[10]], dtype),
        residual_addend=tensor([[-2]], dtype),
        out=tensor([[0]], FP32),
        batched=batched,
    )
    assert found.item() == pytest.approx(8 - 3 * 0.9525741, rel=1e-5)


@needs_fp8
@either_kernel
def test_every_fp8_number_is_read_exactly_with_its_blocks_scale(batched):
    codes = torch.arange(256, device=DEVICE, dtype=torch.uint8)
    weight = torch.zeros(256, 256, dtype=torch.uint8, device=DEVICE)
    weight[:, 5] = weight[:, 200] = codes.masked_fill(codes & 127 == 127, 0)  # without the NaNs
    x, scale = tensor([[0] * 256] * 2), tensor([[1, 2], [4, 8]], FP32)
    x[0, 5] = x[1, 200] = 1
    found = fused_linear(x, weight.view(FP8), weight_scale=scale, out=x.float(), batched=batched)
    assert torch.equal(found, weight.view(FP8)[:, 5].float() * scale.T.repeat_interleave(128, 1))


@either_kernel
@given(st.data())
def test_any_shape_and_schedule_matches_float64(batched, data):
    def pick(*values):
        return data.draw(st.sampled_from(values))

    if ON_GPU:  # where each new call compiles for seconds
        layer, schedule = Layer(528, 150, 72, 37, gates=6), Schedule(16, 4, 32, 5, True, 128)
    else:
        # An error is relative to its row. Batched, a row of one number near zero is past the bound.
        fp8, sizes = pick(False, True), st.integers(3 if batched else 1, 40)
        C, core, inner = (pick(128, 384) if fp8 else data.draw(st.integers(8, 200)) for _ in "123")
        layer = Layer(C, data.draw(sizes), core, inner, 1, pick(BF16, FP16), fp8, data.draw(sizes))
        schedule = Schedule(pick(64, 128), pick(1, 2), pick(32, 64), pick(1, 3))
    launcher, tokens = linear.launcher, st.integers(1, 64 if batched else 16)
    if batched:
        sizes = (64, 64, 4, 8, 132) if ON_GPU else (pick(32, 128), pick(64, 256), 4, 1, pick(1, 9))
        launcher, schedule = linear.batched.launcher, batching.Schedule(*sizes)
    x = arguments(layer, pick(INWARD, OUTWARD, GATED, DOWN), data.draw(tokens), batched)
    with launcher.held_to(schedule._replace(dependent_launch=False)):
        assert_right(x)


@pytest.mark.parametrize("fp8", [False, pytest.param(True, marks=needs_fp8)])
def test_rows_too_long_to_unroll(fp8):
    with linear.launcher.held_to(Schedule(16, 1, 64, 5)):
        assert_right(arguments(Layer(2688, 5, fp8=fp8, gates=2), batch=7))


@pytest.mark.parametrize(
    ("layer", "number"), [(Layer(8320, 5, gates=2), INWARD), (Layer(24, core=384), OUTWARD)]
)
def test_a_batched_calls_workspace_may_hold_anything_and_must_be_large_enough(layer, number):
    x = arguments(layer, number, 3, batched=True)
    workspace = linear.new_workspace(x["x"], x["weight"]).fill_(torch.nan)
    assert_right(x | {"workspace": workspace})
    assert not workspace.isnan().all()
    with pytest.raises(ValueError, match="new_workspace"):
        fused_linear(**x, workspace=workspace[1:])


@either_kernel
def test_weights_are_read_where_they_lie(batched):
    x = arguments(batched=batched)
    wide = x["weight"].new_full((len(x["weight"]), SMALL.C + 3), torch.nan)
    x["weight"] = wide[:, 1:-2].copy_(x["weight"])
    assert_right(x | {"x": shifted(x["x"])})


@either_kernel
def test_fp16_that_is_large_before_the_norm_stays_in_range(batched):
    x = arguments(replace(SMALL, dtype=FP16), GATED, batched=batched)
    assert_right(x | {"x": x["x"].sign() * 60000, "norm_weight": x["norm_weight"].abs() + 1})


@pytest.mark.parametrize("batch", [2, 3, 9])
@pytest.mark.parametrize("spoilt", [torch.nan, torch.inf])
@either_kernel
def test_a_padding_row_of_any_content_touches_no_other(batch, spoilt, batched):
    x = arguments(batch=batch, batched=batched)
    clean = fused_linear(**x).clone()
    x["x"][-1] = spoilt
    assert same_bits(fused_linear(**x)[:-1], clean[:-1])


@either_kernel
def test_the_residual_may_be_the_output(batched):
    x = arguments(replace(SMALL, core=256), OUTWARD, batched=batched)
    assert_right(x | {"out": x["residual"]})


def test_no_tokens_give_no_rows():
    assert fused_linear(tensor([[0] * 8])[:0], tensor([[0] * 8] * 3)).shape == (0, 3)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda x: {"x": x["x"].repeat(9, 1)}, "at most 16 tokens, got 18. `batched=True`"),
        (lambda x: {"x": x["x"].repeat(33, 1), "batched": True}, "at most 64 tokens, got 66$"),
        (lambda x: {"x": x["x"].float()}, "`x`"),
        (lambda x: {"weight": x["weight"].half()}, "`weight`"),
        (lambda x: {"weight": x["weight"].T}, "`weight`"),
        (lambda x: {"weight": x["weight"].to(FP8)}, "scales for FP8 weights"),
        (lambda x: {"weight_scale": x["x"].float()}, "and for no others"),
        (lambda x: {"activation": "gelu"}, "None or 'silu_mul'"),
        (lambda x: {"activation": "silu_mul", "weight": x["weight"][:3]}, "an even N"),
        (lambda x: {"norm_weight": x["x"][0, :5].clone()}, "`norm_weight`"),
        (lambda x: {"residual": None}, "a `residual` beside it"),
        (lambda x: {"side_weight": x["weight"]}, "`side_weight`, `side_out`"),
        (lambda x: {"out": x["x"]}, "no memory in common with `x`"),
        (lambda x: {"out": x["out"][:1].expand(2, -1)}, "`out`"),
        (lambda x: {"residual": x["out"][:, 1:]}, "unless it is that very tensor"),
    ],
)
def test_bad_calls_are_refused_by_name(change, said):
    x = arguments(number=OUTWARD)
    with pytest.raises(ValueError, match=said):
        fused_linear(**x | change(x))


@pytest.mark.gpu
def test_triton_still_compiles_after_a_failure_in_its_threads():
    assert_right(arguments(number=DOWN))
    x = arguments(replace(SMALL, inner=144), DOWN)
    broken = mock.patch.object(linear.launcher.kernel, "compile", side_effect=OSError("no ptxas"))
    with broken, pytest.raises(OSError, match="no ptxas"):
        fused_linear(**x)
    assert_right(x)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [*TOKENS, 32, 64])
def test_it_is_as_close_to_float64_as_a_norm_a_product_and_an_activation_apart(tokens):
    x = arguments(Layer(), GATED, tokens, batched=tokens > 16)
    normed = torch.rms_norm(x["x"].float(), [Layer.C], 1 + x["norm_weight"].float(), 1e-6)
    gate, up = (normed.bfloat16() @ x["weight"].T).float().chunk(2, 1)
    apart, expected = (torch.nn.functional.silu(gate) * up).bfloat16(), exact(x)["out"]
    ours = fused_linear(**x | {"prefetch_weights": True})
    assert (ours - expected).norm() <= (apart - expected).norm()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layer", "promised"),
    [
        *[(Layer(), True), (Layer(1024, 8192, 2048, 3584, gates=32), False)],
        pytest.param(Layer(1024, 8192, 2048, 3584, fp8=True, gates=32), True, marks=needs_fp8),
    ],
    ids=str,
)
def test_a_replayed_chain_gives_the_bits_of_launches_that_wait(layer, promised):
    """Each launch reads what the last wrote, and overwrites what an earlier one read."""
    inputs = Inputs(layer, DEVICE)
    matrices = [inputs.matrix(*sides) | {"prefetch_weights": promised} for sides in layer.matrices]
    for tokens in (1, 4, 11, 24, 64):
        calls = [inputs.beside_the_weights(n, tokens) | each for n, each in enumerate(matrices)]
        calls = [call | {"batched": tokens > 16} for call in calls]
        inward, outward, gated, down = calls
        hidden, stream, starts = (
            inward["x"],
            inward["x_addend"],
            inputs.normal(2, 2, tokens, layer.C),
        )
        outward |= {"x": inward["out"][:, : layer.core], "residual": hidden}
        outward |= {"residual_addend": stream, "out": stream}
        gated["x"], down["x"], down["out"] = stream, gated["out"], hidden

        def chain(between=lambda: None, calls=calls):
            for call in calls * 3:
                fused_linear(**call)
                between()

        def result(run, start, terms=(hidden, stream), gates=inward["side_out"]):
            for term, value in zip(terms, start, strict=True):
                term.copy_(value)
            run()
            return torch.cat([*terms, gates], 1)

        expected = [result(lambda: chain(torch.cuda.synchronize), start) for start in starts]
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            chain()
        wrong = sum(
            (result(graph.replay, starts[i % 2]) != expected[i % 2]).sum() for i in range(2000)
        )
        assert not wrong, tokens


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 4, 24])
def test_a_step_that_loads_its_state_behind_a_projection_misses_no_write(tokens):
    """One state for all the layers, so each step reads what the last one wrote."""
    layer = Layer(1024, inner=0)
    inward, outward = (
        arguments(layer, number, tokens, tokens > 16) | {"prefetch_weights": True}
        for number in range(2)
    )
    core = step.RECORD.arguments(step.WITH_NORM, step.Layer(16, 32), tokens, DEVICE)
    qkv, z = inward["out"].split(core["mixed_qkv"].shape[1], 1)
    core |= {"mixed_qkv": qkv, "z": z.unflatten(1, (32, 128))}
    outward |= {"x": core["out"].flatten(1), "out": inward["x"]}
    changing = inward["x"], core["state"], core["conv_state"]
    start = [each.clone() for each in changing]

    def chain(between):
        for each, value in zip(changing, start, strict=True):
            each.copy_(value)
        for _ in range(4):
            for launch in (
                lambda: fused_linear(**inward),
                lambda: decode_step(**core, prefetch_state=True),
                lambda: fused_linear(**outward),
            ):
                launch()
                between()

    chain(torch.cuda.synchronize)
    expected = inward["x"].clone()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        chain(lambda: None)
    assert not sum(graph.replay() or (inward["x"] != expected).sum() for _ in range(2000))
