"""What `apply` and `status` make of code that we have not reviewed."""

import json
import os
import re
from dataclasses import asdict

import pytest

from gdn_patch.errors import PatchError
from gdn_patch.features import FEATURES, Tier
from gdn_patch.hosts.vllm import VLLM
from gdn_patch.install import locate, qualifications
from gdn_patch.install.qualifications import Qualification
from scripts.next_release import outlook
from support.envs import ROOT, edit, our_path, parsing_once

pytestmark = pytest.mark.download

TIERS = {tier: {f.name for f in FEATURES if f.tier is tier} - {"half reads"} for tier in Tier}
ON_SLOTS = TIERS[Tier.CHECKED] - {"paged attention", "experts", "projections", "fused norm"}
LAST_PARAMETER = '        core_attn_out: torch.Tensor,\n    ):\n        """Core conv1d'


def change(env, role, old, new):
    edit(VLLM.source_path(env.package, env.row.modules[role]), old, new)


def as_a_new_release(env):
    env.relabel("0.37.0")
    change(env, "fla", "tl.sigmoid(b_val)", "1 * tl.sigmoid(b_val)")


def test_harmless_edits_lock_out_only_the_reviewed_tier(env):
    as_a_new_release(env)
    change(env, "layer", LAST_PARAMETER, LAST_PARAMETER.replace(",\n", ", novel=None\n", 1))
    change(
        env,
        "layer",
        "    def split_ba(",
        "    novel = 1\n    def new(self): ...\n    def split_ba(",
    )
    change(env, "metadata", "    batch_ptr: torch", "    novel: int = 0\n    batch_ptr: torch")
    assert "For all of it, run `qualify`, or install vLLM 0.36.0" in env.cli("apply")
    found = env.status()
    assert {*found["unreviewed"]} == TIERS[Tier.CHECKED]
    assert found["replaced"].keys() == TIERS[Tier.CHECKED] | TIERS[Tier.SETTING]
    assert found["not_replaced"].keys() == TIERS[Tier.REVIEWED]
    assert env.status(expect=4, GDN_DECODE_UNREVIEWED="0")["state"] == "broken"
    assert not env.serve(GDN_DECODE_UNREVIEWED="0")["ours"]


def test_a_servers_later_processes_reuse_its_first_ones_check_unless_a_file_has_changed(env):
    as_a_new_release(env)
    env.cli("apply")
    check = """
from gdn_patch.hosts.vllm import VLLM
from gdn_patch.install import compatibility, fingerprint, locate
installed = locate.this_process(VLLM).require_host()
first = compatibility.check_compatibility(installed, environ={})
file, parse, parsed = installed.source(first.row.modules["fla"]), fingerprint.Module, []
fingerprint.Module = lambda source: parsed.append(source) or parse(source)
assert first.to_check and compatibility.check_compatibility(installed) == first
assert not any(b"1 * tl.sigmoid" in source for source in parsed)
file.write_text(file.read_text().replace("state_idx <= 0", "state_idx < 0"))
assert "packed decode" in compatibility.check_compatibility(installed).refused
"""
    env.serve(then=f"import sys; sys.path.append({str(ROOT)!r}){check}")


def test_a_reviewed_release_has_nothing_to_check(env):
    env.cli("apply")
    assert env.status()["unreviewed"] == []


@pytest.mark.parametrize(
    ("role", "old", "new", "lost"),
    [
        ("batch split", "NULL_BLOCK_ID = 0", "NULL_BLOCK_ID = -1", ON_SLOTS),
        ("metadata", "decodes:].fill_(NULL_BLOCK_ID)", "decodes:].fill_(1)", ON_SLOTS),
        ("fla", "state_idx <= 0", "state_idx < 0", {"packed decode"}),
        ("conv", "int = NULL_BLOCK_ID", "int = -1", {"fused step"}),
        ("metadata", "    has_initial_state: torch", "    x: torch", {"fused step", "lean step"}),
        ("layer", LAST_PARAMETER, f"x,{LAST_PARAMETER}", {"fused step", "lean step"}),
    ],
    ids=["null block", "graph padding", "kernel", "conv", "field", "parameter"],
)
def test_another_padding_rule_or_structure_is_refused(env, role, old, new, lost):
    as_a_new_release(env)
    change(env, role, old, new)
    env.cli("apply")
    assert env.status()["not_replaced"].keys() == TIERS[Tier.REVIEWED] | lost


