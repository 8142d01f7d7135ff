"""Puts gdn-decode's kernels into a host, on disk or for the current process."""

from .errors import PatchError

__version__ = "0.2.0"
__all__ = ["PatchError", "patch", "unpatch"]

# A patched server has both packages inside one private package, apart from any pip install.
KERNELS_PACKAGE = __name__.removesuffix("gdn_patch") + "gdn_decode"


def patch(host: str = "vllm", *, force: bool = False, half_reads: bool = False) -> list[str]:
    """Patch the host in this process, and return the names of the replacements.

    Call it before the engine is built. Spawned workers do not inherit it. Raises PatchError if
    nothing can be replaced. `force` and `half_reads` are `apply`'s flags.
    """
    from . import startup

    return startup.patch(host, force, half_reads)


def unpatch() -> None:
    """Give this process the host's own functions back, whichever way it was patched."""
    from . import startup

    startup.unpatch()
