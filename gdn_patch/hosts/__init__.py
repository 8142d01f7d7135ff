"""Data alone: for each host and release, where things are and what we rely on."""

from ..errors import PatchError
from .sglang import SGLANG
from .table import Host
from .vllm import VLLM

HOSTS = {host.package: host for host in (VLLM, SGLANG)}


def host_named(name: str) -> Host:
    if name not in HOSTS:
        raise PatchError(f"There is no host {name!r}. Choose from: {', '.join(HOSTS)}.")
    return HOSTS[name]
