"""Write the folder that is uploaded to the Hugging Face Hub: python scripts/stage_hub.py DIR"""

import argparse
import base64
import hashlib
import json
import shutil
import sys
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).absolute().parents[1]

# Loads on every backend; CPU torch would refuse a torch-cuda variant.
VARIANT = "build/torch-universal"

# All that a download needs to run `apply_kernel.py` or `pip install .`, and the card's links.
# No .gitignore: the Hub would apply it, and drop build/.
COPIED = (
    *("apply_kernel.py", "build.toml", "flake.nix", "pyproject.toml", "LICENSE"),
    *("CHANGELOG.md", "gdn_patch", "torch-ext", "benchmarks", "docs"),
)

# kernel-builder's builds have such a module too.
FORWARDER = '''\
"""For the releases of `kernels` that look for the package one folder down."""

import hashlib
import importlib.util
import sys
from pathlib import Path

_path = Path(__file__).absolute().parents[1] / "__init__.py"
_name = f"_gdn_decode_{hashlib.sha256(bytes(_path)).hexdigest()[:12]}"
if _name not in sys.modules:
    _spec = importlib.util.spec_from_file_location(_name, _path)
    sys.modules[_name] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[_name])
__all__ = sys.modules[_name].__all__
globals().update(item for item in vars(sys.modules[_name]).items() if item[0][0] != "_")
'''


def copy(source: Path, target: Path) -> None:
    if source.is_dir():
        litter = shutil.ignore_patterns("__pycache__", "*.egg-info", ".*")
        shutil.copytree(source, target, ignore=litter)
    else:
        shutil.copyfile(source, target)


def stage(folder: Path) -> None:
    general = tomllib.loads((ROOT / "build.toml").read_text("utf-8-sig"))["general"]
    package = general["name"].replace("-", "_")
    for name in COPIED:
        copy(ROOT / name, folder / name)
    front_matter = f"---\nlibrary_name: kernels\nlicense: {general['license'].lower()}\n---\n\n"
    readme = (ROOT / "README.md").read_text("utf-8-sig")
    (folder / "README.md").write_text(front_matter + readme, "utf-8")

    variant = folder / VARIANT
    copy(ROOT / "torch-ext" / package, variant)
    (variant / package).mkdir()
    (variant / package / "__init__.py").write_text(FORWARDER)
    hashes = {
        path.relative_to(variant).as_posix(): base64.b64encode(
            hashlib.sha256(path.read_bytes()).digest()
        ).decode()
        for path in sorted(variant.rglob("*"))
        if path.is_file()
    }
    metadata = {
        "name": general["name"],
        # The module's name once loaded: distinct per build, and from the pip package's.
        "id": f"_{package}_{hashlib.sha256(json.dumps(hashes).encode()).hexdigest()[:12]}",
        "version": general["version"],
        "license": general["license"],
        "python-depends": [],
        "backend": {"type": "cuda"},
        "digest": {"algorithm": "sha256", "files": hashes},
    }
    (variant / "metadata.json").write_text(json.dumps(metadata, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="DIR", type=Path, help="a new or empty folder")
    folder = parser.parse_args().folder
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        parser.error(f"{folder} already holds something. Name a new or empty folder.")
    if any(folder.resolve().is_relative_to((ROOT / name).resolve()) for name in COPIED):
        parser.error(f"{folder} lies inside a folder that is copied. Name one elsewhere.")
    folder.mkdir(parents=True, exist_ok=True)
    stage(folder)
    print(f"Staged {folder}. docs/hub.md has the commands that upload it.")


if __name__ == "__main__":
    main()
