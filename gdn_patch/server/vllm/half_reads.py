"""Whether deferred writes read only the high half of each checkpoint. That is never the default."""

from typing import Any

from ... import settings
from ...board import Verdict
from ...hosts import vllm
from ..routing import kernels
from ..seam import Loaded

UNASKED = Verdict("off", "they round more", f"on: {settings.HALF_READS}=1")


def _fit(layer: Any) -> bool:
    found = layer.model_config.dtype, layer.get_state_dtype()[1], layer.head_k_dim
    return found == kernels.delta_rule.layout.HALF_READS_NEEDS


def run_if_deferring(layer: Any, loaded: Loaded) -> bool:
    return vllm.HALF_READS.name in loaded.accepted and _fit(layer)


def verdict(layer: Any, loaded: Loaded, deferring: Verdict) -> Verdict:
    if vllm.HALF_READS.name not in loaded.accepted:
        return UNASKED
    how = f"off: {settings.HALF_READS}=0"
    if not _fit(layer):
        why = "they need a bfloat16 model with a float32 state and keys of 128"
        return Verdict("off", why, warns=True)
    if deferring.state == "off":
        return Verdict("off", "they need deferred writes", warns=True)
    return Verdict("on", "you asked for them", how) if deferring.is_on else deferring
