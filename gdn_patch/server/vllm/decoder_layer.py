"""Qwen3.5's decoder layer, with our projections in place of vLLM's norms, linears and activation.

Layers hand on their residual stream as two terms, and ours keeps to that. Between a mixer's two
projections (the GDN core, or attention) vLLM's own code runs.
"""

import functools
import importlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import linear_layer
from ...hosts.vllm import names
from ...linear_layer import UnreadableError, require_class, require_off
from ...own_kernels import kernels
from .. import plugins
from .layer import view_of

Matrix = dict[str, Any]  # arguments of `fused_linear`
Mix = Callable[[Tensor, Tensor | None], Tensor]  # from the input projections to the output's input


class Overlay:
    """An object with some attributes replaced, as the `self` of one of its own methods."""

    def __init__(self, beneath: Any, **replaced: Any):
        vars(self).update(replaced, _beneath=beneath)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._beneath, name)


class Parts(NamedTuple):
    """Not to be kept: vLLM may reload the weights."""

    mixer: Any
    inward: Matrix
    gates: Tensor | None  # the small projection of a GDN layer
    outward: Matrix
    mlp: tuple[Matrix, ...]  # gate and up, then down. Empty for experts.
    rival: str
    is_split: bool  # over ranks
    sums_ranks: bool  # else the next norm does
    is_batched: bool = False  # in this step

    def project(self, matrix: Matrix, x: Tensor, **fused: Any) -> Tensor:
        options: Matrix = matrix | fused | {"prefetch_weights": True, "batched": self.is_batched}
        return kernels.fused_linear(x, **options)


def linears_of(mixer: Any) -> tuple[Any, Any, Any]:
    """The input projection, the small one or None, and the output projection."""
    if hasattr(mixer, names.DECODE):
        return mixer.in_proj_qkvz, mixer.in_proj_ba, mixer.out_proj
    return mixer.qkv_proj, None, mixer.o_proj


def require_untouched(module: Any, *methods: str) -> None:
    everywhere: Any = torch.nn.modules.module
    hooks = everywhere._global_forward_hooks, everywhere._global_forward_pre_hooks
    if any((*hooks, module._forward_hooks, module._forward_pre_hooks)):
        raise UnreadableError(f"a {type(module).__name__} has a hook")
    relied_on = plugins.methods(module, "forward", *methods)
    relied_on |= plugins.methods(getattr(module, "quant_method", None), "apply")
    if name := plugins.first_replaced(relied_on):
        raise UnreadableError(f"other code has replaced {name} of a {type(module).__name__}")


def read(layer: Any, fp8_kernels: tuple[str, ...]) -> Parts:
    def matrix(linear: Any) -> Matrix:
        found = linear_layer.read(linear, fp8_kernels)
        require_untouched(linear)
        return found

    require_class(layer, names.DECODER_LAYER, names.NEXT_LAYER)
    require_off(layer, ("layer_scale", "use_attn_reduce_scatter_for_moe"))
    for norm in (layer.input_layernorm, layer.post_attention_layernorm):
        require_class(norm, names.RMS_NORM, names.NEXT_NORM)
        require_untouched(norm, "forward_fused")
    require_class(mixer := layer.linear_attn if hasattr(layer, "linear_attn") else layer.self_attn)
    require_untouched(mixer, "forward_cuda")
    inward, small, outward = linears_of(mixer)
    gates, gates_scale = matrix(small).values() if small else (None, None)
    if gates_scale is not None:
        raise UnreadableError("it does not read a quantised in_proj_ba")
    mlp: tuple[Matrix, ...] = ()
    if not hasattr(layer.mlp, "experts"):
        require_class(layer.mlp, *names.SHARED_EXPERTS)
        require_class(layer.mlp.act_fn, "SiluAndMul")
        require_off(layer.mlp, ("expert_gate",))
        require_untouched(layer.mlp)
        require_untouched(layer.mlp.act_fn, "forward_cuda")
        mlp = matrix(layer.mlp.gate_up_proj), matrix(layer.mlp.down_proj)
    matrices = matrix(inward), gates, matrix(outward), mlp
    ranks = outward.tp_size > 1, outward.tp_size > 1 and outward.reduce_results
    return Parts(mixer, *matrices, linear_layer.rival_of(inward), *ranks)


