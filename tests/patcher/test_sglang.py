"""SGLang's real sources, through its own plugin loader and the method that calls the kernel."""

import pytest

from gdn_patch.hosts.sglang import SGLANG
from scripts.add_release import sources_of
from support.envs import Env, edit, run

pytestmark = pytest.mark.download
both_modes = pytest.mark.parametrize("mode", ["file", "plugin"])
both_releases = pytest.mark.parametrize("version", ["0.5.12", "1.0.1"])


@pytest.fixture
def env(tmp_path):
    return Env(tmp_path / "env", "1.0.1", SGLANG)


@both_releases
def test_the_stored_fingerprints_are_current(version):
    found = sources_of(SGLANG, version).fingerprints
    assert found == SGLANG.tested_releases()[version]


@both_releases
def test_ours_runs_with_slot_0_live_and_gets_stocks_results_in_both_modes(tmp_path, version):
    env = Env(tmp_path / "env", version, SGLANG)
    before, stock = env.snapshot(), env.serve()
    assert stock["kernels"] and not stock["ours"] and env.status(expect=1)["state"] == "stock"
    for mode in ("file", "plugin"):
        assert f"Patched SGLang {version}" in env.cli("apply", "--mode", mode)
        served = env.serve()
        assert served["kernels"] == ["gdn_decode_packed_kernel"] and not served["imported"]
        assert served["values"] == pytest.approx(stock["values"], abs=1e-5)
        (line,) = served["log"]
        assert f"SGLang {version} ({mode} mode) replaced: packed decode" in line
        assert env.status()["mode"] == mode
    env.cli("revert")
    assert env.snapshot() == before


@both_modes
def test_an_upgrade_that_moves_the_kernel_then_the_printed_revert(tmp_path, mode):
    env, fresh = Env(tmp_path / "a", "0.5.12", SGLANG), Env(tmp_path / "b", "1.0.1", SGLANG)
    env.cli("apply", "--mode", mode)
    env.install("1.0.1")
    env.status(expect=3 if mode == "file" else 0)
    assert env.serve()["ours"] == (mode == "plugin")
    run(env.python, env.private / "revert.py")
    assert fresh.snapshot().items() <= env.snapshot().items()
    assert not list(env.site.glob("*gdn_decode*"))


@both_modes
def test_it_starts_as_stock_when_disabled_or_damaged(env, mode):
    env.cli("apply", "--mode", mode)
    assert not env.serve(GDN_DECODE_DISABLE="1")["ours"]
    edit(env.private / "gdn_decode/delta_rule/recurrence.py", "1e-6", "1e-3")
    served = env.serve()
    (line,) = served["log"]
    assert not served["ours"] and "SGLang runs as stock" in line
    assert env.status(expect=4)["state"] == "broken"


@pytest.mark.parametrize(
    ("allowed", "runs"), [("other", False), ("a, gdn_decode", True), ("", True)]
)
def test_status_reads_sglang_plugins_as_sglang_does(env, allowed, runs):
    env.cli("apply", "--mode", "plugin")
    assert env.serve(SGLANG_PLUGINS=allowed)["ours"] == runs
    env.status(expect=0 if runs else 5, SGLANG_PLUGINS=allowed)


def test_a_model_that_wants_beta_rounded_keeps_sglangs_kernel(env):
    env.cli("apply")
    build = "layer.TritonGDNKernel.__init__(layer, round_beta_to_input_dtype={})"
    assert env.serve(then=build.format(False))["ours"]
    served = env.serve(then=build.format(True))
    assert served["kernels"] and not served["ours"] and "beta rounded" in served["log"][-1]
    edit(env.layer, "round_beta_to_input_dtype: bool = False", "round_beta: bool = False")
    assert "definition of __init__" in env.cli("apply", "--force", expect=1)


def test_refusals_change_nothing(env):
    edit(env.fla, "tl.sigmoid(b_val)", "2 * tl.sigmoid(b_val)")
    before = env.snapshot()
    assert "no tested release matches" in env.cli("apply", expect=1)
    assert "Leave out --half-reads" in env.cli("apply", "--half-reads", "--force", expect=1)
    assert env.snapshot() == before


def test_beside_vllm_each_is_patched_and_reverted_by_itself(make_env):
    vllm = make_env()
    sglang = Env(vllm.folder, "1.0.1", SGLANG)
    sglang.cli("apply")
    only_sglang = sglang.snapshot()
    vllm.cli("apply", "--mode", "plugin")
    vllm.cli("revert")
    assert sglang.snapshot() == only_sglang and sglang.serve()["ours"]
