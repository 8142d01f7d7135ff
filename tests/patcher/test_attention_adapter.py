"""Paged attention behind the real `forward` of vLLM's two backends."""

import importlib
import logging
import math
import os
import sys
from types import ModuleType
from types import SimpleNamespace as Bag
from unittest import mock

import pytest
import torch

import gdn_decode
from gdn_decode import tuning
from gdn_decode.attention import prefixes
from gdn_decode.attention.schedules import DRAFTS, ONE, PROMPTS, VARIANTS
from gdn_patch.hosts.vllm import names
from gdn_patch.measure.attention.layer import Inputs, Layer
from gdn_patch.server import patching
from gdn_patch.server.checks import CHECKS
from gdn_patch.server.core.attention import Wins
from gdn_patch.server.states import STATES
from gdn_patch.server.vllm import attention, attention_check, mixed_attention
from support import stubs
from support.numerics import DEVICE, FP16, assert_close
from support.plain_layer import as_patched

SWITCH, LAYER = "GDN_DECODE_ATTENTION", Layer(4, 2, 64, FP16, block=16)
TRITON, FLASH_2, FLASH_3 = map(names.attention_rival, (None, 2, 3))


@pytest.fixture(autouse=True)
def afresh():
    with as_patched("0.36.0"), mock.patch.dict(os.environ), mock.patch.dict(tuning.users()):
        yield


def as_vllm_calls(x):
    theirs = {
        "k_cache": "k",
        "v_cache": "v",
        "seq_lens": "seqused_k",
        "max_query_len": "max_seqlen_q",
    }
    call = {theirs.get(name, name): x[name] for name in x if name not in ("window", "sinks")}
    return call | {"causal": True, "window_size": (-1, -1), "softcap": 0, "softmax_scale": 0.125}


class Seam:
    """With spies for both kernels."""

    def __init__(self, name=names.UNIFIED, stock=None, **fixed):
        self.stock, self.fixed = mock.Mock(return_value="stock"), fixed
        setattr(backend := ModuleType("backend"), name, stock or stubs.as_vllms(name, self.stock))
        attention._install(backend, name)
        self.function = getattr(backend, name)

    def takes(self, requests=1, queries=1, **changes):
        call = as_vllm_calls(Inputs(LAYER, DEVICE).batch([queries] * requests, [20] * requests))
        with mock.patch.object(gdn_decode, "paged_attention") as self.ours:
            return self.function(**call | self.fixed | changes) != "stock"


def tune(variant, **by_rival):
    """Ours wins up to that many requests."""
    hosts = {
        rival: tuning.Comparison("0.35.0", tuning.Ranges([(most, True), (math.inf, False)]))
        for rival, most in by_rival.items()
    }
    gpu = gdn_decode.launch.gpu_of(torch.device(DEVICE))
    tuning.users()[variant.key(LAYER.shape, gpu)] = tuning.Entry(None, hosts)


@pytest.fixture
def gdn_layer():
    STATES.has_gdn_layers = True


def _anything_else(**known):
    return type("Known", (Bag,), {"__getattr__": lambda *_: None})(**known)


