"""The check for reviewed code. test_tiers.py has what other code gets."""

import ast
import json
import re
import shutil

import pytest

from gdn_patch.hosts.vllm import VLLM
from gdn_patch.hosts.vllm.names import PACKED
from support.envs import edit

pytestmark = pytest.mark.download


@pytest.fixture
def make_env(make_env):
    def reviewed_only(*arguments):
        (env := make_env(*arguments)).variables["GDN_DECODE_UNREVIEWED"] = "0"
        return env

    return reviewed_only


def change_the_kernel(env):
    edit(env.fla, "beta_val = tl.sigmoid(b_val)", "beta_val = 2 * tl.sigmoid(b_val)")


def assert_refused(env, message, *flags):
    before = env.snapshot()
    for mode in ("file", "plugin"):
        assert message in env.cli("apply", "--mode", mode, *flags, expect=1)
    assert env.snapshot() == before


def test_too_old_is_refused_even_by_force(make_env):
    assert_refused(make_env("0.17.1"), "vLLM 0.17.1 is too old", "--force")


@pytest.mark.parametrize(
    "version", ["0.37.0", "0.35.1rc1.dev7+gabc123", "0.1.dev9001", "0.0.0+my", "custom"]
)
def test_an_unseen_version_with_tested_code_goes_in(env, version):
    env.relabel(version)
    assert "deferred writes: same code as vLLM 0.36.0" in env.cli("apply")


def test_a_nightly_gets_the_padding_rule_of_its_code_not_of_its_number(make_env):
    env = make_env("0.21.0")
    env.relabel("0.19.2rc1.dev40")
    stock = env.serve()
    env.cli("apply")
    served = env.serve()
    assert served["ours"] and served["values"] == pytest.approx(stock["values"], abs=1e-5)


def test_comments_docstrings_formatting_and_unrelated_code_do_not_count(env):
    edit(env.fla, "Validate the packed decode inputs", "Check the inputs")
    for path in (env.fla, env.layer, env.conv):
        path.write_text(f"# new\n{ast.unparse(ast.parse(path.read_text()))}\nimport os\nout = 1\n")
    assert "stays stock" not in env.cli("apply")


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("fla", "tl.sigmoid(b_val)", "2 * tl.sigmoid(b_val)"),
        ("fla", "return B, H, HV, K, V", "return B, H, HV, V, K"),
        ("fla", "from .op import exp, log", "from .op import exp2 as exp, log"),
        ("fla", "class FusedRecurrentFunction", f"{PACKED} = print\nclass FusedRecurrentFunction"),
        ("layer", "initial_state=ssm_state,", "initial_state=ssm_state.mT,"),
    ],
    ids=["kernel", "helper", "import", "rebound", "caller"],
)
def test_a_fork_that_keeps_the_version_number_is_told_by_its_code(env, file, old, new):
    edit(getattr(env, file), old, new)
    assert_refused(env, "no tested release matches")
    assert "packed decode: forced" in env.cli("apply", "--force")


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("layer", f"{PACKED}(", "renamed(", "no longer calls"),
        ("fla", f"def {PACKED}(", "def renamed(", "no longer defines"),
        (
            "fla",
            "= False,\n) -> tuple[torch.Tensor, torch.Tensor]:\n    B,",
            "= False, new=1):\n    B,",
            "other parameters",
        ),
        ("fla", "import torch", "import (", "cannot parse"),
    ],
)
def test_force_does_not_override_a_missing_or_different_function(env, file, old, new, message):
    edit(getattr(env, file), old, new)
    assert_refused(env, message, "--force")


