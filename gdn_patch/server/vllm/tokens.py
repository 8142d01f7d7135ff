"""The many-token kernel, for the speculative and mixed batches that vLLM's own core takes."""

from types import ModuleType

import torch

from ...features import MIXED_BATCHES
from ...hosts.vllm.names import TOKENS
from ...own_kernels import Shape, kernels
from .. import patching
from ..checks.comparison import Draw, Results, slot_table
from ..patching import Function
from ..routing import Arguments, Batch, route

_MOST_TOKENS = 512  # of a made-up call


def _describe(call: Arguments) -> Batch:
    if (state := call["initial_state"]) is None:
        raise ValueError("there is no pool")
    (B, T, H, K), (_, _, HV, V) = call["k"].shape, call["v"].shape
    starts = call.get("cu_seqlens")
    requests = B if starts is None else starts.shape[0] - 1
    variant = kernels.tokens.schedules.variant_for(requests, B * T)
    return Batch(variant, Shape(H, HV, K, V, state.dtype), call["v"].device, requests * HV)


def _example(function: Function, call: Arguments, requests: int, draw: Draw) -> Results:
    """Each request has a token for each of its slots."""
    given, starts = call["ssm_state_indices"], call["cu_seqlens"]
    width = given.shape[1] if given.ndim == 2 else 1
    requests = min(requests, _MOST_TOKENS // width)
    table, live, slots = slot_table(given, requests, width)
    tokens = requests * width
    made = {name: draw.rows(call[name][0], tokens)[None] for name in "qkv"}
    made |= {name: draw.normal(call[name].dtype, tokens, made["v"].shape[2]) for name in "ab"}
    made["initial_state"] = draw.states(call["initial_state"], slots)
    made["ssm_state_indices"] = table if given.ndim == 2 else table[:, 0]
    made["cu_seqlens"] = torch.arange(0, tokens + 1, width).to(starts)
    if (accepted := call.get("num_accepted_tokens")) is not None:
        made["num_accepted_tokens"] = draw.integers(accepted, 1, width + 1, requests)
    out = function(**{**call, **made})[0].reshape(requests, width, -1)
    return {"the output": out[live].flatten(0, 1), "the state": made["initial_state"]}


def install(layer: ModuleType) -> None:
    """As the layer's module has it, so that we notice if a plugin replaced it only there."""
    hook = route(MIXED_BATCHES, getattr(kernels, TOKENS), _describe, _example)
    patching.replace_everywhere(layer, TOKENS, hook)
