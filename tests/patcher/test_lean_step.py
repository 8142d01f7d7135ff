"""The lean step on the real classes of vLLM's releases. tests/engine has the real engine."""

import importlib
import logging
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import gdn_decode
from gdn_decode import reference
from gdn_decode.tuning import always
from gdn_patch.hosts import vllm
from gdn_patch.measure.accuracy import in_float64
from gdn_patch.server import fallback, rebind
from gdn_patch.server.seam import Loaded
from gdn_patch.server.vllm import lean, tables
from support import stubs
from support.numerics import DEVICE, FP32, Inputs, Layer, cloned, with_checkpoints

pytestmark = pytest.mark.download

LAYER = Layer(1, 1, 16, 16, dtype=FP32)
DECODES, LENGTHS = 2, [1, 1, 70, 1, 6]  # the last are rows that pad the step to a graph's size


class Host:
    """A layer of the release's class, whose own core only notes what it was given."""

    def __init__(self, row, backend="auto"):
        self.namespace = namespace = vars(importlib.import_module(row.modules["layer"]))
        self.metadata_module = importlib.import_module(row.modules["metadata"])
        self.left_to_stock, layer_class = [], rebind.class_with(namespace, vllm.DECODE)
        operator_class = namespace[vllm.PREFILL_OPERATOR]
        setattr(layer_class, vllm.CORE, stubs.as_vllms(vllm.CORE, self.stock_core))
        namespace[vllm.BACKEND_CHOICE] = lambda _: (backend, "triton")
        namespace["_log_gdn_backend_decision"] = lambda *_: None
        namespace["get_forward_context"] = lambda: SimpleNamespace(attn_metadata={"0": self.step})
        self.loaded = Loaded(vllm.VLLM, row, [], namespace)
        lean.attach(self.loaded)

        self.x = x = with_checkpoints(Inputs(LAYER, DEVICE).prefill(LENGTHS), [0, 0, 64, 0, 0])
        (operator := object.__new__(operator_class)).__init__()
        self.layer = object.__new__(layer_class)
        vars(self.layer).update(
            **{"prefix": "0", "A_log": x["A_log"], "dt_bias": x["dt_bias"], "head_k_dim": 16},
            **{"enable_packed_recurrent_decode": True, "gdn_prefill_backend": "triton"},
            **{"activation": "silu", "chunk_gated_delta_rule": operator},
            kv_cache=(x["conv_state"].mT, x["state"]),
            conv1d=SimpleNamespace(weight=x["conv_weight"][:, None], bias=None),
        )
        self.step = self.metadata_module.GDNAttentionMetadata(
            *(2, 71, DECODES, DECODES, 0, 0, 73),
            has_initial_state=x["has_initial_state"][:-1],
            non_spec_query_start_loc=x["cu_seqlens"][:-1],
            non_spec_state_indices_tensor=x["indices"][:-1],
        )
        if hasattr(self.step, "checkpoint"):
            offsets, targets = x["checkpoint_offsets"], x["checkpoint_indices"]
            self.step.checkpoint = SimpleNamespace(
                checkpoint_offsets=offsets, state_indices=targets
            )
        else:
            x["checkpoint_offsets"].zero_()

    def stock_core(self, layer, **_):
        self.left_to_stock.append(dict(vars(self.step)))

    def run(self):
        x = self.x
        core = getattr(self.layer, vllm.CORE)
        core(mixed_qkv=x["mixed_qkv"], b=x["b"], a=x["a"], core_attn_out=x["out"])

    def assert_runs_right(self):
        exact = in_float64(self.x)
        reference.prefill_step(**exact | {"cu_seqlens": exact["cu_seqlens"].clamp(max=73)})
        self.run()
        assert not self.left_to_stock
        for name in ("out", "state", "conv_state"):
            torch.testing.assert_close(self.x[name].double(), exact[name], rtol=0, atol=1e-5)

    def assert_leaves_the_step(self):
        before = cloned(self.x)
        self.run()
        assert len(self.left_to_stock) == 1
        assert all(torch.equal(self.x[name], before[name]) for name in ("state", "conv_state"))


@pytest.fixture
def make_host(make_env, monkeypatch, caplog):
    def make(version="0.35.0", **options):
        env = make_env(version)
        monkeypatch.syspath_prepend(env.site)
        monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
        stubs.install()
        return Host(env.row, **options)

    caplog.set_level(logging.INFO)
    monkeypatch.setattr(lean, "ours_runs", lambda *_: always(True))
    fallback.forget()
    with stubs.own_modules("vllm", "transformers"):
        yield make
    fallback.forget()


@pytest.mark.parametrize("version", ["0.25.1", "0.27.1", "0.35.0"])
def test_decode_rows_prompts_and_checkpoints_are_right(make_host, caplog, version):
    make_host(version).assert_runs_right()
    assert "through its lean step" in caplog.text