def between_projections(
    mixer: Any, positions: Tensor, projected: Tensor, gates: Tensor | None, **replaced: Any
) -> Tensor:
    """Runs the mixer with stand-ins for its linears.

    What it gets from them for an input and an output is no tensor, so that any other use fails.
    """
    given = SimpleNamespace(
        size=lambda axis: [len(projected)][axis], dtype=projected.dtype, device=projected.device
    )

    def giving(result: Tensor | None) -> Callable[[object], tuple[Tensor | None, None]]:
        def linear(x: object) -> tuple[Tensor | None, None]:
            if x is not given:
                raise TypeError("the mixer projects something other than its input")
            return result, None

        return linear

    def keep(x: Tensor) -> tuple[SimpleNamespace, None]:
        return SimpleNamespace(kept=x), None

    if gates is None:
        overlay = Overlay(mixer, qkv_proj=giving(projected), o_proj=keep, **replaced)
        return type(mixer).forward(overlay, positions=positions, hidden_states=given).kept
    linears = {"in_proj_qkvz": giving(projected), "in_proj_ba": giving(gates), "out_proj": keep}
    overlay = Overlay(mixer, _ba_stream=None, **linears, **replaced)
    core = view_of(mixer).core
    core.follows_our_projection = True
    try:
        return type(mixer).forward_cuda(overlay, given).kept
    finally:
        core.follows_our_projection = False


def _norm(module: Any) -> dict[str, Any]:
    return {"norm_weight": module.weight, "norm_eps": module.variance_epsilon}


def _mixed(parts: Parts, mix: Mix, x: Tensor, **fused: Any) -> Tensor:
    gates = None if parts.gates is None else x.new_empty(len(x), len(parts.gates))
    projected = parts.project(parts.inward, x, side_weight=parts.gates, side_out=gates, **fused)
    return mix(projected, gates)


def _through_mlp(parts: Parts, x: Tensor, **fused: Any) -> Tensor:
    gate_up, down = parts.mlp
    return parts.project(down, parts.project(gate_up, x, activation="silu_mul", **fused))


@functools.cache
def _zeros(columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(kernels.linear.call.MOST_BATCHED, columns, dtype=dtype, device=device)


def _run_split(
    layer: Any, parts: Parts, mix: Mix, hidden: Tensor, residual: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The norms stay vLLM's, as it fuses them with the sum over ranks."""

    def summed(x: Tensor) -> Tensor:
        ranks: Any = importlib.import_module("vllm.distributed")
        return ranks.tensor_model_parallel_all_reduce(x) if parts.sums_ranks else x

    _, x, stream = layer.input_layernorm.forward_fused(hidden, residual, None)
    hidden = summed(parts.project(parts.outward, _mixed(parts, mix, x)))
    _, x, stream = layer.post_attention_layernorm.forward_fused(hidden, stream, None)
    return summed(_through_mlp(parts, x)) if parts.mlp else layer.mlp(x), stream


def run(
    layer: Any, parts: Parts, mix: Mix, hidden: Tensor, residual: Tensor | None
) -> tuple[Tensor, Tensor]:
    if parts.is_split:
        return _run_split(layer, parts, mix, hidden, residual)
    if residual is None:  # so that the first layer needs no kernels of its own
        residual = _zeros(hidden.shape[1], hidden.dtype, hidden.device)[: len(hidden)]
    mixed = _mixed(parts, mix, hidden, x_addend=residual, **_norm(layer.input_layernorm))
    stream = parts.project(parts.outward, mixed, residual=hidden, residual_addend=residual)
    if parts.mlp:
        return _through_mlp(parts, stream, **_norm(layer.post_attention_layernorm)), stream
    return layer.mlp(layer.post_attention_layernorm(stream)), stream


def compile_for(layer: Any, parts: Parts, like: Tensor) -> None:
    """Launches all our kernels on one made-up token. No cache and no other rank sees it."""
    x, core = like.new_zeros(1, like.shape[1]), like.new_zeros(1, parts.outward["weight"].shape[1])
    alone = Overlay(layer, mlp=lambda x: x)
    if parts.is_split:
        no_norm = SimpleNamespace(forward_fused=lambda *_: (None, x, x))
        alone = Overlay(alone, input_layernorm=no_norm, post_attention_layernorm=no_norm)
    run(alone, parts._replace(sums_ranks=False), lambda *_: core, x, None)
    if parts.gates is not None:
        view_of(parts.mixer).core.expects_our_projection = True