@pytest.mark.parametrize("version", ["0.35.0", "0.36.0"])
def test_the_docs_say_what_a_held_out_release_would_have_got(version):
    with parsing_once():
        found = outlook(version, hold_out=True)
    kept, every = len(found.accepted), len(found.accepted | found.refused)
    row = f"| {version[:-2]} | {every} | {kept - len(found.unreviewed)} | {kept} |"
    assert row in (ROOT / "docs/new-releases.md").read_text()


@pytest.mark.parametrize("version", os.environ.get("HELD_OUT", "0.35.0").split())
def test_a_held_out_releases_own_layer_matches_and_then_runs_ours(make_env, version):
    """HELD_OUT may name others, each of which is a large download."""
    env = make_env(version)
    first = "from gdn_patch.hosts import HOSTS; from scripts.next_release import before\n"
    first += f"HOSTS['vllm'] = before({version!r})"
    served = env.serve("patch", "every path", first=first, PYTHONPATH=our_path())
    assert served["values"] == pytest.approx(env.serve("every path")["values"], abs=1e-5)
    matched = re.findall("has matched stock with its (.*?),", "".join(served["log"]))
    assert {*matched} >= {"fused step", "speculative and mixed batches"}, served["log"]
    assert served["kernels"][-1] == "gdn_decode_tokens_kernel"


@pytest.fixture
def stored(env, tmp_path):
    """The file, with a pass of an edited install."""
    as_a_new_release(env)
    env.variables["GDN_DECODE_TUNING"] = str(tmp_path / "tuning.json")
    identity = qualifications.identity(locate.servers(VLLM, str(env.python)).require_host())
    result = Qualification("0.37.0", *identity, {"GPU": "x"}, ["deferred writes"], ["experts"])
    qualifications.save(file := qualifications.path(env.variables), [result])
    env.cli("apply")
    return file


def test_a_result_holds_for_exactly_those_files(env, stored):
    found = env.status()
    assert "passed `qualify`" in found["replaced"]["deferred writes"]
    assert "deferred writes" not in found["unreviewed"]
    assert "failed `qualify`" in found["not_replaced"]["experts"]
    assert "quiet allocation" in found["not_replaced"]
    for name in ("_C.abi3.so", "anything.py"):
        (env.package / name).touch()
        assert {"deferred writes", "experts"} & env.status()["replaced"].keys() == {"experts"}
        (env.package / name).unlink()


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "damaged"), (b"[]", "damaged"), (b'{"format": 2}', "a newer gdn-decode")],
)
def test_a_file_that_cannot_be_used_is_named_and_never_overwritten(env, stored, content, cause):
    stored.write_bytes(content)
    assert cause in env.status()["not_replaced"]["deferred writes"]
    with pytest.raises(PatchError, match=cause):
        qualifications.save(stored, [])
    assert stored.read_bytes() == content


def test_format_1_opens_and_a_later_result_replaces_only_its_own(tmp_path):
    def result(gpu, *passed):
        return Qualification("0.37.0", "a", "b", {"GPU": gpu} if gpu else {}, [*passed], [])

    fields = {"host_version": "0.37.0", "files": "a", "our_code": "b", "engine": {"GPU": "one"}}
    fields |= {"passed": ["lean step"], "failed": []}
    (file := tmp_path / "q.json").write_text(json.dumps({"format": 1, "results": [fields]}))
    assert [*map(asdict, qualifications.read(file))] == [fields]
    qualifications.save(file, [result("two", "experts"), result(None)])
    qualifications.save(file, [result("one")])
    assert qualifications.read(file) == [result("one"), result("two", "experts")]
