"""The many-token kernel, for the speculative and mixed batches that vLLM's own core takes."""

from types import ModuleType

from ...features import MIXED_BATCHES
from ...hosts.vllm.names import TOKENS
from ...own_kernels import Shape, kernels
from .. import patching
from ..routing import Arguments, Batch, route


def _describe(call: Arguments) -> Batch:
    if (state := call["initial_state"]) is None:
        raise ValueError("there is no pool")
    (B, T, H, K), (_, _, HV, V) = call["k"].shape, call["v"].shape
    starts = call.get("cu_seqlens")
    requests = B if starts is None else starts.shape[0] - 1
    variant = kernels.tokens.schedules.variant_for(requests, B * T)
    return Batch(variant, Shape(H, HV, K, V, state.dtype), call["v"].device, requests * HV)


def install(layer: ModuleType) -> None:
    """As the layer's module has it, so that we notice if a plugin replaced it only there."""
    hook = route(MIXED_BATCHES, getattr(kernels, TOKENS), _describe)
    patching.replace_everywhere(layer, TOKENS, hook)
