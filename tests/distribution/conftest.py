import shutil
import sys

import pytest

from support.envs import ROOT, run


@pytest.fixture(scope="session")
def source_copy(tmp_path_factory):
    """Building leaves litter beside the sources, so it happens in a copy."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("gdn_patch", "torch-ext"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="session")
def wheel(source_copy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "uv", "build", "--wheel", "--out-dir", folder, source_copy)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="session")
def staged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub") / "staged"
    run(sys.executable, ROOT / "scripts/stage_hub.py", folder)
    return folder
