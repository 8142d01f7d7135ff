import io
import sys


class PatchError(Exception):
    """A problem that the user can act on. The message names the cause and the remedy."""


def print_any_text() -> None:
    """As stderr does: a path need not fit the terminal's encoding."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
