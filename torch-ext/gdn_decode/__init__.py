"""Triton kernels for the decode step of Gated DeltaNet."""

from . import reference
from .layout import UnsupportedError
from .packed import fused_recurrent_gated_delta_rule_packed_decode

__all__ = ["UnsupportedError", "fused_recurrent_gated_delta_rule_packed_decode", "reference"]
