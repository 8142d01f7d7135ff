"""Which Python a command works on, and what it makes of that one's packages."""

import json
import re
import sys

import pytest

from support.envs import ROOT, run, run_cli_here

pytestmark = pytest.mark.download

SCRIPT = ROOT / "apply_kernel.py"


@pytest.mark.parametrize("name", ["env", "python"])
def test_a_folder_here_comes_before_a_program_of_its_name(make_env, monkeypatch, name):
    env = make_env(name=name)
    monkeypatch.chdir(env.folder.parent)
    found = json.loads(run_cli_here("status", "--json", "--python", name, expect=1))
    assert found["location"] == str(env.package)


@pytest.mark.parametrize("variable", ["VIRTUAL_ENV", "CONDA_PREFIX"])
def test_the_activated_environment_counts_when_ours_has_no_host(env, make_env, variable):
    active, before = {variable: str(env.folder)}, env.snapshot()
    assert str(env.package) in run_cli_here("apply", **active)
    assert make_env(None, "named").status(expect=6, **active)
    env.uninstall()
    assert "Nothing of gdn-decode is left" in run_cli_here("revert", **active)
    assert env.snapshot().items() <= before.items()
    assert sys.executable in run_cli_here("status", expect=6, **{variable: "/gone"})


@pytest.mark.parametrize("command", ["check", "bench", "tune"])
def test_commands_that_need_torch_run_in_the_servers_python(env, command):
    """That one has no Typer, and a torch that only tells where it is."""
    for name in ("torch", "triton", "numpy"):
        (env.site / f"{name}.py").write_text(
            "import sys; sys.exit(f'{sys.executable} {sys.argv[2:]}')"
        )
    options = [] if command == "check" else ["--kernel", "step", "--json", "--", "-a model"]
    named = run(sys.executable, SCRIPT, command, "--python", env.folder, *options, expect=1)
    active = run(sys.executable, SCRIPT, command, *options, expect=1, VIRTUAL_ENV=str(env.folder))
    assert named.output == active.output and named.output.startswith(f"{env.python} ")
    assert not options or all(s in named.output for s in ('["step"]', "-a model"))


def test_the_servers_python_borrows_no_torch_from_ours(env):
    said = run(sys.executable, SCRIPT, "check", "--python", env.python, expect=1).output
    assert "needs torch, triton, numpy" in said


@pytest.mark.parametrize(
    ("version", "blocked"), [("3.5.1", True), ("3.10.0-vendor_x", False), ("3.6.0rc1", False)]
)
def test_triton_is_judged_by_what_python_would_import(env, version, blocked):
    for name in ("triton", "triton-2.0.dist-info"):
        (env.site / name).mkdir()
    (env.site / "triton-2.0.dist-info/METADATA").write_text("Name: triton\nVersion: 2.0\n")
    (env.site / "triton/__init__.py").write_text(f"__version__ = {version!r}\n")
    assert (f"Triton {version} is too old" in env.cli("apply")) == blocked
    assert env.status(expect=5 if blocked else 0)


def test_metadata_that_is_not_utf_8(env):
    with next(env.site.glob("vllm-*/METADATA")).open("ab") as metadata:
        metadata.write("Björn".encode("latin-1"))
    assert "Patched vLLM 0.36.0" in env.cli("apply")
    assert env.serve()["ours"]


def test_the_lowest_bounds_work_and_a_typer_that_misreads_flags_is_refused(env, make_env):
    tool = make_env(None, "tool")
    install = sys.executable, "-m", "uv", "pip", "install", "--python", tool.python
    command = tool.python, SCRIPT, "apply", "--python", env.python
    (bounds,) = re.findall(r"^dependencies = (.*)", (ROOT / "pyproject.toml").read_text(), re.M)
    run(*install, "--resolution=lowest-direct", *json.loads(bounds))
    assert "--dry-run" in run(*command, "--help").output
    assert "dry run" in run(*command, "--dry-run").output and not env.private.exists()
    assert "Patched" in run(*command).output and env.private.exists()
    run(*install, "typer==0.12.4", "click>=8.2")
    assert "typer>=0.16" in run(*command, expect=1).output
