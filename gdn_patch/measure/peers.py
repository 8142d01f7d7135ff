"""The installed vLLM's own kernels, whether or not it is patched."""

import importlib
from typing import Any

from ..errors import PatchError
from ..hosts import rebind
from ..hosts.vllm import PACKED, VLLM
from ..install import locate
from ..install.verdict import judge


class Stock:
    def __init__(self, installed: locate.Installed):
        self.name = str(installed)
        self.verdict = judge(installed)
        self.packed = self._function("fla", PACKED)

    def _function(self, role: str, name: str) -> Any:
        module = self.verdict.row.modules[role]
        try:
            return rebind.stock_of(getattr(importlib.import_module(module), name))
        except (ImportError, AttributeError) as error:
            raise PatchError(
                f"Cannot load {name} from {self.name} ({error}). Mend that install, or run "
                "`bench` in an environment without it."
            ) from error


def installed_stock() -> Stock | None:
    installed = locate.this_process(VLLM).find_host()
    return Stock(installed) if installed else None
