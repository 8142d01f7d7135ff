import json
import os
import py_compile
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gdn_patch.errors import PatchError
from gdn_patch.hosts.vllm import VLLM
from gdn_patch.install import blocks, changes, locate
from gdn_patch.install.apply import apply
from support.envs import ROOT, edit, run, snapshot

pytestmark = pytest.mark.download
both_modes = pytest.mark.parametrize("mode", ["file", "plugin"])


@pytest.fixture
def download(tmp_path):
    """Another build of gdn-decode, in a folder of its own."""
    folder = tmp_path / "download"
    for name in ("gdn_patch", "torch-ext"):
        shutil.copytree(ROOT / name, folder / name)
    shutil.copy(ROOT / "apply_kernel.py", folder)
    edit(folder / "gdn_patch/__init__.py", '__version__ = "', '__version__ = "0.0.1+')
    (folder / "gdn_patch/dropped_later.py").touch()
    return folder


def test_file_mode_only_appends_and_keeps_backups(env):
    roles = ("fla", "layer", "arguments", "frontend", "model defaults", "scheduler")
    roles += ("triton attention", "flash attention", "moe runner", "worker", "runner")
    roles += ("model", "next model")
    paths = (VLLM.source_path(env.package, env.row.modules[role]) for role in roles)
    originals = {path: path.read_bytes() for path in paths}
    before = env.snapshot()
    env.cli("apply")
    for path, original in originals.items():
        assert path.read_bytes().startswith(original + b"\n# >>> gdn-decode")
    assert {p.read_bytes() for p in (env.private / "backups").iterdir()} == set(originals.values())
    changed = {env.site / n for n, entry in env.snapshot().items() if before.get(n) != entry}
    assert {path for path in changed if not path.is_relative_to(env.private)} == set(originals)


def test_plugin_mode_changes_no_file_of_vllm(env):
    before = snapshot(env.package)
    env.cli("apply", "--mode", "plugin")
    assert snapshot(env.package) == before


@both_modes
def test_twice_is_the_same_as_once(env, mode):
    before = env.snapshot()
    env.cli("apply", "--mode", mode)
    patched = env.snapshot()
    assert "Already patched" in env.cli("apply", "--mode", mode)
    assert env.snapshot() == patched
    assert "is stock" in env.cli("revert")
    assert "Nothing to revert" in env.cli("revert")
    assert env.snapshot() == before


def test_switching_modes_is_one_apply(env):
    seen = {}
    for mode in ("file", "plugin", "file", "plugin"):
        env.cli("apply", "--mode", mode)
        assert env.status()["mode"] == mode
        assert seen.setdefault(mode, env.snapshot()) == env.snapshot()


@both_modes
def test_a_dry_run_shows_the_changes_and_makes_none(env, mode):
    before = env.snapshot()
    said = env.cli("apply", "--dry-run", "--mode", mode)
    assert f"Would write {env.private / 'record.json'}" in said
    assert (f"+++ {env.layer}" in said and "+# >>> gdn-decode" in said) == (mode == "file")
    assert env.snapshot() == before


@both_modes
def test_the_printed_revert_needs_neither_the_download_nor_any_package(make_env, download, mode):
    env = make_env(name="it's a [bold]$HOME;x")
    before = env.snapshot()
    command = env.cli("apply", "--mode", mode, root=download).splitlines()[-1]
    shutil.rmtree(download)
    assert env.serve()["ours"]
    assert "revert" in shlex.split(command)[-1]
    run("sh", "-c", command)
    assert env.snapshot() == before
    assert not list(env.site.rglob("*gdn_decode*")) and not (env.site / "__pycache__").exists()


@both_modes
def test_a_newer_gdn_decode_replaces_an_older_one_whole(make_env, download, mode):
    upgraded, fresh = make_env(name="upgraded"), make_env(name="fresh")
    upgraded.cli("apply", root=download)
    assert "Another build" in upgraded.cli("status")
    for env in (upgraded, fresh):
        env.cli("apply", "--mode", mode)
    assert upgraded.snapshot() == fresh.snapshot()


