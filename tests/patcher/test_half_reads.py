"""Turning them on, and what keeps vLLM away from a split slot. tests/engine has the real engine."""

import importlib.util
import sys
from types import SimpleNamespace
from unittest import mock

import numpy
import pytest
import torch

from gdn_decode import reference, replay
from gdn_patch.hosts import vllm
from gdn_patch.measure.accuracy import in_float64
from gdn_patch.measure.delta_rule.layer import Layer
from gdn_patch.measure.ops.replay import HALF_READS_ERROR
from gdn_patch.server import fallback
from gdn_patch.server.vllm import half_reads
from scripts.host_sources import fetch
from support import stubs
from support.envs import edit
from support.numerics import BF16, DEVICE, FP16, FP32, Inputs, assert_close

ROW = vllm.VLLM.rows[-1]


@pytest.mark.download
@pytest.mark.parametrize("mode", ["file", "plugin"])
def test_they_are_on_only_when_asked_for(env, mode):
    def is_on(**variables):
        return "half reads" in env.status(**variables)["replaced"]

    assert "half reads" not in env.cli("apply", "--mode", mode)
    assert not is_on() and not is_on(GDN_DECODE_HALF_READS="maybe")
    assert is_on(GDN_DECODE_HALF_READS="1")
    assert "+ half reads" in env.cli("apply", "--mode", mode, "--half-reads")
    assert is_on() and not is_on(GDN_DECODE_HALF_READS="0")
    env.cli("apply", "--mode", mode)
    assert not is_on()


@pytest.mark.download
def test_on_a_vllm_that_cannot_use_them(make_env):
    env = make_env("0.27.1")
    before = env.snapshot()
    assert "vLLM 0.35 or newer is needed" in env.cli("apply", "--half-reads", expect=1)
    assert env.snapshot() == before
    env.cli("apply")
    served = env.serve(GDN_DECODE_HALF_READS="1")
    (line,) = served["log"]
    assert served["ours"] and line.startswith("WARNING") and "not half reads" in line


@pytest.mark.download
@pytest.mark.parametrize(
    ("role", "old", "new"),
    [
        ("scheduler", "preempted_req = self.running.pop()", "preempted_req = self.running.pop(0)"),
        ("scheduler", "request.num_computed_tokens = 0", "pass"),
        (
            "planner",
            "def get_replayssm_align_block_size(",
            "def get_replayssm_align_block_size(x, ",
        ),
        ("model state", "ctx.run_fused_precopy(", "print("),
        ("runner", "req_ids = sort_batch_req_ids(", "req_ids = print("),
        ("runner", "prefill_tokens_np < prefill_len_np", "prefill_tokens_np > prefill_len_np"),
        ("layer", "vllm_config.num_speculative_tokens > 0", "False"),
        ("config", "and not self.cache_config.use_kda_recoverssm", "and False"),
        ("state cache", "def _needs_internal_checkpoint(", "def _needs_internal_checkpoint(x, "),
    ],
)
def test_no_force_puts_them_beside_other_code_that_could_read_a_slot(env, role, old, new):
    path = vllm.VLLM.source_path(env.package, ROW.modules[role])
    edit(path, old, new)
    said = env.cli("apply", "--half-reads", "--force", expect=1)
    assert "cannot use half reads" in said and path.name in said
    assert role != "scheduler" or "definition of Scheduler" in said
    plain = env.cli("apply")
    assert "+ replay decode" in plain and ("+ quiet allocation" in plain) != (role == "state cache")
    assert ("+ speculation with replay" in plain) == (role == "planner")


@pytest.fixture
def planner(monkeypatch):
    """vLLM's own, from its source file."""
    name = ROW.modules["planner"]
    path = vllm.VLLM.source_path(fetch("vllm", "0.35.0") / "vllm", name)
    spec = importlib.util.spec_from_file_location(name, path)
    monkeypatch.setattr(sys, "meta_path", [stubs.Finder("vllm"), *sys.meta_path])
    with mock.patch.dict(sys.modules, {name: importlib.util.module_from_spec(spec)}):
        spec.loader.exec_module(sys.modules[name])
        return getattr(sys.modules[name], vllm.PLANNER)


