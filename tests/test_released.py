"""Release 0.1.0's own code, out of git, beside today's. What it offered and stored still works."""

import importlib.util
import json
import math
import shutil
import subprocess
import sys

import pytest

from gdn_decode import tuning
from gdn_patch.tune import store
from scripts.revisions import export
from support import example_op, surface
from support.envs import ROOT, edit, run

RELEASED = "da4e13f"

pytestmark = pytest.mark.xdist_group("released")

# In the words of 0.1.0, which today's modules must still understand
STORE = """
import math
from gdn_decode.tuning import GROUPS, Contest, Entry, Key, Schedule, always, climb, decode, encode
from gdn_decode.layout import Shape

schedules = ((90, Schedule(16, 2, 4, spare=2)), (math.inf, Schedule(32, 1, 4, registers=128)))
hosts = {"vllm": Contest("0.35.0", ((512, True), (math.inf, False)))}
table = {
    Key("RTX 4090", *Shape(16, 32, 128, 128, None)[:4], "float32", kernel): Entry(schedules, hosts)
    for group in GROUPS
    for kernel in group
}
assert decode(encode(table)) == table and climb(schedules, heads=91).rows == 32
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    try:
        export(RELEASED, folder := tmp_path_factory.mktemp("released"))
    except subprocess.CalledProcessError:
        pytest.skip(f"needs a git checkout that has commit {RELEASED}")
    return folder


def run_released(released, program, **variables):
    path = f"{released}:{released}/torch-ext"
    checked = f"import gdn_decode; assert gdn_decode.__file__.startswith({str(released)!r})\n"
    return run(sys.executable, "-c", checked + program, cwd=released, PYTHONPATH=path, **variables)


@pytest.mark.download
@pytest.mark.parametrize("options", [(), ("--half-reads", "--force")], ids=str)
@pytest.mark.parametrize("mode", ["file", "plugin"])
def test_its_patch_is_understood_replaced_and_undone(released, make_env, mode, options):
    env, fresh = make_env(), make_env(name="fresh")
    for each in (env, fresh) if options else ():
        edit(each.fla, "tl.sigmoid(b_val)", "1 * tl.sigmoid(b_val)")
    before, apply = env.snapshot(), ("apply", "--mode", mode, *options)

    env.cli(*apply, root=released)
    shutil.copytree(env.site, patched := env.folder / "patched", symlinks=True)
    found, then = env.status(), json.loads(env.cli("status", "--json", root=released))
    assert "Another build" in found.pop("notes")[0] and then.pop("notes") and found == then
    assert (found["state"], found["mode"]) == ("patched", mode)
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


def test_a_table_that_it_stored_opens_and_it_opens_todays(released, tmp_path, monkeypatch):
    path = tmp_path / "tuning.json"
    program = f"{STORE}from gdn_patch.tune import store\nstore.save(table)"
    run_released(released, program, GDN_DECODE_TUNING=str(path))
    exec(STORE, names := {})
    found, warning = tuning.load({tuning.VARIABLE: str(path)})
    assert found == names["table"] and len(found) == 9 and not warning
    assert tuning.encode(found) == path.read_bytes()

    new = tuning.Entry(tuning.Ranges([(math.inf, example_op.Schedule(512))]), {})
    monkeypatch.setenv(tuning.VARIABLE, str(path))
    store.save({example_op.Key("RTX 4090", 64, "scale"): new})
    spec = importlib.util.spec_from_file_location("_", released / "torch-ext/gdn_decode/tuning.py")
    spec.loader.exec_module(its_tuning := importlib.util.module_from_spec(spec))
    assert its_tuning.load() == (found, None) and len(tuning.load()[0]) == 10


def test_its_names_parameters_commands_and_flags_remain(released):
    then = json.loads(
        run_released(released, (ROOT / "tests/support/surface.py").read_text()).stdout
    )
    promised = {name: found["takes"] for name, found in then["names"].items() if found["own"]}
    today = {name: found["takes"] for name, found in surface.surface().items()}
    assert len(promised) > 80 and not promised.keys() - today.keys()
    assert {name: today[name][: len(takes)] for name, takes in promised.items()} == promised
    assert set(surface.command_line()) >= set(then["command line"]) >= {"tune --kernel"}
