"""Other commits of this repository."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).absolute().parents[1]


def export(revision: str, folder: Path) -> None:
    """Write that commit's files into an existing folder."""
    archive = subprocess.check_output(["git", "archive", "--end-of-options", revision], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)


def head() -> str:
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    return subprocess.check_output(command, cwd=ROOT, text=True).strip()
