"""The mixture of experts, in place of the method that runs a whole layer of them in vLLM."""

import importlib
from typing import Any

import torch
from torch import Tensor

from ...hosts import vllm
from .. import plugins, rebind
from ..fallback import or_stock, say_once
from ..rebind import Function
from ..routing import kernels
from ..seam import Loaded
from . import moe_choice, moe_layer
from .layer import methods
from .moe_choice import DECISION, NEVER, Decision
from .served import gdn_layers


def _bypassed(runner: Any) -> dict[str, Any]:
    routed = runner.routed_experts
    found = methods(runner.router, "select_experts", "_compute_routing")
    return found | methods(routed, "forward_modular") | methods(routed.quant_method, "apply")


def _past_the_operator(runner: Any, choose: Function) -> Function:
    """vLLM's torch operator must return the two parts, and adding them would be another launch."""
    operator = runner._forward_entry
    summed = or_stock(
        vllm.VLLM, vllm.MOE, lambda *given: choose(runner, *given[:3], apart=False), operator
    )
    return lambda *given: (operator if torch.compiler.is_compiling() else summed)(*given)


def _routed(loaded: Loaded, stock: Function) -> Function:
    def padding(tokens: int) -> Tensor | None:
        """vLLM keeps its mask up to date only where its own routers read it."""
        if not getattr(importlib.import_module("vllm.envs"), "VLLM_MOE_SKIP_PADDING", False):
            return None
        mask = loaded.namespace["get_forward_context"]().is_padding
        return mask[:tokens] if mask is not None and len(mask) >= tokens else None

    def run(layer: moe_layer.Layer, x: Tensor, logits: Tensor, apart: bool) -> Any:
        """This rank's sum, or its shared and its routed part. The caller adds up the ranks."""
        shared_out = x.new_empty(x.shape) if apart and "shared" in layer.weights else None
        out = kernels.moe_decode(
            x,
            **layer.weights,
            router_logits=logits if layer.weights["router_weight"] is None else None,
            shared_out=shared_out,
            is_padding=padding(len(x)),
        )
        return out if shared_out is None else (shared_out, out)

    def decide(runner: Any, x: Tensor, logits: Tensor) -> Decision:
        if not (x.is_cuda or kernels.launch.INTERPRETED):
            return NEVER._replace(why_not="it needs a GPU")
        layer = moe_layer.read(runner)
        batches = moe_choice.choose(layer.site, kernels.launch.gpu_of(x.device), bool(gdn_layers))
        if True in batches.values:
            if plugins.changed(vllm.VLLM, vllm.MOE, {vllm.MOE_FORWARD: stock} | _bypassed(runner)):
                return NEVER._replace(why_not="other code has replaced a part of these layers")
            say_once(
                vllm.VLLM, f"takes small batches of {layer.site.shape} from {layer.site.rival}"
            )
            for apart in (True, False):  # so that both are compiled in the warm-up
                run(layer, x[:1], logits[:1], apart)
            if runner.routed_scaling_factor == 1:
                runner._forward_entry = _past_the_operator(runner, choose)
        return Decision(batches, layer.site)

    def choose(
        runner: Any,
        hidden_states: Tensor,
        router_logits: Tensor,
        shared_experts_input: Tensor | None,
        input_ids: Tensor | None = None,
        *,
        apart: bool = True,
    ) -> Any:
        x, state = hidden_states, vars(runner)
        if torch.compiler.is_compiling() or not len(x):
            return NotImplemented
        try:
            if DECISION not in state:
                state[DECISION] = NEVER  # in case the next line raises
                state[DECISION] = decide(runner, x, router_logits)
            if not state[DECISION].batches.at(len(x)):
                return NotImplemented
            if shared_experts_input is not None and not shared_experts_input.is_set_to(x):
                return NotImplemented
            return run(moe_layer.read(runner), x, router_logits, apart)
        except moe_layer.UnreadableError as why:
            state[DECISION] = NEVER._replace(why_not=str(why))
            return NotImplemented

    return or_stock(vllm.VLLM, vllm.MOE, choose, stock)


def attach(runner: Loaded) -> None:
    owner = rebind.class_with(runner.namespace, vllm.MOE_FORWARD)
    rebind.method(runner.namespace, owner, vllm.MOE_FORWARD, lambda stock: _routed(runner, stock))
