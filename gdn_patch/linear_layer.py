"""Reads a vLLM linear layer's weights as our kernels take them, or says why they must not."""

from collections.abc import Mapping
from typing import Any

import torch

from .hosts.vllm import VLLM, names
from .own_kernels import kernels

_LINEARS = (
    *("MergedColumnParallelLinear", "QKVParallelLinear", "RowParallelLinear"),
    *("ReplicatedLinear", "GateLinear"),
)


class UnreadableError(Exception):
    """Its text says why vLLM keeps the layer."""


def require_class(instance: object, *known: str) -> None:
    """A subclass, or a plugin's namesake, may compute anything. Without names, any of vLLM's."""
    kind = type(instance)
    if (known and kind.__name__ not in known) or not kind.__module__.startswith("vllm."):
        raise UnreadableError(f"it does not read a layer with a {kind.__name__}")


def require_off(owner: object, modes: tuple[str, ...]) -> None:
    for name in modes:
        if (value := getattr(owner, name, None)) is not None and value is not False:
            raise UnreadableError(f"it does not serve a layer with {name}")


def block_scale(method: Any, owner: Any, name: str) -> torch.Tensor:
    if not method.block_quant or getattr(owner, name).dtype != torch.float32:
        raise UnreadableError("it reads FP8 only with fp32 block scales")
    return getattr(owner, name)


def read(layer: Any, fp8_kernels: tuple[str, ...] = ()) -> dict[str, Any]:
    """As arguments of `fused_linear`."""
    require_class(layer, *_LINEARS)
    require_class(layer.quant_method, "UnquantizedLinearMethod", "Fp8LinearMethod")
    require_off(layer, ("bias", "out_dtype", "gather_output"))
    require_off(layer.weight, ("_vllm_is_uva_offloaded",))
    if not hasattr(layer.quant_method, "fp8_linear"):
        return {"weight": layer.weight, "weight_scale": None}
    require_class(layer.quant_method.fp8_linear, *fp8_kernels)
    scale = block_scale(layer.quant_method, layer, "weight_scale_inv")
    return {"weight": layer.weight, "weight_scale": scale}


def rival_of(layer: Any) -> str:
    """Its kernel's name in a tuning table."""
    kernel = getattr(layer.quant_method, "fp8_linear", None)
    return VLLM.package if kernel is None else f"vLLM's {type(kernel).__name__}"


def shape_of(model: Mapping[str, Any], ranks: int) -> "kernels.linear.schedules.Shape | str":
    """Or why there is none. `model` has the fields of a `measure.checkpoint.Checkpoint`."""
    sizes, is_fp8 = model["sizes"], model["weights"] == "block FP8"
    inner = 0 if sizes.get(names.EXPERT_SIZES[0]) else sizes.get(names.MLP_SIZE)
    given = [*map(sizes.get, names.GDN_SIZES), inner]
    if model["model_type"] not in names.SERVED_MODELS or {*map(type, given)} != {int}:
        return "they are for Qwen3.5 and Qwen3-Next"
    if model["weights"] == "otherwise quantised" or model["dtype"] == "float32":
        return "they read only 16-bit weights, and FP8 with block scales"
    H, HV, K, V, C = (sizes[name] for name in names.GDN_SIZES)
    wide, core, inner = (size // ranks for size in (2 * (H * K + HV * V), HV * V, inner))
    if is_fp8 and any(size % kernels.linear.call.BLOCK for size in (C, core, inner)):
        return "they read FP8 only in whole blocks"
    weights = torch.float8_e4m3fn if is_fp8 else getattr(torch, model["dtype"])
    return kernels.linear.schedules.Shape(C, wide, core, inner, ranks, weights)