@pytest.mark.download
@pytest.mark.parametrize("version", ["0.18.0", "0.25.1", "0.36.0"])  # one for each cache layout
@pytest.mark.parametrize("role", [names.TRITON_BACKEND, names.FLASH_BACKEND])
def test_a_backend_gets_the_right_result_from_ours(make_env, monkeypatch, version, role):
    env, layer = make_env(version), Layer(4, 2, 64, FP16, block=16, window=9, sinks=True)
    x = Inputs(layer, DEVICE).batch([1, 3], [30, 12])
    exact = gdn_decode.reference.paged_attention(**x | {"out": x["out"].double(), "scale": 0.2})
    k, v = x["k_cache"], x["v_cache"]
    halves = 0 if (version, role) == ("0.18.0", names.FLASH_BACKEND) else 1
    cache = (
        torch.cat([k, v], 3).transpose(1, 2) if version > "0.26" else torch.stack([k, v], halves)
    )
    name = names.FLASH if role == names.FLASH_BACKEND else names.UNIFIED
    real = dict.fromkeys(
        ("AttentionImpl", "VllmJitKernel"),
        type("Base", (), {"__class_getitem__": classmethod(lambda c, _: c)}),
    )
    real |= {"canonicalize_singleton_dim_strides": lambda tensor: tensor}
    with stubs.around(env, monkeypatch), mock.patch.dict(stubs.REAL, real):
        os.environ[SWITCH] = "1"
        sys.meta_path.insert(0, stubs.Finder("vllm.v1.attention.ops"))
        backend = importlib.import_module(env.row.modules[role])
        setattr(backend, name, stubs.as_vllms(name, mock.Mock()))
        attention._install(backend, name)
        impl = object.__new__(patching.class_with(backend, "_forward_encoder_attention"))
        vars(impl).update(
            **{"scale": 0.2, "sliding_window": (8, 0), "sinks": x["sinks"], "head_size": 64},
            **{"attn_type": "decoder", "kv_cache_dtype": "auto", "num_kv_heads": 2},
            **{"alibi_slopes": None, "logits_soft_cap": 0, "chunk_lookback": -1},
            **{"vllm_flash_attn_version": 3, "dcp_world_size": 1, "_kv_quant_mode": 0},
            **dict.fromkeys(("use_alibi_sqrt", "use_td", "_is_per_token_head_quant"), False),
            **{"supports_quant_query_input": True, "_set_kv_ptr_range": False},
        )
        metadata = _anything_else(
            **{"query_start_loc": x["cu_seqlens_q"], "num_actual_tokens": 4, "causal": True},
            **{name: x[name] for name in ("seq_lens", "block_table", "max_query_len")},
            use_cascade=False,
        )
        scales = _anything_else(**{f"_{n}_scale": x["sinks"][0].float() for n in "qkv"})
        impl.forward(scales, x["q"], None, None, cache, metadata, x["out"])
    assert_close(x["out"], exact, 1, 3e-4)


def test_another_model_gets_it_only_when_asked():
    tune(ONE, **{TRITON: 8})
    assert not Seam().takes()
    os.environ[SWITCH] = "1"
    seam = Seam()
    assert seam.takes() and seam.takes(9, 17)
    assert not seam.takes(9)  # the user's own figures still count


def test_a_served_model_gets_it_where_it_won_against_that_backend(gdn_layer):
    for variant in VARIANTS:
        tune(variant, **dict.fromkeys((TRITON, FLASH_2, FLASH_3), 0))
    tune(ONE, **{TRITON: 8, FLASH_2: 4, FLASH_3: 2})
    tune(DRAFTS, **{TRITON: 1, FLASH_2: 1, FLASH_3: 0})
    seams = Seam(), Seam(names.FLASH, fa_version=2), Seam(names.FLASH, fa_version=3)
    assert [[s.takes(n) for n in (2, 3, 5, 9)].count(True) for s in seams] == [3, 2, 1]
    assert [[s.takes(1, n) for n in (2, 4, 5, 17)].count(True) for s in seams] == [2, 2, 0]


def test_both_kernels_are_warmed_if_each_has_steps(gdn_layer):
    tune(ONE, **{TRITON: 2}), tune(PROMPTS, **{TRITON: 0})
    seam = Seam()
    assert not seam.takes(1, 17) and seam.ours.called
    assert not seam.takes(1, 17) and not seam.ours.called
    seam.stock.reset_mock()
    assert seam.takes() and seam.takes() and seam.stock.call_count == 1
    STATES.warming_up = True  # vLLM measures the memory that either may take
    assert seam.takes() and seam.stock.call_count == 2


@pytest.mark.parametrize(
    "mode",
    [
        *({name: torch.ones(4)} for name in ("alibi_slopes", "qq_bias", "output_scale", "causal")),
        *({name: torch.ones(1)} for name in ("mm_prefix_range", "k_scale_cache", "dynamic_causal")),
        *[{"causal": False}, {"softcap": 30.0}, {"chunk_lookback": 0}, {"kv_quant_mode": 3}],
        *[{"window_size": (8, 8)}, {"block_table": None}, {"return_softmax_lse": True}],
        *[{"rswa_window": 4}, {"mask_mod": print}, {"out": None}, {"of_a_later_release": None}],
    ],
    ids=lambda mode: next(iter(mode)),
)
def test_other_modes_and_unknown_arguments_go_to_the_host(mode, caplog):
    os.environ[SWITCH] = "1"
    seam = Seam()
    assert not seam.takes(**mode) and not seam.ours.called and not caplog.messages
    assert seam.stock.call_args.kwargs.keys() >= mode.keys() and seam.takes()


def test_batch_invariance_and_another_plugins_function_stay(caplog):
    os.environ[SWITCH] = "1"
    assert not Seam(stock=lambda **_: "stock").takes()
    assert "other code has replaced unified_attention" in caplog.text
    os.environ["VLLM_BATCH_INVARIANT"] = "1"
    assert not Seam().takes()


