"""Earlier releases, out of git, beside today's code. What they showed and stored still works."""

import json
import shutil
import subprocess
import sys

import packaging
import pytest

from gdn_decode import tuning
from gdn_patch.tune import store
from scripts.revisions import export
from support import surface
from support.envs import ROOT, edit, run

# Both call themselves 0.1.0. The second added blocks in further modules, and `more_entries`.
FIRST, LAST = "da4e13f", "5928eaf"

pytestmark = pytest.mark.xdist_group("released")


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folders = {commit: tmp_path_factory.mktemp(commit) for commit in (FIRST, LAST)}
    try:
        for commit, folder in folders.items():
            export(commit, folder)
    except subprocess.CalledProcessError:
        pytest.skip(f"needs a git checkout that has commit {commit}")
    return folders


@pytest.mark.download
@pytest.mark.parametrize(
    ("commit", "mode", "options"),
    [
        (FIRST, "file", ("--half-reads", "--force")),
        (FIRST, "plugin", ()),
        (LAST, "file", ()),
        (LAST, "plugin", ("--half-reads", "--force")),
    ],
    ids=str,
)
def test_its_patch_is_understood_replaced_and_undone(released, make_env, commit, mode, options):
    env, fresh, root = make_env("0.35.0"), make_env("0.35.0", "fresh"), released[commit]
    for each in (env, fresh):  # vLLM brings it, and the first release needs it
        (each.site / "packaging").symlink_to(packaging.__path__[0])
    for each in (env, fresh) if options else ():
        edit(each.fla, "tl.sigmoid(b_val)", "1 * tl.sigmoid(b_val)")
    before, apply = env.snapshot(), ("apply", "--mode", mode, *options)

    env.cli(*apply, root=root)
    shutil.copytree(env.site, patched := env.folder / "patched", symlinks=True)
    found, then = env.status(), json.loads(env.cli("status", "--json", root=root))
    assert "Another build" in found.pop("notes")[0] and then.pop("notes")
    assert found.items() >= then.items() and (found["state"], found["mode"]) == ("patched", mode)
    assert ("half reads" in found["replaced"]) == bool(options)
    assert found["replaced"]["packed decode"].startswith("forced") == bool(options)
    env.cli("revert")
    assert env.snapshot() == before

    shutil.rmtree(env.site)
    patched.rename(env.site)
    for each in (env, fresh):
        each.cli(*apply)
    assert env.snapshot() == fresh.snapshot()
    env.cli("revert")
    assert env.snapshot() == before


@pytest.mark.download
def test_status_says_what_its_patch_loses_in_a_newer_vllm(released, env):
    env.cli("apply", root=released[LAST])
    first = env.cli("status").splitlines()[0]
    assert first.startswith("Patched only in part") and "faster prompts" in first
    assert first.endswith("run this gdn-decode's `apply`.")


@pytest.mark.parametrize("commit", [FIRST, LAST])
def test_a_table_that_it_stored_opens_whole_and_is_saved_as_one_list(
    released, tmp_path, monkeypatch, commit
):
    """Each release's shipped table is as its `tune` wrote it."""
    path = tmp_path / "tuning.json"
    shutil.copy(released[commit] / "torch-ext/gdn_decode/defaults.json", path)
    then = json.loads(path.read_bytes())
    entries = then["entries"] + then.get("more_entries", [])
    assert then["format"] == 1 and ("more_entries" in then) == (commit == LAST)
    monkeypatch.setenv(tuning.VARIABLE, str(path))
    table, warning = tuning.load()
    assert len(table) == len(entries) and not warning

    store.save({})
    now = json.loads(path.read_bytes())
    assert sorted(map(json.dumps, now.pop("entries"))) == sorted(map(json.dumps, entries))
    assert now == {"format": 2} and tuning.users() == table
    tuning.users.cache_clear()


def test_the_names_parameters_commands_and_flags_in_its_docs_remain(released):
    root, program = released[LAST], ROOT / "tests/support/surface.py"
    said = run(sys.executable, program, cwd=root, PYTHONPATH=f"{root}:{root}/torch-ext").stdout
    then, today = json.loads(said), surface.documented_names()
    assert len(then["names"]) > 30
    assert {name: today[name][: len(takes)] for name, takes in then["names"].items()} == then[
        "names"
    ]
    assert set(surface.command_line()) >= set(then["command line"]) >= {"tune --kernel"}
