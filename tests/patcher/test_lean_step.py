"""The lean step on the layer and metadata classes of releases that tests/contract leaves out."""

import importlib
from types import SimpleNamespace

import pytest
import torch

from gdn_decode import reference
from gdn_patch.hosts.vllm import names
from gdn_patch.measure.accuracy import in_float64
from gdn_patch.server import patching
from gdn_patch.server.vllm import layer
from support import stubs
from support.numerics import DEVICE, FP32, Inputs, Layer, with_checkpoints
from support.plain_layer import as_patched

pytestmark = pytest.mark.download

LAYER = Layer(1, 1, 16, 16, dtype=FP32)
DECODES, LENGTHS = 2, [1, 1, 70, 1, 6]  # the last are rows that pad the step to a graph's size


class Host:
    """A layer of the release's class, whose own core only notes what it was given."""

    def __init__(self, row):
        namespace = vars(home := importlib.import_module(row.modules["layer"]))
        self.metadata_module = importlib.import_module(row.modules["metadata"])
        self.left_to_stock, layer_class = [], patching.class_with(home, names.DECODE)
        operator_class = home.ChunkGatedDeltaRule
        setattr(layer_class, names.CORE, stubs.as_vllms(names.CORE, self.stock_core))
        namespace["get_forward_context"] = lambda: SimpleNamespace(attn_metadata={"0": self.step})
        layer.install(home)

        self.x = x = with_checkpoints(Inputs(LAYER, DEVICE).prefill(LENGTHS), [0, 0, 64, 0, 0])
        operator = object.__new__(operator_class)
        self.layer = object.__new__(layer_class)
        vars(self.layer).update(
            **{"prefix": "0", "A_log": x["A_log"], "dt_bias": x["dt_bias"], "head_k_dim": 16},
            **{"enable_packed_recurrent_decode": True, "gdn_prefill_backend": "triton"},
            **{"activation": "silu", "chunk_gated_delta_rule": operator},
            **{"num_k_heads": 1, "num_v_heads": 1, "tp_size": 1, "head_v_dim": 16},
            **{"hidden_size": 64, "model_config": LAYER, "get_state_dtype": lambda: (FP32, FP32)},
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

    def stock_core(self, *_, **__):
        self.left_to_stock.append(dict(vars(self.step)))

    def run(self):
        x = self.x
        core = getattr(self.layer, names.CORE)
        core(mixed_qkv=x["mixed_qkv"], b=x["b"], a=x["a"], core_attn_out=x["out"])

    def assert_runs_right(self):
        exact = in_float64(self.x)
        reference.prefill_step(**exact | {"cu_seqlens": exact["cu_seqlens"].clamp(max=73)})
        self.run()
        assert not self.left_to_stock
        for name in ("out", "state", "conv_state"):
            torch.testing.assert_close(self.x[name].double(), exact[name], rtol=0, atol=1e-5)


@pytest.mark.parametrize("version", ["0.23.0", "0.27.1"])
def test_decode_rows_prompts_and_checkpoints_are_right(make_env, monkeypatch, version):
    env = make_env(version)
    monkeypatch.setenv("GDN_DECODE_LEAN_STEP", "1")
    with stubs.around(env, monkeypatch), as_patched(version):
        Host(env.row).assert_runs_right()


def test_the_switch_turns_all_of_it_off(env):
    ours = {"lean step", "late tables", "larger graphs", "quiet allocation", "merged streams"}
    ours |= {"repeated steps"}
    env.cli("apply")
    assert ours <= env.status()["replaced"].keys()
    assert env.status(GDN_DECODE_LEAN_STEP="0")["not_replaced"].keys() == ours
    (line,) = env.serve(GDN_DECODE_LEAN_STEP="0")["log"]
    assert "not lean step: GDN_DECODE_LEAN_STEP is 0" in line
