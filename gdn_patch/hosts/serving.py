"""What the adapters share inside the server."""

import functools
import importlib
import logging
from typing import Any

import torch

from . import KERNELS_PACKAGE
from .rebind import Function

kernels = importlib.import_module(KERNELS_PACKAGE)
_log = logging.getLogger("vllm.gdn_decode")


@functools.cache
def say_once(text: str, level: int = logging.INFO) -> None:
    _log.log(level, "gdn-decode %s", text)


@functools.cache
def measured(device: torch.device, K: int, V: int) -> bool:
    """Whether our kernels are known to beat the host's for such heads on this GPU."""
    runs_triton = device.type == "cuda" or kernels.launch.INTERPRETED
    return runs_triton and kernels.schedule.has_figures(K, V, kernels.launch.gpu_of(device))


def stock_if_unsupported(ours: Function, stock: Function, **options: Any) -> Function:
    def call(*arguments: Any, **named: Any) -> Any:
        try:
            return ours(*arguments, **named, **options)
        except ValueError as error:  # raised before anything is written
            say_once(f"leaves these calls to vLLM's own kernel: {error}", logging.WARNING)
            return stock(*arguments, **named)

    return call