def test_format_1_as_it_was_released_is_undone(env):
    """These literals are what users have on disk. Never update them; add the next format's."""
    target = env.folder / "cache.py"
    shutil.copy(env.fla, target)
    env.fla.unlink()
    env.fla.symlink_to(target)
    before = env.snapshot()
    env.fla.unlink()
    env.fla.write_bytes(
        target.read_bytes()
        + b"\n# >>> gdn-decode block, format 1. `revert` deletes all down to the end marker.\n"
        + b'try:\n    __import__("_gdn_decode_vllm").start(1, globals())\n'
        + b"except Exception as _gdn_error:\n    pass\n# <<< gdn-decode\n"
    )
    record = {
        **{"format": 1, "version": "0.1.0", "mode": "file", "host_version": "0.36.0"},
        **{"package": "vllm", "our_code": "0" * 64, "forced_code": None, "half_reads": False},
        "files": {env.row.modules["fla"]: {"sha256": "0" * 64, "symlink": str(target)}},
    }
    env.private.mkdir()
    (env.private / "record.json").write_text(json.dumps(record))
    (env.site / "gdn_decode_vllm_plugin.py").touch()
    (env.site / "gdn_decode_vllm_plugin-1.dist-info").mkdir()
    env.cli("revert")
    assert env.snapshot() == before


def test_a_record_from_the_future_is_left_to_its_own_version(env):
    env.cli("apply")
    edit(env.private / "record.json", '"format": 1', '"format": 99')
    before = env.snapshot()
    for command in ("apply", "revert"):
        assert "newer gdn-decode" in env.cli(command, expect=1)
    assert env.snapshot() == before


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ("0.25.1", "0.36.0", "changed from 0.25.1 to 0.36.0"),
        ("0.36.0", "0.27.1", "changed from 0.36.0 to 0.27.1"),
        ("0.36.0", "0.36.0", "was reinstalled"),
    ],
)
def test_revert_after_vllm_changed_puts_no_old_file_back(make_env, old, new, told):
    env = make_env(old)
    env.cli("apply")
    env.install(new)
    expected = {name: entry for name, entry in env.snapshot().items() if "gdn_decode" not in name}
    assert told in env.status(expect=3)["notes"][0]
    assert told in env.cli("revert")
    assert env.snapshot() == expected


def test_apply_after_an_upgrade_just_works(make_env):
    env = make_env("0.25.1")
    env.cli("apply")
    env.install("0.36.0")
    upgraded = snapshot(env.package)
    env.cli("apply")
    assert env.status()["host_version"] == "0.36.0"
    assert len(list((env.private / "backups").iterdir())) == 13
    env.cli("revert")
    assert snapshot(env.package) == upgraded


@both_modes
def test_revert_after_an_uninstall_removes_what_we_left(env, mode):
    env.cli("apply", "--mode", mode)
    env.uninstall()  # leaves folders, which Python takes for a namespace package
    assert "`revert` removes them" in env.status(expect=6)["notes"][-1]
    assert "Nothing of gdn-decode is left" in env.cli("revert")
    assert [path.name for path in env.site.iterdir()] == ["vllm"]


def test_others_edits_before_and_after_ours_survive(env):
    def append(text):
        env.layer.write_text(env.layer.read_text() + text)

    append("EARLIER = 1\n")
    expected = env.layer.read_text().replace("import os\n", "import os, sys\n") + "LATER = 2\n"
    env.cli("apply")
    append("LATER = 2\n")
    edit(env.layer, "import os\n", "import os, sys\n")
    assert "kept the other edits" in env.cli("revert")
    assert env.layer.read_text() == expected


@given(
    lines=st.lists(st.sampled_from(["x = 1", "", "# é"])),
    line_end=st.sampled_from(["\n", "\r\n"]),
    prefix=st.sampled_from(["", "\ufeff"]),
    later=st.sampled_from([b"", b"y = 2\n"]),
)
def test_cutting_a_block_out_undoes_appending_it(lines, line_end, prefix, later):
    source, path = (prefix + line_end.join(lines)).encode(), Path("module.py")
    patched = blocks.with_block(source, path, VLLM) + later
    compile(patched, path, "exec")
    assert blocks.with_block(patched, path, VLLM) == patched
    rest = blocks.without(patched, path, VLLM)
    assert rest == source if not later else rest.startswith(source) and rest.endswith(b"\n" + later)


def test_line_ends_bom_owner_and_permissions_are_kept(env):
    env.fla.write_bytes(b"\xef\xbb\xbf" + env.fla.read_bytes().replace(b"\n", b"\r\n").rstrip())
    env.fla.chmod(0o440)
    owner = 1234 if os.geteuid() == 0 else os.geteuid()
    os.chown(env.fla, owner, -1)
    before = env.snapshot()
    umask = os.umask(0o077)
    try:
        env.cli("apply")
    finally:
        os.umask(umask)
    patched = env.fla.read_bytes()
    assert patched.count(b"\n") == patched.count(b"\r\n")
    assert (env.fla.stat().st_mode & 0o777, env.fla.stat().st_uid) == (0o440, owner)
    usable = {env.package.stat().st_mode, (env.package / "__init__.py").stat().st_mode}
    assert {path.stat().st_mode for path in [env.private, *env.private.rglob("*")]} == usable
    env.cli("revert")
    assert env.snapshot() == before and env.fla.stat().st_uid == owner


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_links_into_a_cache_are_not_written_through(env, tmp_path, link):
    cached = env.fla.rename(tmp_path / "cached.py")
    link(cached, env.fla)
    original, before = cached.read_bytes(), env.snapshot()
    for _ in range(2):
        env.cli("apply")
        assert cached.read_bytes() == original != env.fla.read_bytes()
    env.cli("revert")
    assert env.snapshot() == before


