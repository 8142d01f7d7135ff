"""The gated norm, which the layer runs right after its core, and our kernels may run instead."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ...features import FUSED_NORM
from ...hosts.vllm import names
from .. import plugins
from ..core.views import Activations, Norm
from ..routing import why_invariance_forbids
from ..states import STATES

_NORM = "_fused_gdn_gated_rms_norm"  # the layer's attribute
_UNCOVERED = "this vLLM's is not covered"


def why_it_stays(layer: Any) -> str | None:
    try:
        return _why_it_stays(layer) if STATES.has(FUSED_NORM) else _UNCOVERED
    except AttributeError:  # in unreviewed code
        return _UNCOVERED


def _why_it_stays(layer: Any) -> str | None:
    model: Any = sys.modules.get(STATES.row.modules["model"])
    if (
        not model
        or getattr(layer, _NORM) is not getattr(model, names.NORM_AND_QUANT)
        or layer.gqa_interleaved_layout
        or layer.enable_fused_gdn_spec_decode
        or layer.vllm_config.compilation_config.mode
    ):
        return "vLLM compiles it, or runs it inside its own operator"
    if model.get_input_quant_key(layer.out_proj) == model.kFp8StaticTensorSym:
        return "vLLM fuses it with FP8 quantisation"
    if not layer.norm.norm_before_gate or layer.norm.activation not in ("silu", "sigmoid"):
        return "its gate is of another kind"
    around = plugins.methods(layer, "forward", "forward_cuda", names.CORE, names.DECODE)
    norms = {name: getattr(model, name) for name in (names.NORM_AND_QUANT, names.NORM)}
    if plugins.changed(FUSED_NORM, around | norms):
        return "other code would see the core's output, or has its own norm"
    return why_invariance_forbids()


def arguments(layer: Any, x: Activations) -> Norm:
    """In the projection's output, z lies right after qkv."""
    qkv, out = x.qkv, x.out
    z_offset = int(qkv.storage_offset()) + qkv.shape[1]
    return {
        "z": qkv.as_strided(out.shape, (qkv.stride(0), out.shape[2], 1), z_offset),
        "norm_weight": layer.norm.weight,
        "norm_eps": layer.norm.eps,
        "gate": layer.norm.activation,
    }


def skip_next(layer: Any) -> None:
    attributes = vars(layer)
    stock = attributes[_NORM]

    def already_normed(*, out: Tensor, **_: Any) -> Tensor:
        attributes[_NORM] = stock
        return out

    attributes[_NORM] = already_normed


@contextlib.contextmanager
def restored(layer: Any) -> Iterator[None]:
    """Unreviewed code may never call the norm that `skip_next` has replaced."""
    stock = vars(layer)[_NORM]
    try:
        yield
    finally:
        vars(layer)[_NORM] = stock
