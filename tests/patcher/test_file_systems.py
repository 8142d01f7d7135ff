"""What clusters and containers do to `apply` and `revert`."""

import errno
import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from gdn_patch.install import changes
from support.envs import ROOT, run, snapshot

pytestmark = pytest.mark.download


def failing(number):
    return Mock(side_effect=OSError(number, os.strerror(number)))


def make_editable(env, checkout):
    checkout.mkdir(exist_ok=True)
    shutil.copytree(env.package, checkout / "vllm", dirs_exist_ok=True)
    shutil.rmtree(env.package)
    (env.site / "editable.pth").write_text(str(checkout))


@pytest.mark.parametrize(
    ("module", "call", "number"),
    [
        *((fcntl, "flock", number) for number in (errno.ENOSYS, errno.ENOLCK, errno.EBADF)),
        (os, "chown", errno.EINVAL),
        (os, "rename", errno.EXDEV),  # of a folder, on overlayfs; files go through os.replace
    ],
)
def test_a_call_that_the_file_system_lacks(env, monkeypatch, module, call, number):
    before = env.snapshot()
    monkeypatch.setattr(module, call, failing(number))
    for mode in ("file", "plugin"):
        env.cli("apply", "--mode", mode)
        assert env.status()["mode"] == mode
    env.cli("revert")
    assert env.snapshot() == before


@pytest.mark.parametrize("command", ["apply", "revert"])
def test_a_mounted_file_changes_nothing_and_names_plugin_mode(env, monkeypatch, command):
    if command == "revert":
        env.cli("apply")
    before, replace = env.snapshot(), Path.replace
    busy = failing(errno.EBUSY)
    monkeypatch.setattr(Path, "replace", lambda a, b: (busy if b == env.layer else replace)(a, b))
    said = env.cli(command, expect=1)
    assert all(s in said for s in (str(env.layer), "--mode plugin", "Nothing was changed"))
    assert env.snapshot() == before
    assert command == "revert" or "Patched" in env.cli("apply", "--mode", "plugin")


def test_an_interruption_undoes_the_changes(env, monkeypatch):
    before = env.snapshot()
    monkeypatch.setattr(changes.Move, "make", Mock(side_effect=KeyboardInterrupt))
    env.cli("apply", "--mode", "plugin", expect=130)
    assert env.snapshot() == before


DAMAGE = {
    "emptied": lambda source: b"",
    "cut at a statement": lambda source: source[: source.rindex(b"\n\ndef ")],
    "cut in our marker": lambda source: source[: source.index(b"gdn-decode block")],
    "zeroed in the middle": lambda source: source[:4096] + bytes(4096) + source[8192:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_host_file_keeps_its_backup(env, damage):
    stock = env.snapshot()
    env.cli("apply")
    env.layer.write_bytes(DAMAGE[damage](env.layer.read_bytes()))
    before, backup = env.snapshot(), next(env.private.glob("backups/*qwen_gdn*"))
    for command, exit_code in (("revert", 1), ("apply", 1), ("status", 4)):
        said = env.cli(command, expect=exit_code)
        assert f"{env.layer} is damaged" in said and str(backup) in said
    assert env.snapshot() == before
    shutil.copyfile(backup, env.layer)
    env.cli("revert")
    assert env.snapshot() == stock


def test_a_wheel_over_a_patched_checkout_leaves_no_block_there(env, tmp_path):
    make_editable(env, checkout := tmp_path / "checkout")
    before = snapshot(checkout)
    env.cli("apply")
    (env.site / "editable.pth").unlink()
    env.install("0.36.0")
    env.cli("apply")
    assert snapshot(checkout) == before


def test_environments_that_share_a_checkout_take_turns(env, tmp_path):
    make_editable(env, checkout := tmp_path / "checkout")
    command = [sys.executable, ROOT / "apply_kernel.py", "apply", "--python", env.python]
    with changes.locked([checkout / "vllm"]):  # as the other one would
        waiting = subprocess.Popen(command)
        with pytest.raises(subprocess.TimeoutExpired):
            waiting.wait(timeout=3)
    assert waiting.wait() == 0


def test_a_folder_that_is_on_the_path_under_two_names(env):
    (env.folder / "other name").symlink_to(env.site)
    twice = {"PYTHONPATH": str(env.folder / "other name")}
    env.cli("apply", "--mode", "plugin", **twice)
    env.uninstall()
    assert "Nothing of gdn-decode is left" in env.cli("revert", **twice)
    assert [path.name for path in env.site.iterdir()] == ["vllm"]


def test_a_path_that_the_terminal_cannot_show(make_env):
    env = make_env(name="é")
    command = sys.executable, ROOT / "apply_kernel.py", "apply", "--python", env.python
    assert "Patched" in run(*command, PYTHONIOENCODING="ascii").stdout
    assert "is stock" in run(env.python, env.private / "revert.py", PYTHONIOENCODING="ascii").stdout
