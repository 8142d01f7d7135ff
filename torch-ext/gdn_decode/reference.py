"""The operations in plain PyTorch: their specification, and what CPU tensors run.

Arithmetic is in fp32, or in float64 when the state is. Inputs are not checked here.
"""

# ruff: noqa: F401
from .attention.reference import paged_attention
from .delta_rule.reference import join_halves, split_halves
from .head.reference import head_draft, head_topk
from .linear.reference import fused_linear
from .moe.reference import moe_decode
from .packed.reference import fused_recurrent_gated_delta_rule_packed_decode
from .prefill.reference import prefill_step
from .recurrent.reference import fused_recurrent_gated_delta_rule
from .replay.reference import fused_recurrent_gated_delta_rule_replayssm
from .rings.deferred.reference import deferred_step
from .rings.fold.reference import fold
from .rings.verify.reference import verify_tokens
from .step.reference import decode_step
from .tokens.reference import fused_sigmoid_gating_delta_rule_update
