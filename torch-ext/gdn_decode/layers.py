"""For `kernels.kernelize` and transformers' `KernelConfig`. Only a layer's `forward` is taken."""

from typing import Any

from torch import Tensor, nn

from . import recurrent
from .layout import UnsupportedError


class fused_recurrent_gated_delta_rule(nn.Module):
    """Named after the function of Qwen3.5 and Qwen3-Next that it replaces."""

    has_backward = False
    can_torch_compile = True

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        starts = kwargs.get("cu_seqlens")
        if starts is not None and len(starts) > len(query) + 1:
            raise UnsupportedError(
                "`cu_seqlens`: expected one sequence in each row of the batch, got "
                f"{len(starts) - 1} in {len(query)}. Pad the batch instead of packing it."
            )
        return recurrent.fused_recurrent_gated_delta_rule(
            query, key, value, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel
        )
