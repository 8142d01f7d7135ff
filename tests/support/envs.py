"""Throwaway Python environments that hold the real sources of a host's release."""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path
from unittest import mock

from packaging.version import Version
from typer.testing import CliRunner

from gdn_patch.cli import app
from gdn_patch.hosts.vllm import VLLM
from gdn_patch.install import fingerprint
from scripts.host_sources import fetch
from support.paths import NO_TUNING, ROOT

NO_GPU = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
SPAWN = """
import multiprocessing, sys
code = f"import gc; gc.disable(); import json, worker; worker.main(json.loads({sys.argv[1]!r}))"
child = multiprocessing.get_context("spawn").Process(target=exec, args=(code, {}))
child.start()
child.join()
sys.exit(child.exitcode)
"""
READ_BY_EARLIER_RELEASES = ["vllm/model_executor/layers/mamba/ops/ssu_dispatch.py"]
PLUGIN_LOADERS = {
    "vllm": ["vllm/envs.py", "vllm/plugins/__init__.py"],
    "sglang": [
        f"sglang/srt/{n}.py" for n in ("environ", "plugins/__init__", "plugins/hook_registry")
    ],
}


def our_path():
    """A PYTHONPATH with our packages, and with any Triton that this run was given."""
    return os.pathsep.join(
        [str(ROOT), str(ROOT / "torch-ext"), os.environ.get("PYTHONPATH", str(ROOT))]
    )


