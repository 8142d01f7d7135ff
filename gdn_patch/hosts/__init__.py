"""What to rebind in which host, and the code that does it in the server's process."""

from ..errors import PatchError
from .sglang import SGLANG
from .table import Host
from .vllm import VLLM

HOSTS = {host.package: host for host in (VLLM, SGLANG)}

# A patched server has both packages inside one private package, apart from any pip install.
KERNELS_PACKAGE = __name__.removesuffix("gdn_patch.hosts") + "gdn_decode"


def host_named(name: str) -> Host:
    if name not in HOSTS:
        raise PatchError(f"There is no host {name!r}. Choose from: {', '.join(HOSTS)}.")
    return HOSTS[name]
