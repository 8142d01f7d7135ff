"""Triton kernels for serving Gated DeltaNet."""

from . import _namespace, layers, reference  # noqa: F401 (`_namespace` comes first)
from .attention import paged_attention
from .decoder import ReplayDecoder
from .head import ScreenedHead
from .layout import UnsupportedError
from .linear import fused_linear
from .moe import moe_decode
from .moe.experts import Experts
from .packed import fused_recurrent_gated_delta_rule_packed_decode
from .prefill import prefill_step
from .recurrent import fused_recurrent_gated_delta_rule
from .replay import fused_recurrent_gated_delta_rule_replayssm
from .rings import deferred
from .rings.deferred import deferred_step
from .rings.fold import RingFolder
from .rings.verify import verify_tokens
from .step import decode_step
from .tokens import fused_sigmoid_gating_delta_rule_update

__all__ = [
    "Experts",
    "ReplayDecoder",
    "RingFolder",
    "ScreenedHead",
    "UnsupportedError",
    "decode_step",
    "deferred",
    "deferred_step",
    "fused_linear",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gated_delta_rule_packed_decode",
    "fused_recurrent_gated_delta_rule_replayssm",
    "fused_sigmoid_gating_delta_rule_update",
    "layers",
    "moe_decode",
    "paged_attention",
    "prefill_step",
    "reference",
    "verify_tokens",
]
