import shutil
import sys

import pytest

from support.envs import ROOT, run


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """As pip builds it for `pip install git+URL`, from a repository of today's sources."""
    source, folder = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("wheel")
    for name in ("gdn_patch", "torch-ext"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "test"]):
        run("git", *arguments, cwd=source)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, f"git+{source.as_uri()}")
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="session")
def staged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub") / "staged"
    run(sys.executable, ROOT / "scripts/stage_hub.py", folder)
    return folder
