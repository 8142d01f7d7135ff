"""Each file operation of each command fails in turn, as by a kill and as on a full disk."""

import contextlib
import dataclasses
import errno
import functools
import itertools
import os
import sys

import pytest

from gdn_patch.errors import PatchError
from gdn_patch.hosts.vllm import VLLM
from gdn_patch.install import apply, locate, private, revert, status
from support.envs import parsing_once

pytestmark = pytest.mark.download

WRITES = {"os.chmod", "os.chown", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink"}


class Killed(BaseException):
    pass


class Fault:
    """Sees every file operation through Python's audit events, so none can be overlooked."""

    countdown = kind = None

    def __call__(self, event, arguments):
        opens = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if self.countdown is None or not (opens or event in WRITES or event == "fsync"):
            return
        self.countdown -= 1
        if self.kind == "kill" and self.countdown < 0:  # clean-up code gets no further either
            raise Killed
        if self.countdown == -1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def strikes(self, kind, position, command):
        self.kind, self.countdown, self.reported = kind, position, False
        try:
            with contextlib.suppress(Killed):
                command()
        except PatchError as error:
            assert "Free some space" in str(error) and "Nothing was changed" in str(error)
            self.reported = True
        finally:
            struck, self.countdown = self.countdown < 0, None
        return struck


@functools.cache
def installed_fault():
    sys.addaudithook(fault := Fault())
    return fault


@pytest.mark.parametrize("kind", ["kill", "full disk"])
@pytest.mark.parametrize(
    ("start", "goal"), [*itertools.permutations(["stock", "file", "plugin"], 2), ("older", "file")]
)
def test_a_failure_undoes_itself_and_after_a_kill_the_next_run_finishes(
    make_env, tmp_path, monkeypatch, kind, start, goal
):
    env = make_env("0.18.0")  # it has the fewest blocks, and the time grows with their square
    env.fla.symlink_to(env.fla.rename(tmp_path / "cached.py"))
    environment = locate.probe(VLLM, str(env.python))
    installed = environment.require_host()
    with parsing_once():
        compatibility = apply.check_compatibility(installed)
    # Fewer and shorter files, and no parsing or searching, keep thousands of runs quick.
    patched = [VLLM.source_path(env.package, module) for module in VLLM.attached_modules(env.row)]
    for path in patched:
        path.write_text("stock = 1\n")
    kept = {env.package / "__init__.py", *patched, *(up for path in patched for up in path.parents)}
    for path in sorted(set(env.package.rglob("*")) - kept, reverse=True):
        path.rmdir() if path.is_dir() else path.unlink()
    environment = dataclasses.replace(environment, path=[str(env.site)])
    monkeypatch.setattr(locate.Environment, "find_host", lambda _: installed)
    monkeypatch.setattr(status.figures, "notes", lambda *_: [])
    code = dict.fromkeys(["__init__.py", "gdn_patch/a.py", "gdn_patch/hosts/b.py"], b"new = 1\n")
    monkeypatch.setattr(private, "code_to_install", lambda _: dict(code))
    for module in (apply, status):
        monkeypatch.setattr(module, "check_compatibility", lambda *_, **__: compatibility)
    monkeypatch.setattr(os, "fsync", lambda _: sys.audit("fsync"))

    def go_to(state):
        if state == "stock":
            return revert.revert(environment)
        apply.apply(environment, state.replace("older", "file"), force=False, dry_run=False)
        if state == "older":
            (env.private / "gdn_patch/a.py").write_text("old = 1\n")
            (env.private / "gdn_patch/dropped.py").touch()

    clean, whole_files = {}, set()
    for state in ("stock", "file", "plugin"):
        go_to(state)
        clean[state] = env.snapshot()
        whole_files |= {env.fla.read_bytes(), env.layer.read_bytes()}

    for position, recovery in enumerate(itertools.cycle(clean)):
        go_to(start)
        before = kind != "kill" and env.snapshot()
        if not installed_fault().strikes(kind, position, lambda: go_to(goal)):
            break
        if kind != "kill":  # or a library call found another way
            assert env.snapshot() == (before if installed_fault().reported else clean[goal])
            continue
        assert {env.fla.read_bytes(), env.layer.read_bytes()} <= whole_files
        for info in env.site.glob("gdn_decode*.dist-info"):
            assert len(list(info.iterdir())) == 4
            assert (env.site / "gdn_decode_vllm_plugin.py").exists()
        found = status.status(environment, {})
        if found.state != status.State.BROKEN:
            assert env.snapshot() == clean[found.mode or "stock"]
        go_to(recovery)
        assert env.snapshot() == clean[recovery], position
    assert position > 5