def test_if_the_decode_rows_fail_vllm_takes_over_only_those(make_host, monkeypatch):
    host, calls = make_host(), []

    def decode(layer, qkv, b, a, out, metadata):
        calls.append((metadata.num_actual_tokens, metadata.non_spec_state_indices_tensor.tolist()))

    monkeypatch.setattr(type(host.layer), vllm.DECODE, stubs.as_vllms(vllm.DECODE, decode))
    monkeypatch.setattr(gdn_decode, "decode_step", mock.Mock(side_effect=[None, OSError("gone")]))
    host.run()
    assert calls == [(DECODES, host.x["indices"][:DECODES].tolist())] and not host.left_to_stock
    host.assert_leaves_the_step()


def test_with_replay_vllm_plans_the_decode_rows_and_a_prompt_empties_its_ring(make_host):
    host, counts, decode = make_host(), torch.ones(6, device=DEVICE), mock.Mock()
    setattr(type(host.layer), vllm.DECODE, stubs.as_vllms(vllm.DECODE, decode))
    vars(host.layer).update(
        use_replayssm=True, _plans_replayssm_decode=True, _replayssm_ring_start=counts
    )
    host.run()
    assert decode.call_args.args[-1].num_actual_tokens == DECODES
    assert counts[host.x["indices"]].tolist() == [1, 1, 0, 0, 1]


@pytest.mark.parametrize(
    "said",
    ["cutedsl backend", "INVARIANT", "another kind", "not measured", "replaced", "no compiler"],
)
def test_a_layer_that_stays_vllms_says_why(make_host, monkeypatch, caplog, said):
    host = make_host(backend="cutedsl" if "cutedsl" in said else "auto")
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1" if said == "INVARIANT" else "0")
    monkeypatch.setattr(lean, "ours_runs", lambda *_: always(said != "not measured"))
    host.layer.beta_scale = 2 if said == "another kind" else 1
    if said == "replaced":
        host.namespace[vllm.PREFILL_CONV] = lambda: "a plugin's"
    if said == "no compiler":
        monkeypatch.setattr(gdn_decode, "decode_step", mock.Mock(side_effect=OSError(said)))
    host.assert_leaves_the_step()
    assert said in caplog.text


def test_the_switch_overrides_a_backend_and_missing_figures(make_host, monkeypatch):
    monkeypatch.setenv("GDN_DECODE_LEAN_STEP", "1")
    monkeypatch.setattr(lean, "ours_runs", lambda *_: always(False))
    make_host(backend="flashinfer").assert_runs_right()


@pytest.mark.parametrize(
    ("hidden", "HV", "prompts", "tokens", "keeps"),
    [
        (2560, 32, 8, 8192, True),
        (2560, 32, 8, 4096, False),
        (2560, 32, 1, 32768, False),
        (1024, 16, 8, 16384, False),
        (5120, 12, 1, 16384, True),
        (5120, 48, 4, 3000, False),
    ],
)
def test_flashinfer_keeps_only_the_longest_steps(hidden, HV, prompts, tokens, keeps):
    step = SimpleNamespace(num_prefills=prompts, num_prefill_tokens=tokens)
    for backend, expected in (("flashinfer", keeps), ("triton", False)):
        layer = SimpleNamespace(gdn_prefill_backend=backend, hidden_size=hidden)
        assert lean.host_is_faster(layer, step, HV) == expected


def test_stocks_tables_are_built_when_it_takes_a_step_and_only_then(make_host):
    host, conv_tables = make_host(), mock.Mock(return_value=(1, 2, 3))
    builder_class = host.metadata_module.GDNAttentionMetadataBuilder

    def build(builder):
        made = getattr(host.metadata_module, vllm.CONV_TABLES)(), builder._build_chunk_metadata()
        for fields, values in zip(
            (vllm.CONV_TABLE_FIELDS, vllm.CHUNK_TABLE_FIELDS), made, strict=True
        ):
            vars(host.step).update(zip(fields, values, strict=True))

    setattr(host.metadata_module, vllm.CONV_TABLES, lambda: conv_tables())
    builder_class.build, builder_class._build_chunk_metadata = build, lambda _: (4, 5)
    tables.attach(host.loaded)
    builder = object.__new__(builder_class)
    compilation = SimpleNamespace(static_forward_context={"0": host.layer})
    builder.layer_names, builder.vllm_config = (
        ["0"],
        SimpleNamespace(compilation_config=compilation),
    )

    for _ in range(3):  # only before its first step is the layer not known to be ours
        builder.build()
        host.run()
    assert conv_tables.call_count == 1 and not host.left_to_stock
    host.step.spec_sequence_masks = "drafts"
    host.assert_leaves_the_step()
    fields = (*vllm.CONV_TABLE_FIELDS, *vllm.CHUNK_TABLE_FIELDS)
    assert [host.left_to_stock[0][name] for name in fields] == [1, 2, 3, 4, 5]


def test_the_switch_turns_all_of_it_off(env):
    ours = {"lean step", "late tables", "larger graphs", "quiet allocation", "merged streams"}
    ours |= {"repeated steps"}
    env.cli("apply")
    assert ours <= env.status()["replaced"].keys()
    assert env.status(GDN_DECODE_LEAN_STEP="0")["not_replaced"].keys() == ours
    (line,) = env.serve(GDN_DECODE_LEAN_STEP="0")["log"]
    assert "not lean step: GDN_DECODE_LEAN_STEP is 0" in line