def test_a_layout_that_ours_refuses_goes_to_the_host_with_one_warning(caplog):
    os.environ[SWITCH] = "1"
    seam, call = Seam(names.FLASH), as_vllm_calls(Inputs(LAYER, DEVICE).batch([1], [20]))
    assert seam.function(**call) is call["out"]
    assert [seam.function(**call | {"v": call["v"][..., :32]}) for _ in range(2)] == ["stock"] * 2
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


@pytest.mark.parametrize(
    ("name", "switch"), [("paged attention", SWITCH), ("experts", "GDN_DECODE_MOE")]
)
def test_a_switch_keeps_its_feature_out_of_a_server(env, name, switch):
    env.cli("apply")
    assert name in env.status()["replaced"]
    found = env.status(**{switch: "0"})
    assert found["not_replaced"] == {name: f"{switch} is 0"} and not found["shortfall"]


def test_it_notes_the_graphs_in_which_the_host_took_no_call(monkeypatch):
    monkeypatch.setenv(SWITCH, "1")
    seam = Seam()
    assert seam.takes(4) and not attention.in_graphs
    monkeypatch.setattr(attention, "in_capture", lambda _: True)
    assert seam.takes(1) and seam.takes(2) and not seam.takes(2, softcap=30) and seam.takes(2)
    assert not seam.takes(3, softcap=30)
    assert attention.in_graphs == {1: True, 2: False, 3: False}


def test_a_long_steps_decoding_rows_and_prompts_are_attended_apart(gdn_layer, monkeypatch):
    def flash(q, k, v, block_table, seqused_k, cu_seqlens_q, out, **_):
        tables = block_table, seqused_k, cu_seqlens_q
        found = gdn_decode.reference.paged_attention(q, k, v, *tables, max_query_len=99)
        out[cu_seqlens_q[0] :] = found[cu_seqlens_q[0] :]

    tune(ONE, **{FLASH_3: 2}), tune(PROMPTS, **{FLASH_3: 0})
    x = Inputs(LAYER, DEVICE).batch([1, 1, 20], [40, 9, 30])
    exact = gdn_decode.reference.paged_attention(**x | {"out": x["out"].double()})
    leading = mock.Mock(return_value=mixed_attention.Leading(2, 2, 1))
    monkeypatch.setattr(mixed_attention, "leading_rows", leading)
    seam = Seam(names.FLASH)
    seam.stock.side_effect = flash
    for _ in range(2):  # the first call also warms ours up
        x["out"].fill_(torch.nan)
        with mock.patch.object(attention, "_run", wraps=attention._run) as ours:
            seam.function(**as_vllm_calls(x), fa_version=3, scheduler_metadata="for all three")
    assert "workspace" in ours.call_args.kwargs  # it runs beside the host's kernel and its scratch
    assert_close(x["out"], exact, 1, 3e-4)
    given = seam.stock.call_args.kwargs
    assert given["seqused_k"].tolist() == [30] and given["scheduler_metadata"] is None


@pytest.mark.gpu
def test_two_parts_at_once_see_what_came_before_and_end_before_what_follows():
    def slowly(target, source):
        torch.cuda._sleep(20_000_000)
        target.copy_(source)

    given, first, second = torch.zeros(3, 1, device=DEVICE)
    for number in (1, 2):  # in the first round, loading the kernels orders everything
        slowly(given, torch.full_like(given, number))
        parts = lambda: first.copy_(given), lambda: slowly(second, given + 0)
        mixed_attention.at_once(*parts, given.device)
        assert (first + second).item() == 2 * number


def test_the_comparison_on_unreviewed_code_has_shared_prefixes(monkeypatch):
    def stock(q, k, v, block_table, seqused_k, cu_seqlens_q, out, **_):
        tables = block_table, seqused_k, cu_seqlens_q
        gdn_decode.reference.paged_attention(q, k, v, *tables, max_query_len=1, out=out)

    def ours(call, share_prefixes):
        shared.append(share_prefixes and bool((call["block_table"][:, :8] == 1).all()))
        attention._run(call, share_prefixes=share_prefixes)

    monkeypatch.setattr(CHECKS, "sizes", [1, 3])
    call, shared = as_vllm_calls(Inputs(LAYER, DEVICE).batch([1], [20])), []
    wins = Wins({ONE: tuning.always(True)}, {prefixes.schedules.ONE: tuning.always(True)})
    attention_check.compare(stock, ours, call, wins)
    assert shared == [False, True]
