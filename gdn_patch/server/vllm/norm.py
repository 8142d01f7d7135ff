"""Lets a kernel of ours run the layer's gated norm, in place of vLLM's launch after the core."""

import sys
from typing import Any

from torch import Tensor

from ...hosts import vllm
from ...hosts.table import Row
from .. import plugins
from ..routing import wants_invariance
from ..seam import Loaded
from .layer import methods

_NORM = "_fused_gdn_gated_rms_norm"  # the layer's attribute


def why_not(layer: Any, row: Row, covered: bool) -> str | None:
    if not covered:
        return "this vLLM's is not covered"
    model: Any = sys.modules.get(row.modules["model"])
    if (
        not model
        or getattr(layer, _NORM) is not getattr(model, vllm.NORM_AND_QUANT)
        or layer.gqa_interleaved_layout
        or layer.enable_fused_gdn_spec_decode
        or layer.vllm_config.compilation_config.mode
    ):
        return "vLLM compiles it, or runs it inside its own operator"
    if model.get_input_quant_key(layer.out_proj) == model.kFp8StaticTensorSym:
        return "vLLM fuses it with FP8 quantisation"
    if not layer.norm.norm_before_gate or layer.norm.activation not in ("silu", "sigmoid"):
        return "its gate is of another kind"
    around = methods(layer, "forward", "forward_cuda", vllm.CORE, vllm.DECODE)
    norms = {name: getattr(model, name) for name in (vllm.NORM_AND_QUANT, vllm.NORM)}
    if plugins.changed(vllm.VLLM, vllm.FUSED_NORM, around | norms):
        return "other code would see the core's output, or has its own norm"
    return None


def skip_next(layer: Any) -> None:
    attributes = vars(layer)
    stock = attributes[_NORM]

    def already_normed(*, out: Tensor, **_: Any) -> Tensor:
        attributes[_NORM] = stock
        return out

    attributes[_NORM] = already_normed


def in_piecewise_graph(context: Any) -> bool:
    """There the core runs afresh at each replay, but the norm comes from the graph."""
    return context.cudagraph_runtime_mode.name == "PIECEWISE"


class Choice:
    """For a core that serves every batch size. It is made once the model is loaded."""

    def __init__(self, loaded: Loaded):
        self.row, self.covered = loaded.row, vllm.FUSED_NORM.name in loaded.accepted
        self.layers: dict[str, bool] = {}

    def is_ours(self, layer: Any, context: Any) -> bool:
        if layer.prefix not in self.layers:
            hindered = why_not(layer, self.row, self.covered) or wants_invariance(vllm.VLLM)
            self.layers[layer.prefix] = not hindered
        return self.layers[layer.prefix] and not in_piecewise_graph(context)


def arguments_for_a_trial(layer: Any, out: Tensor) -> dict[str, Any]:
    return {"z": out.clone(), "norm_weight": layer.norm.weight}


def arguments(layer: Any, qkv: Tensor, out: Tensor) -> dict[str, Any]:
    z_offset = int(qkv.storage_offset()) + qkv.shape[1]
    return {
        "z": qkv.as_strided(out.shape, (qkv.stride(0), out.shape[2], 1), z_offset),
        "norm_weight": layer.norm.weight,
        "norm_eps": layer.norm.eps,
        "gate": layer.norm.activation,
    }