def test_bytecode_that_python_would_trust_is_removed(env):
    for command in ("apply", "revert"):
        mode = py_compile.PycInvalidationMode.UNCHECKED_HASH
        cached = (
            env.fla.parent / "__pycache__" / f"{env.fla.stem}.{sys.implementation.cache_tag}.pyc"
        )
        py_compile.compile(env.fla, cached, invalidation_mode=mode)
        env.cli(command)
        assert not cached.exists()


def test_a_copied_environment_is_reverted_without_touching_the_original(env, make_env):
    env.cli("apply")
    copy = make_env(None, "copy")
    shutil.copytree(env.site, copy.site, dirs_exist_ok=True)
    patched = env.snapshot()
    copy.cli("revert")
    assert env.snapshot() == patched and copy.status(expect=1)["state"] == "stock"


@pytest.mark.parametrize(
    "content",
    [
        *(None, b"", b"\xff\xfe", b"[]", b'{"format": 1, "files": 3}', "v\\u0000", "\\ud800"),
        pytest.param(b"[" * 100_000, id="deep"),
    ],
)
def test_a_damaged_record_stops_neither_revert_nor_apply(env, content):
    before = env.snapshot()
    for command in ("apply", "revert"):
        env.cli("apply")
        record = env.private / "record.json"
        if isinstance(content, str):
            edit(record, '"package": "vllm"', f'"package": "{content}"')
        else:
            record.unlink() if content is None else record.write_bytes(content)
        assert "Run `apply` to mend it, or `revert`" in env.status(expect=4)["notes"][0]
        said = env.cli(command)
    assert "missing or damaged" in said and env.snapshot() == before


def test_a_missing_backup_is_reported_and_not_needed(env):
    before = env.snapshot()
    env.cli("apply")
    shutil.rmtree(env.private / "backups")
    assert "A backup is missing" in env.status()["notes"][0]
    assert "backup is missing" in env.cli("revert")
    assert env.snapshot() == before


@pytest.mark.parametrize("marker", ["# >>> gdn-decode", "# <<< gdn-decode"])
def test_a_block_without_a_marker_is_not_guessed_at(env, marker):
    env.cli("apply")
    edit(env.layer, marker, "#")
    before = env.snapshot()
    for command in ("apply", "revert"):
        assert "Delete the block by hand" in env.cli(command, expect=1)
    assert env.snapshot() == before


def test_a_read_only_install_is_refused_before_any_change(env, monkeypatch):
    env.layer.parent.chmod(0o555)
    if os.geteuid() == 0:  # root may write anywhere but on a read-only mount
        monkeypatch.setattr(os, "access", lambda path, _: os.stat(path).st_mode & 0o200)  # noqa: PTH116
    before = env.snapshot()
    with pytest.raises(PatchError, match=r"Cannot write to .*Run this as the user who owns it"):
        apply(locate.probe(VLLM, str(env.python)), "file", force=False, dry_run=False)
    assert env.snapshot() == before


def test_dropped_options_are_told_and_status_advises_keeping_them(env):
    env.cli("apply", "--half-reads")
    env.install("0.36.0")
    assert "Run `apply --half-reads` again" in env.status(expect=3)["notes"][0]
    said = env.cli("apply", "--mode", "plugin")
    assert "add --half-reads" in said and "add --mode file" in said
    (env.site / "gdn_decode_vllm_plugin.py").unlink()
    assert "Run `apply --mode plugin` to mend it" in env.status(expect=4)["notes"][0]
    assert "add --mode plugin" in env.cli("apply") and "earlier" not in env.cli("apply")


def test_runs_at_once_take_turns(env):
    before = env.snapshot()
    commands = (["apply"], ["apply", "--mode", "plugin"], ["revert"], ["apply"])
    with changes.locked([env.site]):
        script = [sys.executable, ROOT / "apply_kernel.py"]
        runs = [subprocess.Popen([*script, *c, "--python", env.python]) for c in commands]
        with pytest.raises(subprocess.TimeoutExpired):
            runs[0].wait(timeout=4)
        assert env.snapshot() == before
    assert [process.wait() for process in runs] == [0] * 4
    assert subprocess.run([*script, "status", "--python", env.python]).returncode in (0, 1)
