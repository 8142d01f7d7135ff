"""The kernels that ours replace: an installed host's, patched or not."""

import importlib
import importlib.util
from pathlib import Path
from typing import Any

from .. import unpatch
from ..errors import PatchError
from ..hosts.table import Host
from ..hosts.vllm import VLLM, names
from ..install import locate
from ..install.compatibility import check_compatibility


class Stock:
    def __init__(self, installed: locate.Installed, other: Path | None = None):
        self.name, self.host, self.version = str(installed), installed.host, installed.version
        self.row: Any = check_compatibility(installed).row
        self.modules = self.row.modules
        unpatch()
        # For a calibration: which of its kernels the server runs for the operation at hand
        self.chosen: str | None = None
        self.other_name: str | None = None
        self.other_packed: Any = None
        if other:
            self.other_name, self.other_packed = self._other_release(other)

    def _other_release(self, site: Path) -> tuple[str, Any]:
        """Only its one file is run, inside the installed release's package."""
        paths = (VLLM.source_path(site / VLLM.package, row.modules["fla"]) for row in VLLM.rows)
        path = next(filter(Path.is_file, paths), None)
        found = locate.version_installed_in(site, VLLM.package)
        spec = path and importlib.util.spec_from_file_location(f"{self.modules['fla']}_other", path)
        if not (found and spec and spec.loader):
            raise PatchError(
                f"--beside {site} holds no vLLM. Put one there with: "
                "pip install --no-deps --target DIR vllm==VERSION"
            )
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        if not hasattr(module, names.PACKED):
            raise PatchError(f"The vLLM in {site} has no packed kernel: use 0.18 or newer.")
        return f"{VLLM.title} {found}", getattr(module, names.PACKED)


def stock_kernel(stock: Stock | None, role: str, name: str) -> Any:
    """None where there is no host, or its release lacks that module."""
    if not stock or role not in stock.modules:
        return None
    try:
        return getattr(importlib.import_module(stock.modules[role]), name)
    except (ImportError, AttributeError) as error:
        raise PatchError(
            f"Cannot load {name} from {stock.name} ({error}). Mend that install, or run "
            "this in an environment without it."
        ) from error


def installed_stock(host: Host = VLLM, other: Path | None = None) -> Stock | None:
    if other and host is not VLLM:
        raise PatchError("--beside compares releases of vLLM. Leave out --beside or --host.")
    environment = locate.this_process(host)
    installed = environment.require_host() if other else environment.find_host()
    return Stock(installed, other) if installed else None
