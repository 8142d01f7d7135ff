"""Reads a vLLM expert layer's weights as `moe_decode` takes them, or says why it must not."""

from typing import Any, NamedTuple

import torch

from . import linear_layer
from .hosts.vllm import names
from .hosts.vllm.release import Release
from .linear_layer import UnreadableError, block_scale, require_class, require_off
from .own_kernels import kernels

_ACTIVATIONS = {"silu": "silu", "swigluoai": "swiglu_oai"}
# By backend. The others repack their weights, and some of them keep the shape.
_ORDERS = {
    "TRITON": "halves",
    "FLASHINFER_CUTLASS": "swapped",
    "FLASHINFER_CUTEDSL": "blocks_of_32",
}
# Attributes that are None, false or absent in a layer that computes just what we do, by owner
_RUNNER_MODES = (
    "shared_expert_gate",
    "routed_input_transform",
    "routed_output_transform",
    "enable_dbo",
)
_CONFIG_MODES = ("is_lora_enabled", "use_deferred_moe_finalize", "qat_activation_key")
_ROUTER_MODES = ("capture_fn", "eplb_state", "_routing_replay_out")
_EXPERTS_MODES = (
    *("expert_map", "routing_sink", "apply_router_weight_on_input"),
    *("swiglu_limit", "swiglu_alpha", "swiglu_beta"),
)


class Site(NamedTuple):
    """A kind of expert layer, and the host's kernels for it."""

    shape: "kernels.moe.schedules.Shape"
    rival: str


class Layer(NamedTuple):
    site: Site
    weights: dict[str, Any]  # arguments of `moe_decode`


def _require_plain(runner: Any) -> None:
    router, routed, parallel = (
        runner.router,
        runner.routed_experts,
        runner.moe_config.moe_parallel_config,
    )
    require_class(runner, "MoERunner")
    require_class(router, "FusedTopKRouter")
    require_class(routed, "RoutedExperts", "GptOssRoutedExperts")
    require_class(routed.quant_method, "UnquantizedFusedMoEMethod", "Fp8MoEMethod")
    if parallel.use_ep or max(parallel.dp_size, parallel.sp_size, parallel.pcp_size) > 1:
        raise UnreadableError("of the ways to split a layer, it serves only tensor parallelism")
    require_off(runner, _RUNNER_MODES)
    require_off(runner.moe_config, _CONFIG_MODES)
    require_off(router, _ROUTER_MODES)
    require_off(routed, _EXPERTS_MODES)
    require_off(routed.w13_weight, ("_vllm_is_uva_offloaded",))
    require_off(
        getattr(routed.quant_method.moe_kernel, "fused_experts", None), ("post_gemm2_hook",)
    )
    if not (
        router.renormalize
        and router.scoring_func == "softmax"
        and routed.routed_scaling_factor == 1
    ):
        raise UnreadableError("it routes only by a softmax over the top logits")
    if routed.activation.value not in _ACTIVATIONS:
        raise UnreadableError(f"it lacks the activation {routed.activation.value}")


def _routed(routed: Any) -> tuple["kernels.Experts", str]:
    """And their backend."""
    method = routed.quant_method
    is_fp8 = hasattr(method, "fp8_backend")
    backend = (method.fp8_backend if is_fp8 else method.unquantized_backend).name
    biases = [getattr(routed, name, None) for name in ("w13_bias", "w2_bias")]
    alternates = routed.activation.value == "swigluoai"
    only_triton = is_fp8 or alternates or biases[0] is not None
    if backend not in (("TRITON",) if only_triton else _ORDERS):
        raise UnreadableError(f"it does not read these weights as the {backend} backend keeps them")
    of_scales = "w13_weight_scale_inv", "w2_weight_scale_inv"
    scales = [block_scale(method, routed, name) if is_fp8 else None for name in of_scales]
    order = "alternating" if alternates else _ORDERS[backend]
    fields: list[Any] = [routed.w13_weight, routed.w2_weight, *scales, *biases, order]
    return kernels.Experts(*fields), backend


def _gate(layer: Any) -> torch.Tensor | None:
    if layer is None:
        return None
    require_class(layer.quant_method, "UnquantizedLinearMethod")
    return linear_layer.read(layer)["weight"]


def _shared(mlp: Any, fp8_linears: tuple[str, ...]) -> dict[str, Any]:
    require_class(mlp, *names.SHARED_EXPERTS)
    if mlp.down_proj.reduce_results:
        raise UnreadableError("it does not serve a shared expert that sums over ranks by itself")
    w13, w13_scale = linear_layer.read(mlp.gate_up_proj, fp8_linears).values()
    w2, w2_scale = linear_layer.read(mlp.down_proj, fp8_linears).values()
    experts = kernels.Experts(w13, w2, w13_scale, w2_scale)
    return {"shared": experts, "shared_gate": _gate(mlp.expert_gate)}


def read(runner: Any, release: Release, is_compared: bool = False) -> Layer:
    """Not to be kept: vLLM may reload the weights, or start to record the routing.

    A comparison with stock shows how FP8 weights lie, so then their kernel may have any name.
    """
    _require_plain(runner)
    experts, backend = _routed(runner.routed_experts)
    weights = {
        "experts": experts,
        "top_k": runner.router.top_k,
        "router_weight": _gate(runner.gate),
        "activation": _ACTIVATIONS[runner.routed_experts.activation.value],
    }
    shared_inner = 0
    if runner._shared_experts is not None:
        weights |= _shared(
            runner._shared_experts._layer, () if is_compared else release.fp8_linears
        )
        shared_inner = weights["shared"].w2.shape[1]
        if weights["activation"] != "silu":
            raise UnreadableError("it gives the shared expert the routed ones' activation")
    E, C, inner = experts.w2.shape
    if E > kernels.moe.call.MOST_EXPERTS or weights["top_k"] > kernels.moe.call.MOST_CHOSEN:
        raise UnreadableError("the layer has too many experts")
    shape = kernels.moe.schedules.Shape(
        E, weights["top_k"], C, inner, shared_inner, experts.w2.dtype
    )
    return Layer(Site(shape, names.moe_rival(backend)), weights)
