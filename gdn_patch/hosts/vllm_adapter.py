"""Our kernels, in the form in which vLLM calls them."""

import functools
import importlib
import logging
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

from . import KERNELS_PACKAGE, rebind
from .table import Row
from .vllm import PACKED, STATE_PREFETCH

kernels = importlib.import_module(KERNELS_PACKAGE)
log = logging.getLogger("vllm.gdn_decode")


@functools.cache
def _warn_once(reason: str) -> None:
    log.warning("gdn-decode leaves these calls to vLLM's own kernel: %s", reason)


def _packed(stock: Callable[..., Any], first_slot: int, prefetch: bool) -> Callable[..., Any]:
    def fused_recurrent_gated_delta_rule_packed_decode(
        mixed_qkv: Tensor,
        a: Tensor,
        b: Tensor,
        A_log: Tensor,
        dt_bias: Tensor,
        scale: float,
        initial_state: Tensor,
        out: Tensor,
        ssm_state_indices: Tensor,
        use_qk_l2norm_in_kernel: bool = False,
    ) -> tuple[Tensor, Tensor]:
        arguments = (
            *(mixed_qkv, a, b, A_log, dt_bias, scale, initial_state, out),
            *(ssm_state_indices, use_qk_l2norm_in_kernel),
        )
        try:
            return kernels.fused_recurrent_gated_delta_rule_packed_decode(
                *arguments, first_slot=first_slot, prefetch_state=prefetch
            )
        except kernels.UnsupportedError as error:  # raised before anything is written
            _warn_once(str(error))
            return stock(*arguments)

    return fused_recurrent_gated_delta_rule_packed_decode


def attach(role: str, namespace: dict[str, Any], row: Row, replacements: Collection[str]) -> None:
    """Rebind names in one of vLLM's modules, which has run to its end."""
    stock = rebind.stock_of(namespace[PACKED])
    if role == "fla":
        # Anyone may call this one, in any order, so it cannot promise what prefetching needs.
        rebind.everywhere(namespace, PACKED, _packed(stock, row.first_slot, prefetch=False))
    else:
        prefetch = STATE_PREFETCH.name in replacements
        rebind.here(namespace, PACKED, _packed(stock, row.first_slot, prefetch))