@pytest.mark.parametrize(
    ("version", "role", "old", "new", "name"),
    [
        ("0.27.1", "fla", "state_idx <= 0", "state_idx < 0", "packed decode"),
        ("0.19.1", "fla", "state_idx < 0", "state_idx < -1", "packed decode"),
        ("0.35.0", "fla", "state_indices=ssm_state_indices", "state_indices=b", "packed decode"),
        ("0.35.0", "tokens", "state_idx > 0", "state_idx >= 0", "speculative and mixed batches"),
        ("0.35.0", "conv", "int = NULL_BLOCK_ID", "int = -1", "fused step"),
        ("0.35.0", "conv", "if HAS_NULL_BLOCK:", "if False:", "fused step"),
        ("0.35.0", "layer", "validate_data=False,", "null_block_id=-1,", "fused step"),
    ],
)
def test_force_never_covers_another_padding_rule(make_env, version, role, old, new, name):
    env = make_env(version)
    edit(VLLM.source_path(env.package, env.row.modules[role]), old, new)
    said = env.cli("apply", "--force", "--dry-run", expect=int(role == "fla"))
    assert re.search(f"{name}( stays stock)?: no tested release matches .*the padding of", said)
    assert "--force overrides" not in said


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("a=a_or_z_out,", "a=a_or_z_out.clone(),"),
        ("op_func=qwen_gdn_attention_core,", "op_func=print,"),
        ("self.vllm_config = vllm_config", "self.config = vllm_config"),
    ],
)
def test_the_fused_norm_needs_the_operator_and_the_layer_as_tested(env, old, new):
    edit(env.layer, old, new)
    assert "fused norm stays stock" in env.cli("apply", "--force", "--dry-run")


def test_an_old_releases_code_goes_in_under_any_number(make_env):
    env = make_env("0.27.1")
    env.relabel("0.0.0+mybuild")
    assert "packed decode: same code as vLLM 0.27" in env.cli("apply")


def test_a_moved_module_is_refused(env):
    env.layer.unlink()
    assert_refused(env, f"{env.layer} is missing", "--force")


def test_each_feature_is_checked_alone_and_not_all_can_be_forced(env):
    edit(env.conv, "tl.extra.cuda.gdc_wait()", "pass")
    said = env.cli("apply", "--force")
    assert "+ packed decode: same code" in said
    assert "lean step stays stock: no tested release matches the definition of causal" in said
    served = env.serve()
    assert served["ours"] and "not lean step" in served["log"][0]


@pytest.mark.parametrize("mode", ["file", "plugin"])
def test_force_holds_for_that_code_and_not_for_the_next(env, mode):
    change_the_kernel(env)
    env.cli("apply", "--force", "--mode", mode)
    assert env.serve()["ours"]
    edit(env.fla, "2 * tl.sigmoid", "3 * tl.sigmoid")
    served = env.serve()
    assert not served["ours"] and len(served["log"]) == 1
    assert env.status(expect=4)["state"] == "broken"


def test_an_editable_checkout(env, tmp_path):
    checkout = tmp_path / "checkout"
    checkout.mkdir()
    shutil.move(env.package, checkout)
    (env.site / "__editable__.vllm.pth").write_text(str(checkout))
    fla = checkout / env.fla.relative_to(env.site)
    original = fla.read_bytes()
    env.cli("apply")
    assert env.serve()["ours"]
    assert [path.name for path in checkout.iterdir()] == ["vllm"]

    (env.site / "__editable__.vllm.pth").unlink()
    env.uninstall()
    env.cli("revert")
    assert fla.read_bytes() == original and not env.private.exists()


def test_a_source_tree_on_pythonpath_is_not_taken_for_the_installed_copy(env, make_env):
    other = make_env("0.27.1", "other")
    shutil.rmtree(next(other.site.glob("vllm-*")))
    (other.package / "_version.py").write_text("__version__ = version = '0.27.2.dev3'\n")
    before = env.snapshot()
    env.cli("apply", PYTHONPATH=str(other.site))
    status = json.loads(env.cli("status", "--json", PYTHONPATH=str(other.site)))
    assert (status["host_version"], status["location"]) == ("0.27.2.dev3", str(other.package))
    assert env.snapshot() == before
