"""The mixture of experts. test_contracts.py has what it shares with the other operations."""

import math
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gdn_decode import Experts, moe, moe_decode, reference
from gdn_decode.launch import gpu_of
from gdn_decode.moe.experts import FP8
from gdn_decode.moe.schedules import Schedule
from gdn_decode.schedule import Gpu
from gdn_patch.measure.moe.layer import Inputs, Layer
from support.numerics import BF16, DEVICE, FP16, FP32, ON_GPU, assert_close, same_bits, shifted

NAN, INF = float("nan"), float("inf")
LOGITS = [0, math.log(3), -1, -2]
SMALL = Layer(8, 2, 128, 64, 32)
ORDERS = ("halves", "swapped", "alternating", "blocks_of_32")
READS_FP8 = gpu_of(torch.device(DEVICE)).reads_fp8
needs_fp8 = pytest.mark.skipif(not READS_FP8, reason="needs sm_89 or newer")


def tensor(values, dtype=FP32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def zeros(*shape, dtype=FP32):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def arguments(layer=SMALL, batch=2, seed=0):
    inputs = Inputs(layer, DEVICE, seed)
    return inputs.weights() | inputs.tokens(batch)


def exact(x):
    wide = {name: x[name].double() for name in ("out", "shared_out") if x.get(name) is not None}
    reference.moe_decode(**x | wide)
    return wide


def assert_right(x, expected=None):
    expected = expected or exact(x)
    assert moe_decode(**x) is x["out"]
    for name in expected:
        assert_close(x[name], expected[name], 1, 4e-6)


def shares(E, top_k, x=None, **routing):
    """[T, E]: each expert's weights are zero, and its down bias marks it."""
    x = zeros(len(routing["router_logits"]), E) if x is None else x
    C = x.shape[1]
    experts = Experts(zeros(E, 2, C), zeros(E, C, 1), w2_bias=torch.eye(E, C, device=DEVICE))
    found = [
        function(x, experts, top_k=top_k, out=zeros(len(x), C), **routing)[:, :E]
        for function in (moe_decode, reference.moe_decode)
    ]
    torch.testing.assert_close(*found, equal_nan=True)
    return found[0]


def chosen(found):
    return [row.nonzero().flatten().tolist() for row in found]


def test_routing_is_a_softmax_over_the_top_logits():
    found = shares(4, 2, router_logits=tensor([LOGITS]))
    assert found[0].tolist() == pytest.approx([0.25, 0.75, 0, 0], abs=1e-6)


def test_the_routers_bias_counts():
    found = shares(4, 2, zeros(1, 4) + 1, router_weight=zeros(4, 4), router_bias=tensor(LOGITS))
    assert found[0].tolist() == pytest.approx([0.25, 0.75, 0, 0], abs=1e-6)


def test_the_down_bias_comes_before_the_routing_weight():
    experts = Experts(zeros(4, 2, 1), zeros(4, 1, 1), w2_bias=tensor([[1], [2], [3], [4]]))
    found = moe_decode(zeros(1, 1), experts, top_k=2, router_logits=tensor([LOGITS]))
    assert found.item() == pytest.approx(1.75)


@pytest.mark.parametrize(
    ("activation", "gate", "up", "hidden"),
    [
        *[("swiglu_oai", 8, -9, -41.9997), ("swiglu_oai", 1, 1, 1.69159)],
        *[("swiglu_oai", -8, 9, -7.8136e-5), ("silu", 8, -9, -71.9759)],
    ],
)
def test_activations(activation, gate, up, hidden):
    experts = Experts(tensor([[[gate], [up]]]), tensor([[[1]]]))
    options = {"top_k": 1, "router_logits": zeros(1, 1), "activation": activation}
    for function in (moe_decode, reference.moe_decode):
        assert function(tensor([[1]]), experts, **options).item() == pytest.approx(hidden, rel=1e-4)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_ties_go_to_the_lower_index(dtype):
    rows = [[1, 2, 1, 2, 1], [-0.0, -1, 0, -0.0, 0], [-3] * 5, [-INF, -2, -INF, -5, -1]]
    found = shares(5, 3, router_logits=tensor(rows, dtype))
    assert chosen(found) == [[0, 1, 3], [0, 2, 3], [0, 1, 2], [1, 3, 4]]


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_logits_are_rounded_as_the_hosts_router_rounds_them(dtype):
    """Expert 1 leads in fp32. Halfway rounds to even: down for the first token, up for the last."""
    half = torch.finfo(dtype).eps / 2
    weight, x = tensor([[1, 0], [1, half]], dtype), tensor([[1, 1], [1, 1.5], [1, 3]], dtype)
    assert chosen(shares(2, 1, x, router_weight=weight)) == [[0], [1], [1]]
    assert chosen(shares(2, 1, x, router_weight=weight.float())) == [[1], [1], [1]]


@pytest.mark.parametrize("spoilt", [NAN, -NAN, INF, -INF])
def test_a_row_of_nan_or_infinite_logits_stays_within_the_experts_and_harms_no_other(spoilt):
    logits = tensor([LOGITS, [spoilt] * 4, LOGITS[::-1]], BF16)
    found = shares(4, 2, router_logits=logits)
    assert found[1].isnan().all() and chosen(found[::2]) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("apart", [True, False], ids=["two outputs", "one"])
def test_a_padded_row_chooses_no_expert_and_gives_zero(apart):
    x = arguments(batch=3) | ({} if apart else {"shared_out": None})
    x["x"][1], x["is_padding"] = NAN, tensor([[0, 1], [1, 0], [0, 1]], torch.bool)[:, 0]
    x["workspace"] = moe.new_workspace(x["x"], x["experts"], top_k=2, shared=x["shared"]).fill_(NAN)
    assert_right(x)
    assert not x["out"][1].any() and x["out"][::2].all()


def test_the_weights_of_experts_that_nobody_chose_are_not_read():
    x = arguments() | {"router_weight": None, "router_logits": zeros(2, 8)}
    x["router_logits"][:, [3, 6]] = 1
    expected = exact(x)
    for weight in x["experts"][:2]:
        weight[[0, 1, 2, 4, 5, 7]] = NAN
    assert_right(x, expected)


def laid_out(halves, order):
    gate, up = halves.unflatten(1, (2, -1)).unbind(1)
    if order == "blocks_of_32":
        return torch.stack([half.unflatten(1, (-1, 32)) for half in (up, gate)], 2).flatten(1, 3)
    if order == "alternating":
        return torch.stack([gate, up], 2).flatten(1, 2)
    return torch.cat([up, gate] if order == "swapped" else [gate, up], 1)


@pytest.mark.parametrize("order", ORDERS)
def test_each_order_of_gate_and_up_rows_gives_the_same(order):
    x = arguments(replace(SMALL, like_gpt_oss=True))
    experts, expected = x["experts"], exact(x)
    rows = {name: laid_out(getattr(experts, name), order) for name in ("w13", "w13_bias")}
    assert_right(x | {"experts": experts._replace(**rows, gate_up=order)}, expected)


def test_the_reference_is_transformers_layer():
    from transformers.models.qwen3_next import modeling_qwen3_next as qwen

    sizes = {"num_experts": 8, "num_experts_per_tok": 2, "hidden_size": 128}
    sizes |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 32}
    config = qwen.Qwen3NextConfig(**sizes, experts_implementation="eager")
    block, x = qwen.Qwen3NextSparseMoeBlock(config), arguments(replace(SMALL, dtype=FP32), 5)
    gate, up = x["shared"].w13[0].chunk(2)
    weights = {"gate.weight": x["router_weight"], "shared_expert_gate.weight": x["shared_gate"]}
    weights |= {"experts.gate_up_proj": x["experts"].w13, "experts.down_proj": x["experts"].w2}
    shared = {"gate": gate, "up": up, "down": x["shared"].w2[0]}
    weights |= {f"shared_expert.{name}_proj.weight": shared[name] for name in shared}
    block.load_state_dict(weights, assign=True)
    with torch.no_grad():
        assert_close(block(x["x"][None])[0], exact(x | {"shared_out": None})["out"], 1, 4e-6)