def environ_without_interpreter():
    return {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": f"{our_path()}:{ROOT}/tests"}


def neutral_environ():
    ours = ("VLLM_", "SGLANG_", "GDN_DECODE_", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
    ours += ("VIRTUAL_ENV", "CONDA_PREFIX")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    return kept | {"GDN_DECODE_TUNING": NO_TUNING}


def run(*command, expect=0, cwd=None, **variables):
    """Run a command without this process's vLLM settings. No command may end in a traceback."""
    environ = neutral_environ() | variables
    done = subprocess.run(
        list(map(str, command)), env=environ, cwd=cwd, capture_output=True, text=True
    )
    done.output = done.stdout + done.stderr
    assert done.returncode == expect, done.output
    assert "Traceback" not in done.output, done.output
    return done


@functools.cache
def _parse_once(source, parse=fingerprint.Module):
    module = parse(source)
    module.fingerprint = functools.cache(module.fingerprint)
    return module


def parsing_once():
    return mock.patch.object(fingerprint, "Module", _parse_once)


def run_cli_here(*arguments, expect=0, **variables):
    """`run` for our command line, without the time that a start, the parsing and the disk take."""
    with (
        mock.patch.dict(os.environ, neutral_environ() | variables, clear=True),
        parsing_once(),
        mock.patch.object(os, "fsync", lambda _: None),
    ):
        done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == expect, done.output
    return done.output


def snapshot(folder):
    """Every entry, with its permissions and its bytes or target. Bytecode is a cache: left out."""
    found, start = {}, len(str(folder)) + 1
    pending = [folder]
    while pending:
        for entry in list(os.scandir(pending.pop())):
            if entry.is_symlink():
                found[entry.path[start:]] = Path(entry).readlink()
            elif entry.is_file():
                found[entry.path[start:]] = entry.stat().st_mode, Path(entry).read_bytes()
            elif entry.name != "__pycache__":
                found[entry.path[start:]] = entry.stat().st_mode, False
                pending.append(entry)
    return found


def edit(path, old, new):
    source = path.read_text()
    assert old in source
    path.write_text(source.replace(old, new))


class Env:
    """Has no package but the host, and of the host only the modules that matter here."""

    def __init__(self, folder, version, host=VLLM):
        venv.create(folder, symlinks=True)
        self.host, self.folder, self.python = host, folder, folder / "bin/python"
        self.variables = {}  # of each command and server
        self.site = next(folder.glob("lib/*/site-packages"))
        self.package, self.private = self.site / host.package, self.site / host.private_package
        if version:
            self.install(version)

    def install(self, version):
        """As pip would: the old version's files go, and files that it does not own stay."""
        self.uninstall()
        host, package = self.host, self.host.package
        release = fetch(package, version)
        self.row = host.row_for(Version(version).release) or host.rows[0]
        paths = {role: host.source_path(Path(package), m) for role, m in self.row.modules.items()}
        self.fla, self.layer = self.site / paths["fla"], self.site / paths["layer"]
        self.conv = "conv" in paths and self.site / paths["conv"]
        names = [*paths.values(), *(paths["fla"].with_name(n) for n in ("__init__.py", "op.py"))]
        names += READ_BY_EARLIER_RELEASES
        names += [*PLUGIN_LOADERS[package], f"{package}-{version}.dist-info/METADATA"]
        for name in (name for name in names if (release / name).exists()):  # too old, perhaps
            (self.site / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(release / name, self.site / name)
        for folder in [self.package, *self.package.rglob("*/")]:
            if folder.is_dir() and folder.name != "__pycache__":
                (folder / "__init__.py").touch()

    def uninstall(self):
        for path in self.package.rglob("*.py"):
            path.unlink()
        for info in self.site.glob(f"{self.host.package}-*.dist-info"):
            shutil.rmtree(info)

    def relabel(self, version):
        info = next(self.site.glob("vllm-*.dist-info"))
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\n")
        info.rename(info.with_name(f"vllm-{version}.dist-info"))

    def snapshot(self):
        return snapshot(self.site)

    def cli(self, *arguments, root=None, **options):
        arguments += () if self.host is VLLM else ("--host", self.host.package)
        arguments += ("--python", self.python)
        options = self.variables | options
        if root:
            return run(sys.executable, root / "apply_kernel.py", *arguments, **options).output
        return run_cli_here(*arguments, **options)

    def status(self, expect=0, **variables):
        return json.loads(self.cli("status", "--json", expect=expect, **variables))

    def serve(self, *actions, first="", then="", **variables):
        """Start a process as a worker would, decode one token through the layer, and report.

        The code `first` runs before any plugin loads, and `then` once `layer` is imported.
        """
        job = {"modules": dict(self.row.modules), "actions": ["stub", *actions]}
        job |= {"first": first, "then": then}
        server = fork_server()
        with tempfile.NamedTemporaryFile("r") as file:
            job |= {"site": str(self.site), "output": file.name}
            job |= {"variables": self.variables | variables}
            print(json.dumps(job), file=server.stdin, flush=True)
            exit_code, output = server.stdout.readline(), file.read()
        assert exit_code == "0\n" and "Traceback" not in output, output
        return read_report(output)


@functools.cache
def fork_server():
    """It ends with this process, which holds its stdin."""
    script, borrowed = ROOT / "tests/support/fork_server.py", sysconfig.get_path("purelib")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-S", "-u", script, borrowed]
    return subprocess.Popen(command, env=neutral_environ() | NO_GPU, **pipes)


def serve(python, row, *actions, model=None):
    """`Env.serve` for a full vLLM: in a spawned child of its own Python, and with no stubs."""
    job = json.dumps(
        {"modules": dict(row.modules), "actions": actions, "model": model and str(model)}
    )
    return read_report(run(python, "-c", SPAWN, job, cwd=ROOT / "tests/support", **NO_GPU).output)


def read_report(output):
    report = json.loads(next(s for s in output.splitlines() if s.startswith('{"kernels"')))
    lines = [line for line in output.splitlines() if "gdn-decode " in line]
    report["fusing"] = [
        line for line in lines if re.search("gdn-decode (fuses conv|runs without fused step)", line)
    ]
    lines = [line for line in lines if "conv or beta is of another kind" not in line]
    report["log"] = [line for line in lines if line not in report["fusing"] or "WARNING" in line]
    report["ours"] = any(name.startswith("gdn_decode_") for name in report["kernels"])
    return report
