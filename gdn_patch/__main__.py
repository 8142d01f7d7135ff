"""Starts the command line, or says what it lacks."""

import shlex
import sys
from importlib.util import find_spec


def main() -> None:
    if missing := [name for name in ("typer", "rich", "packaging") if not find_spec(name)]:
        install = shlex.join([sys.executable, "-m", "pip", "install", *missing])
        sys.exit(
            f"gdn-decode's command line needs {', '.join(missing)}, which this Python lacks. "
            "Run it with the server's Python.\n"
            f"If this is that Python, run:\n  {install}\n"
            "Or, to install nothing here, run gdn-decode in another environment and add:\n"
            f"  --python {shlex.quote(sys.executable)}"
        )
    from .cli import app

    app()


if __name__ == "__main__":
    main()
