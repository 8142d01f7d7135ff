"""The staged repository, through the real clients, against a Hub on loopback."""

import re
import shutil
import sys
import threading
from pathlib import Path

import pytest
import torch

from gdn_decode.delta_rule.schedule import Schedule
from gdn_decode.launch import gpu_of
from gdn_decode.tuning import encode
from support import mock_hub
from support.envs import ROOT, our_path, run
from support.numerics import DEVICE, QWEN
from support.tables import table

TUNED = Schedule(64, 2, 16)
REPO = "someone/gdn-decode"
STAGE = ROOT / "scripts/stage_hub.py"


@pytest.fixture
def hub(staged, tmp_path):
    """The variables that point a client at it."""
    with mock_hub.make_server(mock_hub.Repository(staged, REPO)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_UPDATE_CHECK": "1",
        }
        server.shutdown()


def test_kernels_validates_build_toml():
    from kernels._rust import Build

    assert Build.open(ROOT) is not None


def test_the_sources_keep_kernel_builders_rules():
    sources = {path: path.read_text() for path in (ROOT / "torch-ext").rglob("*.py")}
    assert (ROOT / "flake.nix").exists() and "_ops.py" not in [path.name for path in sources]
    named = [(text, m) for text in sources.values() for m in re.findall(r"_op\(\s*(\w+)\(", text)]
    assert len(named) == sum(text.count("torch.library.") for text in sources.values()) == 1
    for text, prefix in named:
        assert prefix == "add_op_namespace_prefix" and f"\nfrom ._ops import {prefix}\n" in text


def test_a_builders_ops_module_is_used_and_the_package_loads_one_folder_down(staged, tmp_path):
    shutil.copytree(staged / "build/torch-universal", built := tmp_path / "built")
    (built / "_ops.py").write_text("def add_op_namespace_prefix(name): return f'_built::{name}'")
    program = """
import gdn_decode, torch
assert gdn_decode.decode_step.__module__.startswith("_gdn_decode_") and gdn_decode.layers
assert torch.ops._built.decode_step
"""
    run(sys.executable, "-c", program, cwd=built)


def test_the_card_is_the_readme_and_nothing_would_drop_the_build(staged):
    card = (staged / "README.md").read_text()
    assert card.startswith("---\nlibrary_name: kernels\nlicense: apache-2.0\n---\n")
    assert card.endswith((ROOT / "README.md").read_text())
    assert not [p for p in staged.rglob("*") if p.name in (".gitignore", "__pycache__")]


def test_staging_never_writes_over_anything(staged):
    assert "new or empty" in run(sys.executable, STAGE, staged, expect=2).output
    assert "elsewhere" in run(sys.executable, STAGE, ROOT / "docs/out", expect=2).output


def test_get_kernel_gives_a_working_function_beside_the_pip_copy(hub, tmp_path):
    program = f"""
import torch
from kernels import get_kernel
import gdn_decode
from support.numerics import *

kernel = get_kernel({REPO!r}, version=1, trust_remote_code=True)
assert kernel.__file__.startswith({hub["HF_HOME"]!r})
function = kernel.fused_recurrent_gated_delta_rule_packed_decode
for f in (function, torch.compile(function, fullgraph=True, backend="aot_eager")):
    assert_packed_is_right(Inputs(QWEN, DEVICE).packed(2), f)
gpu = kernel.launch.gpu_of(torch.device(DEVICE))
assert kernel.packed.schedules.PLAIN.schedules(QWEN.shape, gpu).at(1) == {tuple(TUNED)}
assert kernel.tuning.shipped() == gdn_decode.tuning.shipped()
"""
    gpu = gpu_of(torch.device(DEVICE)).name
    (tuned := tmp_path / "tuning.json").write_bytes(encode(table(gpu, QWEN.shape[:4], TUNED)))
    hub |= {"GDN_DECODE_TUNING": str(tuned)}
    path = f"{our_path()}:{ROOT}/tests"
    assert "digest" not in run(sys.executable, "-c", program, PYTHONPATH=path, **hub).output


def test_the_digest_catches_an_edited_build(staged, tmp_path):
    shutil.copytree(staged / "build", tmp_path / "build")
    (tmp_path / "build/torch-universal/schedule.py").write_text("")
    program = f"""
import kernels, pathlib, pytest
with pytest.raises(RuntimeError, match="schedule.py"):
    kernels.get_local_kernel(pathlib.Path({str(tmp_path)!r}))
"""
    run(sys.executable, "-c", program)


@pytest.mark.download
@pytest.mark.parametrize("local_dir", [True, False], ids=["--local-dir", "in the cache, as links"])
def test_hf_download_then_apply(hub, env, tmp_path, local_dir):
    options = ["--local-dir", tmp_path / "download"] if local_dir else []
    hf = Path(sys.executable).with_name("hf")
    run(hf, "download", REPO, "--repo-type", "kernel", *options, **hub)
    (script,) = tmp_path.rglob("apply_kernel.py")
    before = env.snapshot()
    run(sys.executable, "apply_kernel.py", "apply", "--python", env.python, cwd=script.parent)
    assert env.serve()["ours"]
    env.cli("revert", root=script.parent)
    assert env.snapshot() == before
