"""What happens inside the server's process."""

import shutil

import pytest

from support.envs import edit, our_path

pytestmark = pytest.mark.download
both_modes = pytest.mark.parametrize("mode", ["file", "plugin"])

DAMAGE = {
    "missing": shutil.rmtree,
    "broken": lambda folder: (folder / "gdn_patch/startup.py").write_text("def ("),
    "edited": lambda folder: edit(folder / "gdn_decode/delta_rule/recurrence.py", "1e-6", "1e-3"),
    "mismatched": lambda folder: edit(
        folder / "gdn_patch/install/guard.py", "FORMAT = 1", "FORMAT = 2"
    ),
}


@both_modes
@pytest.mark.parametrize("damage", DAMAGE)
def test_vllm_starts_as_stock_with_one_warning(env, mode, damage):
    env.cli("apply", "--mode", mode)
    DAMAGE[damage](env.private)
    served = env.serve()
    (line,) = served["log"]
    assert not served["ours"] and line.startswith("WARNING") and "`apply` again" in line
    assert env.status(expect=4)["state"] == "broken"


@both_modes
def test_disable_starts_a_patched_server_as_stock(env, mode):
    env.cli("apply", "--mode", mode)
    served = env.serve(GDN_DECODE_DISABLE="1")
    assert not served["ours"] and not served["backend"] and len(served["log"]) == 1


@pytest.mark.parametrize("order", ["backend first", "layer first"])
def test_modules_that_loaded_before_the_plugin_get_ours(env, order):
    env.cli("apply", "--mode", "plugin")
    served = env.serve(order)
    assert served["ours"] and served["backend"]


def test_an_import_hook_without_find_spec_is_passed_over(env):
    env.cli("apply", "--mode", "plugin")
    hook = "type('Old', (), {'find_module': lambda *_: None})()"
    assert env.serve(first=f"import sys; sys.meta_path.insert(0, {hook})")["ours"]


def test_with_one_block_gone_the_others_do_nothing(env):
    original = env.layer.read_bytes()
    env.cli("apply")
    env.layer.write_bytes(original)
    served = env.serve()
    assert not served["ours"] and not served["backend"] and "lost its block" in served["log"][0]


def test_the_plugin_survives_upgrades_and_checks_each_one(make_env):
    env = make_env("0.21.0")
    env.cli("apply", "--mode", "plugin")
    env.install("0.36.0")
    assert env.serve()["ours"]
    assert "the patch still holds" in env.status()["notes"][0]
    edit(env.fla, "tl.sigmoid(b_val)", "2 * tl.sigmoid(b_val)")
    served = env.serve()
    assert "runs without packed decode: it differs from this vLLM" in "".join(served["log"])


def test_vllm_plugins_is_an_allowlist(env):
    env.cli("apply", "--mode", "plugin")
    assert not env.serve(VLLM_PLUGINS="other")["ours"]
    assert env.serve(VLLM_PLUGINS="other,gdn_decode")["ours"]


def test_patch_serves_one_process_and_writes_nothing(env):
    before = env.snapshot()
    served = env.serve("backend first", "patch", PYTHONPATH=our_path())
    assert served["ours"] and served["backend"] and "(this process)" in served["log"][0]
    assert env.snapshot() == before


@pytest.mark.parametrize("mode", [None, "file", "plugin"])
def test_unpatch_undoes_any_patch(env, mode):
    if mode:
        env.cli("apply", "--mode", mode)
    served = env.serve("patch", "unpatch", PYTHONPATH=our_path())
    assert served["kernels"] and not served["ours"] and not served["backend"]


def test_what_our_kernels_do_not_cover_stays_with_vllms(env):
    env.cli("apply")
    served = env.serve("float64 state")
    assert not served["ours"] and "torch.float64" in served["log"][-1]
