import json
import sys

import pytest

from gdn_patch import display
from gdn_patch.measure import bench, check, ops
from support import example_op
from support.envs import NO_GPU, ROOT, run
from support.numerics import DEVICE, ON_GPU

SCRIPT = ROOT / "apply_kernel.py"


@pytest.mark.download
def test_status_at_a_glance(env):
    assert "`apply` would replace: packed decode" in env.cli("status", expect=1)
    env.cli("apply")
    said = env.cli("status")
    assert all(s in said for s in ("Patched", f"vLLM 0.36.0 at {env.package}", "file mode"))
    found = env.status()
    assert (found["format"], found["state"], found["python"]) == (1, "patched", str(env.python))
    assert found["replaced"]["packed decode"] == "same code as vLLM 0.36.0"
    assert "own CUDA kernel" in said
    assert "own CUDA kernel" not in env.cli("status", VLLM_GDN_DECODE_KERNEL="triton")


@pytest.mark.download
def test_a_lost_tuning_table_fails_a_strict_status(env, tmp_path):
    env.cli("apply")
    lost = {"GDN_DECODE_TUNING": str(tmp_path / "lost.json")}
    assert "lost.json" in env.status(**lost)["notes"][0] and env.status(GDN_DECODE_STRICT="1")
    assert "lost.json" in env.status(expect=5, GDN_DECODE_STRICT="1", **lost)["obstacles"][0]


@pytest.mark.download
@pytest.mark.parametrize(
    ("mode", "name", "value", "blocked"),
    [
        ("file", "GDN_DECODE_DISABLE", "1", True),
        ("file", "GDN_DECODE_DISABLE", "0", False),
        ("file", "VLLM_ENABLE_FLA_PACKED_RECURRENT_DECODE", "0", True),
        ("file", "VLLM_ROCM_USE_AITER", "True", True),
        ("file", "VLLM_PLUGINS", "", False),
        ("plugin", "VLLM_PLUGINS", "", True),
        ("plugin", "VLLM_PLUGINS", "other,gdn_decode", False),
    ],
)
def test_settings_that_keep_ours_from_running(env, mode, name, value, blocked):
    assert (name in env.cli("apply", "--mode", mode, **{name: value})) == blocked
    found = env.status(expect=5 if blocked else 0, **{name: value})
    assert any(name in obstacle for obstacle in found["obstacles"]) == blocked


@pytest.mark.download
def test_the_file_commands_import_no_torch_and_open_no_connection(env):
    program = f"""
import runpy, sys
def refuse(event, arguments):
    assert event != "socket.connect"
    assert event != "import" or arguments[0] not in ("torch", "triton", "vllm", "kernels")
sys.addaudithook(refuse)
runpy.run_path({str(SCRIPT)!r}, run_name="__main__")
"""
    for command in ("apply", "status", "revert"):
        run(sys.executable, "-c", program, command, "--python", env.folder)


def test_without_vllm(make_env):
    env = make_env(None)
    assert "--python PATH" in env.cli("apply", expect=1)
    assert "is not installed" in env.cli("revert")
    assert env.status(expect=6)["state"] == "no_host"


def test_without_typer(make_env):
    said = run(make_env(None).python, SCRIPT, "apply", expect=1).output
    assert all(s in said for s in ("the server's Python", "-m pip install typer", "--python"))


@pytest.mark.parametrize("python", ["/no/such/python", "/bin/true", str(SCRIPT)])
def test_a_python_that_is_none(python):
    assert (
        "Give --python" in run(sys.executable, SCRIPT, "apply", "--python", python, expect=1).output
    )


def test_an_unknown_host():
    assert (
        "Choose from: vllm, sglang"
        in run(sys.executable, SCRIPT, "apply", "--host", "x", expect=1).output
    )


def test_check_passes_with_or_without_a_gpu():
    said = run(sys.executable, SCRIPT, "check", TRITON_INTERPRET="0").stdout
    assert "checks passed" in said
    assert all(f"\n{v.name} " in said for record in ops.records() for v in record.variants)


def test_check_names_the_versions_whose_interpreter_cannot_run_it():
    program = f"""
import numpy, runpy, triton
numpy.__version__, triton.__version__ = "2.4.0rc1", "3.6.0+git1"
runpy.run_path({str(SCRIPT)!r}, run_name="__main__")
"""
    said = run(sys.executable, "-c", program, "check", expect=1, **NO_GPU).output
    assert "NumPy 2.4.0rc1" in said and "numpy<2.4" in said


@pytest.mark.parametrize("factor", [1.0001, float("nan")])
def test_check_catches_a_slightly_wrong_kernel(monkeypatch, factor):
    (record,) = ops.records(["packed"])

    def wrong(**arguments):
        out, state = record.reference(**arguments)
        return out, state.mul_(factor)

    monkeypatch.setattr(record, "function", wrong)
    assert not check.cases([record], "cpu")[0]().outcome.passed


@pytest.mark.skipif(ON_GPU, reason="needs a machine without a GPU")
def test_bench_without_a_gpu_points_to_check():
    assert "`check` runs without one" in run(sys.executable, SCRIPT, "bench", expect=1).output


@pytest.mark.gpu
def test_bench_prints_json_that_the_table_can_show(capsys):
    options = ["--kernel=packed", "--heads=2,6", "--state=fp32", "--batch=4", "--batch=1000000"]
    report = json.loads(run(sys.executable, SCRIPT, "bench", *options, "--json").stdout)
    fits, too_large = report["cells"][:2]
    assert 0.5 < fits["us"]["ours"] / fits["us"]["copy"] < 10 and not too_large["us"]
    display.benched(report, "vLLM")
    assert "no memory" in capsys.readouterr().out


def test_an_operation_of_another_kind_is_checked_and_shown(capsys):
    display.checked([case() for case in check.cases([example_op.RECORD], DEVICE)], {})
    assert "checks passed" in capsys.readouterr().out


@pytest.mark.gpu
def test_an_operation_of_another_kind_is_timed_and_shown(capsys):
    record = example_op.RECORD
    bench.compile_ahead(layers := {record: record.layers.real})
    cells = [cell() for cell in bench.cells(layers, [4], None)]
    assert [(cell["width"], *cell["us"]) for cell in cells] == [
        (width, "ours", "torch") for width in (1024, 4096)
    ]
    python = {record.name: bench.python_time(record, None)}
    report = {"machine": {}, "stock": None, "other": None, "cells": cells, "python_us": python}
    display.benched(report, "vLLM")
    assert "width" in capsys.readouterr().out