@needs_fp8
@pytest.mark.parametrize("block", [(128, 128), (64, 64), (32, 128), (1, 1024)])
def test_fp8_weights_are_multiplied_by_their_blocks_scales(block):
    x = arguments(Layer(3, 2, 320, 192, 0, fp8=True), 1)
    scales, plain = {}, {}
    for name in ("w13", "w2"):
        _, rows, columns = (weight := getattr(x["experts"], name)).shape
        count = 3 * (down := -(-rows // block[0])) * (across := -(-columns // block[1]))
        scale = tensor([0.5, 2, 3, 1, 0.25] * count)[:count].view(3, across, down).mT / 16
        spread = scale.repeat_interleave(block[0], 1).repeat_interleave(block[1], 2)
        scales[f"{name}_scale"], plain[name] = scale, weight.float() * spread[:, :rows, :columns]
    expected = exact(x | {"experts": Experts(**plain)})
    assert_right(x | {"experts": x["experts"]._replace(**scales)}, expected)


@needs_fp8
def test_the_shared_expert_may_differ_in_dtype_size_and_order():
    x = arguments(replace(SMALL, inner=16, fp8=True))
    shared = Inputs(SMALL, DEVICE, 1).experts(1, 300, "alternating")
    x["shared"] = shared._replace(w13=shared.w13[0], w2=shared.w2[0])
    assert_right(x | {"shared_gate": x["shared_gate"][0]})
    assert_right(x | {"shared_gate": None, "shared_out": None})


@given(
    st.sampled_from([1, 3, 8, 33]),
    st.integers(1, 4),
    st.sampled_from([8, 72, 128, 530]),
    st.sampled_from([32, 96, 544]),
    st.sampled_from([0, 40]),
    st.sampled_from([BF16, FP16, FP32]),
    st.booleans(),
    st.sampled_from(ORDERS),
    st.booleans(),
)
def test_any_layer_matches_float64(E, top, C, inner, shared, dtype, fp8, order, like_gpt_oss):
    E = min(E, 3) if C * inner > 10_000 else E
    layer = Layer(E, min(top, E), C, inner, shared, dtype, fp8 and READS_FP8, order, like_gpt_oss)
    assert_right(arguments(layer, 2 if ON_GPU or C * inner < 10_000 else 1, seed=top))


def test_it_does_not_matter_how_programs_divide_the_experts():
    x, is_dependent = (
        arguments(Layer(5, 3, 300, 80, 80), 1),
        gpu_of(torch.device(DEVICE)).overlaps_launches,
    )
    expected = exact(x)
    for units, chunk, rows, early in ((128, 512, 128, 0), (64, 256, 64, 1), (32, 128, 128, 3)):
        units, rows = (units // 32, rows // 64) if ON_GPU else (units, rows)
        with moe.launcher.held_to(Schedule(units, chunk, 1, rows, 2, early, is_dependent)):
            assert_right(x | {name: torch.full_like(x[name], NAN) for name in expected}, expected)


def share_of(experts, rank, ranks):
    """As vLLM splits them: the inner axis, and the down bias on the first rank alone."""

    def part(x, axis, halves=1):
        return (
            x
            if x is None
            else x.unflatten(axis, (halves, ranks, -1))
            .select(axis + 1, rank)
            .flatten(axis, axis + 1)
        )

    w13, w13_scale, w13_bias = (part(x, 1, 2) for x in experts[:6:2])
    bias = None if experts.w2_bias is None else experts.w2_bias * (rank == 0)
    return Experts(w13, part(experts.w2, 2), w13_scale, part(experts.w2_scale, 2), w13_bias, bias)


@pytest.mark.parametrize("fp8", [False, pytest.param(True, marks=needs_fp8)])
def test_the_ranks_of_tensor_parallelism_add_up_to_the_layer(fp8):
    layer = Layer(32, fp8=fp8) if ON_GPU else Layer(4, 2, 128, 256, 256, fp8=fp8)
    x, ranks = arguments(replace(layer, like_gpt_oss=not fp8)), 4 if ON_GPU else 2
    x |= {"out": None, "shared_out": None}
    total = zeros(*x["x"].shape)
    for rank in range(ranks):
        own = {name: share_of(x[name], rank, ranks) for name in ("experts", "shared")}
        total += moe_decode(**x | own | {"out": torch.empty_like(total)})
    assert_close(total, exact(x | {"out": total})["out"], 1, 4e-6)


@pytest.mark.xdist_group("tens of gigabytes")
def test_an_expert_past_32_bits_of_offset_is_read_in_place():
    """As is the last of Qwen3.5-397B's 512. Memory that is never touched costs none."""
    x = arguments(Layer(2, 2, 128, 32, 0))
    expected, far = exact(x), {}
    for name, weight in zip(("w13", "w2"), x["experts"], strict=False):
        far[name] = weight.new_empty_strided(
            (512, *weight.shape[1:]), (4096 * 2048, *weight.stride()[1:])
        )
        far[name][256], far[name][511] = weight
    logits = zeros(2, 512, dtype=BF16) - 99
    logits[:, [256, 511]] = (x["x"].float() @ x["router_weight"].float().T).bfloat16()
    x |= {"experts": Experts(**far), "router_weight": None, "router_logits": logits}
    assert_right(x, expected)


def test_padded_and_unaligned_weights_are_read_in_place():
    x = arguments(replace(SMALL, like_gpt_oss=True, fp8=READS_FP8))
    expected = exact(x)

    def padded(t):
        return t.new_zeros(*t.shape[:-1], t.shape[-1] + 3)[..., 1:-2].copy_(t)

    for change in (padded, shifted):
        moved = {name: change(x[name]) for name in ("router_weight", "shared_gate")}
        for name in ("experts", "shared"):
            moved[name] = Experts(*(change(t) if torch.is_tensor(t) else t for t in x[name]))
        assert_right(x | moved, expected)


def test_the_output_may_be_the_input():
    x = arguments() | {"shared_out": None}
    assert_right(x | {"out": x["x"]})


def with_experts(**changes):
    return lambda x: {"experts": x["experts"]._replace(**changes)}


PACKED = zeros(8, 128, 64, dtype=torch.uint8), zeros(8, 128, 32, dtype=torch.uint8)
HALVES = {"w13_scale": zeros(8, 2, 1), "w2_scale": zeros(8, 1, 1)}  # for gate and up apart
QUANTISED = {"w13": zeros(8, 128, 128, dtype=FP8), "w2": zeros(8, 128, 64, dtype=FP8)}
REFUSED = {
    "MXFP4": with_experts(w13=PACKED[0], w2=PACKED[1], w13_scale=zeros(8, 128, 4).byte()),
    "Marlin|got torch.int32": with_experts(w13=zeros(8, 8, 256).int(), w2=zeros(8, 4, 256).int()),
    "experts.w2.*shape": lambda x: with_experts(w2=x["experts"].w2.mT.contiguous())(x),
    "experts.w13.*stride": lambda x: with_experts(w13=x["experts"].w13.mT)(x),
    "experts.w13.*2I=128": lambda x: with_experts(w13=x["experts"].w13[:, :64])(x),
    "w13_scale.*none": with_experts(**QUANTISED),
    "w2_scale.*some": with_experts(w2_scale=zeros(8, 1, 1)),
    "w13_scale.*(powers of two|sm_89)": with_experts(**QUANTISED, w13_scale=zeros(8, 3, 1)),
    "w13_scale.*(96 rows apart|sm_89)": with_experts(
        w13=zeros(8, 192, 128).to(FP8), w2=zeros(8, 128, 96).to(FP8), **HALVES
    ),
    "w13_scale.*(16 across|sm_89)": with_experts(**QUANTISED, w13_scale=zeros(8, 1, 16)),
    "w2_bias": with_experts(w2_bias=zeros(128)),
    "gate_up.*halves": with_experts(gate_up="interleaved"),
    "shared.gate_up.*32": lambda _: {"shared": Inputs(SMALL, DEVICE).experts(1, 40, ORDERS[3])},
    "shared.w2.*E=1": lambda x: {"shared": x["experts"]},
    "shared_gate.*no `shared`": lambda _: {"shared": None},
    "expected one of them": lambda _: {"router_weight": None},
    "and `router_logits`": lambda _: {"router_logits": zeros(2, 8)},
    "router_bias": lambda _: {
        "router_weight": None,
        "router_logits": zeros(2, 8),
        "router_bias": zeros(8),
    },
    "router_weight.*E=8": lambda x: {"router_weight": x["router_weight"][:7]},
    "top_k.*got 9": lambda _: {"top_k": 9},
    "top_k.*got 0": lambda _: {"top_k": 0},
    "at most 16": lambda _: arguments(replace(SMALL, E=20, top=17)),
    "activation": lambda _: {"activation": "gelu"},
    "`x`": lambda x: {"x": x["x"][None]},
    "out.*overlap": lambda x: {"out": x["out"][:1].expand(2, -1)},
    "is_padding": lambda _: {"is_padding": zeros(2)},
    "new_workspace": lambda _: {"workspace": zeros(100)},
    "multiple of 8": lambda _: {"workspace": zeros(10_000)[1:]},
}


@pytest.mark.parametrize("said", REFUSED)
def test_what_it_cannot_read_is_refused_by_name(said):
    x = arguments()
    with pytest.raises(ValueError, match=said):
        moe_decode(**x | REFUSED[said](x))
    assert x["out"].isnan().all()


def test_fp8_is_refused_on_an_a100():
    x = Inputs(replace(SMALL, fp8=True), "cpu")
    with pytest.raises(ValueError, match="sm_89"):
        moe.launcher.compile_for(
            Gpu("cuda", 80, 32), lambda: moe_decode(**x.weights(), **x.tokens(1))
        )


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, pytest.param(True, marks=needs_fp8)])
def test_layers_that_share_a_workspace_give_the_same_bits_in_every_replay(fp8):
    """Their kernels overlap, so a read that comes too early would find the last layer's numbers."""
    layers = [arguments(Layer(32, fp8=fp8), 1 + seed % 3, seed) for seed in range(6)]
    expected = [moe_decode(**x).clone() for x in layers]
    x = layers[2]
    workspace = moe.new_workspace(x["x"], x["experts"], top_k=8, shared=x["shared"])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = [moe_decode(**x | {"out": None}, workspace=workspace) for x in layers * 8]
    for _ in range(100):
        graph.replay()
        assert same_bits(torch.cat(found), torch.cat(expected * 8))


@pytest.mark.gpu
def test_a_call_is_three_launches():
    moe_decode(**(x := arguments(Layer(32), 16)))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        moe_decode(**x)
        torch.cuda.synchronize()
    assert sum(event.device_type.name == "CUDA" for event in profile.events()) == 3


@pytest.mark.gpu
@pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM installed")
@pytest.mark.parametrize(("E", "top"), [(256, 8), (512, 10), (32, 4)])
def test_it_picks_vllms_experts_ties_included(E, top):
    from vllm.model_executor.layers.fused_moe import fused_topk

    x = arguments(Layer(E, top, 2048, 1, 0), 64)
    x["router_weight"] = x["router_weight"].sign() / 32  # so that many logits are equal
    x["x"] = x["x"].sign()
    logits = (x["x"].float() @ x["router_weight"].float().T).bfloat16()
    weights, ids, _ = fused_topk(x["x"], logits, top, renormalize=True)
    found = shares(E, top, x["x"], router_weight=x["router_weight"])
    torch.testing.assert_close(found, torch.zeros_like(found).scatter(1, ids.long(), weights))
    last, next_ = logits.topk(top + 1).values[:, -2:].T
    assert (last == next_).any()
