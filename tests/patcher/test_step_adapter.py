"""When the adapter fuses. tests/engine runs the same code in a real engine."""

import logging
import sys
from types import SimpleNamespace

import pytest
import torch

from gdn_decode import reference
from gdn_decode.tuning import always
from gdn_patch.hosts import vllm
from gdn_patch.measure.accuracy import in_float64
from gdn_patch.measure.delta_rule.layer import Layer
from gdn_patch.server import fallback
from gdn_patch.server.vllm import step as vllm_step
from support.numerics import DEVICE, Inputs, assert_close
from support.stubs import as_vllms

ROW, LAYER = vllm.VLLM.rows[-1], Layer(1, 2)


class Host:
    """Calls the decode path and then the norm, as vLLM 0.35's `forward_cuda` does."""

    def __init__(self, monkeypatch, width=4):
        self.x = x = Inputs(LAYER, DEVICE).step(17, width)
        self.ran, self.graph_mode = [], "FULL"
        norm = as_vllms(vllm.NORM_AND_QUANT, lambda **_: self.ran.append("norm"))
        self.layer = SimpleNamespace(
            **{"A_log": x["A_log"], "dt_bias": x["dt_bias"], "head_k_dim": 128},
            kv_cache=(x["conv_state"].mT, x["state"]),
            conv1d=SimpleNamespace(weight=x["conv_weight"][:, None], bias=None),
            activation="silu",
            norm=SimpleNamespace(
                weight=x["norm_weight"], eps=1e-6, activation="silu", norm_before_gate=True
            ),
            _fused_gdn_gated_rms_norm=norm,
            **{"gqa_interleaved_layout": False, "enable_fused_gdn_spec_decode": False},
            out_proj="bf16",
            vllm_config=SimpleNamespace(compilation_config=SimpleNamespace(mode=0)),
        )
        model = SimpleNamespace(get_input_quant_key=str, kFp8StaticTensorSym="fp8")
        setattr(model, vllm.NORM_AND_QUANT, norm)
        setattr(model, vllm.NORM, as_vllms(vllm.NORM, None))
        monkeypatch.setitem(sys.modules, ROW.modules["model"], model)
        monkeypatch.setattr(vllm_step, "ours_runs", lambda *_: always(True))
        namespace = {name: as_vllms(name, None) for name in (vllm.CONV, vllm.PACKED)}
        namespace["get_forward_context"] = self.context
        stock = as_vllms(vllm.DECODE, lambda *_: self.ran.append("separate"))
        self.decode = vllm_step.fused(namespace, ROW, True, stock)

    def context(self):
        return SimpleNamespace(cudagraph_runtime_mode=SimpleNamespace(name=self.graph_mode))

    def step(self, batch):
        x, self.ran = self.x, []
        metadata = SimpleNamespace(
            num_actual_tokens=batch, non_spec_state_indices_tensor=x["indices"]
        )
        self.decode(self.layer, x["mixed_qkv"], x["b"], x["a"], x["out"][:, 0], metadata)
        self.layer._fused_gdn_gated_rms_norm(out=x["out"])
        return self.ran


@pytest.fixture
def host(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    fallback.forget()
    yield Host(monkeypatch)
    fallback.forget()


def test_the_norm_runs_exactly_once_and_reads_z_from_the_projection(host, caplog):
    x = host.x
    qkvz = x["mixed_qkv"].as_strided((17, LAYER.qkv_width + 256), x["mixed_qkv"].stride())
    exact = in_float64(x | {"z": qkvz[:, -256:].unflatten(1, (2, 128))})
    exact["indices"] = torch.where(torch.arange(17, device=DEVICE) < 2, x["indices"], 0)
    reference.decode_step(**exact)

    assert host.step(2) == ["separate", "norm"]  # the warm-up
    assert host.step(2) == []
    assert_close(x["out"][:2], exact["out"][:2], 1)
    assert_close(x["state"], exact["state"], 2)
    assert host.step(17) == ["separate", "norm"]
    host.graph_mode = "PIECEWISE"
    assert host.step(2) == ["separate", "norm"]
    assert "fuses conv, recurrence and norm up to batch 16" in caplog.text


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("out_proj", "fp8", "FP8 quantisation"),
        ("gqa_interleaved_layout", True, "vLLM compiles it"),
        ("enable_fused_gdn_spec_decode", True, "its own operator"),
        ("vllm_config", SimpleNamespace(compilation_config=SimpleNamespace(mode=3)), "compiles"),
        ("norm", SimpleNamespace(norm_before_gate=False), "another kind"),
        ("forward_cuda", lambda: "a plugin's", "other code has replaced forward_cuda"),
    ],
)
def test_where_the_norm_stays_vllms(host, caplog, name, value, said):
    setattr(host.layer, name, value)
    host.step(1)
    assert host.step(1) == ["norm"] and said in caplog.text


def test_a_step_that_fails_while_serving_leaves_the_norm_to_vllm(host, monkeypatch, caplog):
    host.step(1)
    assert host.step(1) == []
    monkeypatch.setattr(vllm_step.kernels, "decode_step", lambda *_, **__: 1 / 0)
    assert host.step(1) == host.step(1) == ["separate", "norm"]
    assert [record.levelname for record in caplog.records].count("WARNING") == 1


@pytest.mark.parametrize("said", ["use-replayssm", "relu", "got 5", "not measured", "INVARIANT"])
def test_where_all_stays_separate(host, monkeypatch, caplog, said):
    if said == "got 5":
        host = Host(monkeypatch, width=5)
    host.layer.use_replayssm = said == "use-replayssm"
    host.layer.activation = "relu" if said == "relu" else "silu"
    monkeypatch.setattr(vllm_step, "ours_runs", lambda *_: always(said != "not measured"))
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1" if said == "INVARIANT" else "0")
    assert host.step(1) == host.step(1) == ["separate", "norm"]
    assert "keeps conv, recurrence and norm separate" in caplog.text and said in caplog.text
