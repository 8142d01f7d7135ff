"""The packed function, which vLLM and SGLang call alike."""

from functools import partial
from typing import Any

from torch import Tensor

from ..hosts.table import Host, Row
from ..hosts.vllm import PACKED
from . import rebind
from .rebind import Function
from .routing import Arguments, Batch, kernels, route
from .seam import Loaded


def shape_of(mixed_qkv: Tensor, state: Tensor) -> "kernels.delta_rule.schedule.Shape":
    _, HV, V, K = state.shape
    if min(HV, K) < 1:
        raise ValueError("there are no heads")
    H = (mixed_qkv.shape[1] - HV * V) // (2 * K)
    return kernels.delta_rule.schedule.Shape(H, HV, K, V, state.dtype)


def describe(variant: "kernels.schedule.Variant[Any, Any]", call: Arguments) -> Batch:
    mixed_qkv, state = call["mixed_qkv"], call["initial_state"]
    shape = shape_of(mixed_qkv, state)
    return Batch(variant, shape, state.device, mixed_qkv.shape[0] * shape.HV)


def routed(host: Host, row: Row, stock: Function, prefetch: bool = False) -> Function:
    ours, variants = (
        kernels.fused_recurrent_gated_delta_rule_packed_decode,
        kernels.packed.schedules,
    )
    described = partial(describe, variants.PREFETCH if prefetch else variants.PLAIN)
    options: dict[str, Any] = {"first_slot": row.first_slot, "prefetch_state": prefetch}
    return route(host, host.replacements[0], ours, described, stock, **options)


def attach(fla: Loaded) -> None:
    """Anyone may call this one, in any order, so it cannot promise what prefetching needs."""
    rebind.everywhere(fla.namespace, PACKED, partial(routed, fla.host, fla.row))
