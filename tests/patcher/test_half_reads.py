"""Turning them on, and what keeps vLLM away from a split slot."""

import pytest

from gdn_patch.hosts.vllm import VLLM
from support.envs import edit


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
        ("offloading", "def prepare_store_kv(", "def prepare_store_kv(x, "),
        ("model state", "ctx.run_fused_precopy(", "print("),
        ("runner", "req_ids = sort_batch_req_ids(", "req_ids = print("),
        ("runner", "prefill_tokens_np < prefill_len_np", "prefill_tokens_np > prefill_len_np"),
        ("layer", "vllm_config.num_speculative_tokens > 0", "False"),
        ("config", "and not self.cache_config.use_kda_recoverssm", "and False"),
        ("state cache", "def _needs_internal_checkpoint(", "def _needs_internal_checkpoint(x, "),
    ],
)
def test_no_force_puts_them_beside_other_code_that_could_read_a_slot(make_env, role, old, new):
    env = make_env("0.35.0")
    path = VLLM.source_path(env.package, env.row.modules[role])
    edit(path, old, new)
    said = env.cli("apply", "--half-reads", "--force", expect=1)
    assert "cannot use half reads" in said and path.name in said
    assert role != "scheduler" or "definition of Scheduler" in said
    plain = env.cli("apply")
    assert "+ packed decode" in plain and ("+ quiet allocation" in plain) != (
        role in ("state cache", "scheduler")
    )
    assert "+ deferred writes" not in plain and "+ speculation with replay" not in plain
