"""The kernels that ours replace: an installed host's, patched or not, and FLA's."""

import importlib
import importlib.metadata
import importlib.util
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ..errors import PatchError
from ..hosts import rebind, vllm
from ..hosts.table import Host
from ..hosts.vllm import VLLM
from ..install import locate
from ..install.verdict import judge


class Stock:
    """A kernel that this release lacks is None."""

    def __init__(self, installed: locate.Installed, other: Path | None = None):
        self.name, self.host, self.version = str(installed), installed.host, installed.version
        self.modules = judge(installed).row.modules
        self.packed = self._function("fla", vllm.PACKED)
        self.conv = self._function("conv", vllm.CONV)
        self.tokens = self._function("tokens", vllm.TOKENS)
        self.norm = self._function("norm", vllm.NORM)
        self.replay = self._function("replay", vllm.REPLAY)
        self.other_name: str | None = None
        self.other_packed: Any = None
        if other:
            self.other_name, self.other_packed = self._other_release(other)

    def _function(self, role: str, name: str) -> Any:
        if role not in self.modules:
            return None
        try:
            return rebind.stock_of(getattr(importlib.import_module(self.modules[role]), name))
        except (ImportError, AttributeError) as error:
            raise PatchError(
                f"Cannot load {name} from {self.name} ({error}). Mend that install, or run "
                "this in an environment without it."
            ) from error

    @cached_property
    def cuda_tokens(self) -> Any:
        """The CUDA kernel for speculation, which includes the norm."""
        name = "fused_gdn_decode_post_conv_mtp"
        wrappers = importlib.import_module("vllm._custom_ops")
        return getattr(wrappers, name) if hasattr(torch.ops._C, name) else None

    def _other_release(self, site: Path) -> tuple[str, Any]:
        """Only its one file is run, inside the installed release's package."""
        paths = (VLLM.source_path(site / VLLM.package, row.modules["fla"]) for row in VLLM.rows)
        path = next(filter(Path.is_file, paths), None)
        found = list(importlib.metadata.distributions(name=VLLM.package, path=[str(site)]))
        spec = path and importlib.util.spec_from_file_location(f"{self.modules['fla']}_other", path)
        if not (found and spec and spec.loader):
            raise PatchError(
                f"--beside {site} holds no vLLM. Put one there with: "
                "pip install --no-deps --target DIR vllm==VERSION"
            )
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        if not hasattr(module, vllm.PACKED):
            raise PatchError(f"The vLLM in {site} has no packed kernel: use 0.18 or newer.")
        return f"{VLLM.title} {found[0].version}", rebind.stock_of(getattr(module, vllm.PACKED))


def fla_recurrent() -> Any:
    """flash-linear-attention's kernel, which transformers uses where it is installed."""
    if not importlib.util.find_spec("fla"):
        return None
    return importlib.import_module("fla.ops.gated_delta_rule").fused_recurrent_gated_delta_rule


def installed_stock(host: Host = VLLM, other: Path | None = None) -> Stock | None:
    if other and host is not VLLM:
        raise PatchError("--beside compares releases of vLLM. Leave out --beside or --host.")
    environment = locate.this_process(host)
    installed = environment.require_host() if other else environment.find_host()
    return Stock(installed, other) if installed else None
