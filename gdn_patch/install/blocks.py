"""File mode's marked block: appending it to a module's bytes, and cutting it out again."""

import re
from pathlib import Path

from ..errors import PatchError
from ..hosts.table import Host
from . import guard

# Every release finds any release's block by these two markers.
_BEGIN, _END = "# >>> gdn-decode", "# <<< gdn-decode"
_BLOCK = re.compile(
    rf"(\r?\n)?^{_BEGIN}(?:(?!^{_BEGIN}).)*?^{_END}[^\n]*\n?".encode(), re.DOTALL | re.MULTILINE
)


def _blocks_in(source: bytes) -> list[re.Match[bytes]]:
    """The pattern is slow, so it starts at the line end before the first marker."""
    first = source.find(_BEGIN.encode())
    return [] if first < 0 else list(_BLOCK.finditer(source, max(first - 2, 0)))


def without(source: bytes, path: Path, host: Host) -> bytes:
    rest = source
    for block in reversed(_blocks_in(source)):
        before, after = source[: block.start()], source[block.end() :]
        # The line end that leads the block stays only where two lines would run together.
        kept = (block[1] or b"") if after and not before.endswith(b"\n") else b""
        rest = before + kept + rest[block.end() :]
    if any(trace.encode() in rest for trace in (_BEGIN, _END, f'"{host.private_package}"')):
        raise PatchError(
            f"A marker line of gdn-decode's block in {path} is gone, so it is unclear which "
            f"lines are ours. Delete the block by hand ({host.private_package}/backups has the "
            f"file as it was), or reinstall {host.title}. Then run this again."
        )
    return rest


def with_block(source: bytes, path: Path, host: Host) -> bytes:
    original = without(source, path, host)
    line_end = "\r\n" if original.partition(b"\n")[0].endswith(b"\r") else "\n"
    text = (
        f"\n{_BEGIN} block, format {guard.FORMAT}. `revert` deletes all down to the end marker.\n"
        f"{guard.code(host, with_namespace=True)}{_END}\n"
    )
    block = text.replace("\n", line_end).encode()
    if [found[0] for found in _blocks_in(source)] == [block]:
        return source  # others' lines may follow it: keep the order
    return original + block
