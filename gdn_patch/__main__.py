"""Starts the command line, or says what it lacks."""

import shlex
import sys
from importlib.metadata import version
from importlib.util import find_spec

from .errors import print_any_text
from .install.locate import release_of


def main() -> None:
    if missing := [name for name in ("typer", "rich") if not find_spec(name)]:
        install = shlex.join([sys.executable, "-m", "pip", "install", *missing])
        sys.exit(
            f"gdn-decode's command line needs {', '.join(missing)}, which this Python lacks. "
            "Run it with the server's Python.\n"
            f"If this is that Python, run:\n  {install}\n"
            "Or, to install nothing here, run gdn-decode in another environment and add:\n"
            f"  --python {shlex.quote(sys.executable)}"
        )
    import typer

    if release_of(typer.__version__) < (0, 16) and release_of(version("click")) >= (8, 2):
        upgrade = shlex.join([sys.executable, "-m", "pip", "install", "typer>=0.16"])
        sys.exit(f"This Python's Typer misreads every flag with its Click. Run:\n  {upgrade}")
    print_any_text()
    from .cli import app

    app()


if __name__ == "__main__":
    main()
