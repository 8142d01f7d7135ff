"""The packed function, which vLLM and SGLang call alike."""

from types import ModuleType

from ..features import PACKED_DECODE
from ..hosts.vllm.names import PACKED
from ..own_kernels import Shape, kernels
from . import patching
from .routing import Arguments, Batch, route


def _describe(call: Arguments) -> Batch:
    (rows, width), state = call["mixed_qkv"].shape, call["initial_state"]
    _, HV, V, K = state.shape
    if min(HV, K) < 1:
        raise ValueError("there are no heads")
    shape = Shape((width - HV * V) // (2 * K), HV, K, V, state.dtype)
    return Batch(kernels.packed.schedules.PLAIN, shape, state.device, rows * HV)


def install(fla: ModuleType) -> None:
    hook = route(PACKED_DECODE, getattr(kernels, PACKED), _describe)
    patching.replace_everywhere(fla, PACKED, hook)