def build(monkeypatch, plan=None, **changes):
    class ModelState(SimpleNamespace):
        def prepare_attn(self, input_batch):
            return input_batch

    module = SimpleNamespace(MambaHybridModelState=ModelState)
    monkeypatch.setitem(sys.modules, ROW.modules["model state"], module)
    fallback.forget()
    config = stubs.vllm_config(**changes)
    layer = SimpleNamespace(
        **{"head_k_dim": 128, "vllm_config": config, "model_config": config.model_config},
        **{"A_log": torch.zeros(1), "dt_bias": torch.zeros(1, dtype=BF16)},
        get_state_shape=lambda: [None, (1, 128, 128), (1, 16, 128), (1, 16, 128), (1, 16)],
        get_state_dtype=lambda: (BF16, FP32, FP16, FP16, FP32),
    )
    config.compilation_config = SimpleNamespace(static_forward_context={"layer": layer})
    config.device_config = SimpleNamespace(device=DEVICE)
    namespace = {name: stubs.as_vllms(name, plan) for name in (vllm.PLANNER, vllm.REPLAY)}
    if plan is print:
        namespace[vllm.REPLAY] = plan
    half_reads.layer_init(namespace, ROW, lambda _: None)(layer)
    return layer, ModelState(vllm_config=config, max_num_reqs=4, device=DEVICE)


@pytest.mark.parametrize(
    ("option", "value", "said"),
    [
        ("cache__use_replayssm", False, "--use-replayssm"),
        ("cache__mamba_ssm_cache_dtype", "auto", "float32"),
        ("scheduler__scheduler_cls", "my.Scheduler", "another class"),
        ("parallel__worker_cls", "my.Worker", "another class"),
        ("parallel__nnodes", 2, "one node"),
        ("parallel__distributed_executor_backend", "ray", "one node"),
        ("parallel__data_parallel_master_ip", "head", "one node"),
        ("plan", print, f"other code has replaced {vllm.REPLAY}"),
    ],
)
def test_a_set_up_that_cannot_use_them_gets_a_warning(monkeypatch, caplog, option, value, said):
    layer, _ = build(monkeypatch, **{option: value})
    (record,) = caplog.records
    assert record.levelname == "WARNING" and said in record.message
    assert not hasattr(layer, "_replayssm_decode")


def test_priority_scheduling_with_prefix_caching_is_refused(monkeypatch):
    priority = {"scheduler__policy": "priority"}
    assert build(monkeypatch, **priority, cache__enable_prefix_caching=False)[0]._replayssm_decode
    with pytest.raises(ValueError, match=r"priority scheduling.*GDN_DECODE_HALF_READS=0"):
        build(monkeypatch, **priority)


@pytest.mark.parametrize("kernel", ["replay", "flush"])
def test_a_kernel_that_cannot_run_fails_when_the_layer_is_built(monkeypatch, kernel):
    kernels = {"replay": replay.launcher.kernel, "flush": half_reads.gdn_flush_prompt_rows_kernel}
    monkeypatch.setattr(replay.launcher, "_ready", {})
    monkeypatch.setattr(kernels[kernel], "run", mock.Mock(side_effect=OSError("no compiler")))
    with pytest.raises(RuntimeError, match=r"no compiler.*GDN_DECODE_HALF_READS=0"):
        build(monkeypatch)


@pytest.mark.download
def test_a_row_that_is_still_in_its_prompt_leaves_a_true_state(monkeypatch, planner):
    layer, model_state = build(monkeypatch, planner)
    source = Inputs(Layer(1, 1), DEVICE)
    x = source.replay(2)
    counts = torch.zeros(3, dtype=torch.int32, device=DEVICE)
    pool, indices = x["initial_state"], x["ssm_state_indices"]
    vars(layer).update(
        **{"A_log": x["A_log"], "dt_bias": x["dt_bias"], "replayssm_buffer_len": 16},
        kv_cache=(None, pool, x["d_cache"], x["k_cache"], x["g_cache"]),
        **{"_plans_replayssm_decode": True, "_replayssm_ring_start": counts},
    )
    metadata = SimpleNamespace(
        **{"write_pos_d": x["write_pos"], "is_flush_d": x["is_flush"]},
        **{"replayssm_seq_lens_d": None, "replayssm_align_block_size": 0},
    )
    names = ("A_log", "dt_bias", "scale", "initial_state", "ssm_state_indices")
    exact = in_float64({name: x[name] for name in names} | {"use_qk_l2norm_in_kernel": True})
    for in_prompt, held in ((True, [1, 0]), (True, [2, 0]), (False, [3, 1])):
        model_state.prepare_attn(
            SimpleNamespace(
                is_prefilling_np=numpy.array([False, in_prompt, True]),
                num_scheduled_tokens=numpy.array([1, 1, 9]),
            )
        )
        token = source.token(2)
        reference.fused_recurrent_gated_delta_rule_packed_decode(**exact, **in_float64(token))
        qkv, a, b, out = token.values()
        layer._replayssm_decode(qkv, a, b, indices, out, metadata)
        assert counts[indices].tolist() == held
        if in_prompt:
            assert_close(pool[indices[1]], exact["initial_state"][indices[1]], 2, HALF_READS_ERROR)
