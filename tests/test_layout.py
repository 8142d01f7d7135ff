"""The rules of docs/maintaining.md on who may import, and know, what."""

import ast
import importlib.util
import re
import sys

import pytest

from gdn_patch.hosts import HOSTS
from gdn_patch.measure import ops
from gdn_patch.server import function_named
from support.envs import ROOT

KERNELS, PATCHER = ROOT / "torch-ext/gdn_decode", ROOT / "gdn_patch"


def imported(path, root):
    package = ".".join(path.relative_to(root.parent).parent.parts)
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("part", "forbidden"),
    [
        ("hosts", "install|server|measure|tune|cli|gdn_decode|torch"),
        ("install", "server|measure|tune|cli|gdn_decode|torch|vllm"),
        ("server", "install|measure|tune|cli|typer|kernels"),
        ("compare", "server|measure|tune|cli|gdn_decode|torch|vllm"),
        ("qualify", "compare|measure|tune|cli"),
        ("measure", "server|tune|cli"),
        ("tune", "server|cli"),
        ("server/core", r"server\.(vllm|sglang)|hosts|vllm"),
    ],
)
def test_imports_run_one_way(part, forbidden):
    names = {n for path in (PATCHER / part).rglob("*.py") for n in imported(path, PATCHER)}
    assert names and not [n for n in names if re.match(rf"(gdn_patch\.)?({forbidden})\b", n)]


def test_the_core_names_nothing_of_a_host_and_has_no_any():
    for path in (PATCHER / "server/core").glob("*.py"):
        assert not re.findall(r"(?i:vllm|sglang|replayssm)|\bAny\b", path.read_text()), path


def test_only_the_registry_patches_and_only_a_binding_knows_a_release():
    for path in (PATCHER / "server").rglob("*.py"):
        if "releases" not in path.parts:
            assert not re.findall(r"\.since\b|\.version\b", path.read_text()), path
        if path.name != "patching.py":
            assert not re.findall(r"setattr\((?!request)", path.read_text()), path


def test_each_function_that_a_feature_names_exists():
    for feature in (feature for host in HOSTS.values() for feature in host.features):
        entries = filter(None, [*feature.install.values(), feature.decide])
        assert all(callable(function_named(entry)) for entry in entries)


def test_the_kernels_need_only_torch_and_triton():
    names = {n.partition(".")[0] for path in KERNELS.rglob("*.py") for n in imported(path, KERNELS)}
    assert names - sys.stdlib_module_names == {"gdn_decode", "torch", "triton"}


def test_shared_code_imports_no_operation():
    paths = {KERNELS / f"{name}.py": KERNELS for name in ("launch", "layout", "schedule", "tuning")}
    paths |= dict.fromkeys([*PATCHER.glob("measure/*.py"), *PATCHER.glob("tune/*.py")], PATCHER)
    parts = {
        part for path, root in paths.items() for n in imported(path, root) for part in n.split(".")
    }
    assert not parts & {"delta_rule", "rings", *ops.NAMES}


def test_every_operation_has_its_record():
    assert {path.parent.name for path in KERNELS.rglob("schedules.py")} == set(ops.NAMES)
