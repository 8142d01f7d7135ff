"""A language model's best tokens, without reading all of its head."""

import torch
from torch import Tensor

from ..schedule import size_for
from . import copies
from .call import Call, check_head, check_sizes, launcher
from .copies import Copy
from .schedules import TOKENS
from .scratch import scratch_for


class ScreenedHead:
    """Keeps `weight`, and builds a copy of half its bytes and one of a quarter.

    Args:
        weight: [vocabulary, C], bf16 or fp16. After changing it, call `refresh`.
        drafts: False leaves out the smaller copy, and so `draft`.
        most_tokens: of a call: 16, or 32, for which twice as many kernels are compiled.

    Raises:
        ValueError: here and in each call, for a shape, dtype, stride or device not supported.
    """

    def __init__(self, weight: Tensor, *, drafts: bool = True, most_tokens: int = 16):
        check_head(weight, most_tokens)
        self.weight, self.most_tokens = weight.detach(), most_tokens
        vocabulary, C = weight.shape
        self._columns = weight.new_zeros(3, copies.width_of(C), dtype=torch.float32)
        self._bytes = copies.empty_copy(weight, 8)
        self._nibbles = copies.empty_copy(weight, 4) if drafts else None
        self._scratch = {size: scratch_for(vocabulary, C, size) for size in TOKENS}
        self.refresh()

    def refresh(self) -> None:
        """Builds the copies again where they lie, so CUDA graphs stay valid."""
        copies.fill_columns(self._columns, self.weight)
        copies.fill_copies(self._bytes, self._nibbles, self._columns, self.weight)

    def topk(self, x: Tensor, k: int, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The k largest of x @ weight.T + bias, exactly, summed in fp32.

        The best comes first. Ties go to the lower id, and a NaN counts as the largest.

        Args:
            x: [B, C] of the weight's dtype, with B up to `most_tokens`.
            k: up to 64.
            bias: fp32 [B, vocabulary]. It may be -inf.

        Returns:
            The values as fp32 [B, k], and their ids as int64.
        """
        check_sizes(x, k, len(self.weight), self.most_tokens)
        values = self.weight.new_empty(x.shape[0], k, dtype=torch.float32)
        return values, self._best(self._bytes, x, k, bias, values)

    def draft(self, x: Tensor) -> Tensor:
        """Each token's best id, as int64 [B]. Now and then it gives a lesser one."""
        if self._nibbles is None:
            raise ValueError("`draft`: this head was built with drafts=False")
        check_sizes(x, 1, len(self.weight), self.most_tokens)
        return self._best(self._nibbles, x, 1, None, None)[:, 0]

    def _best(
        self, copy: Copy, x: Tensor, k: int, bias: Tensor | None, values: Tensor | None
    ) -> Tensor:
        weight, B = self.weight, x.shape[0]
        ids = weight.new_empty(B, k, dtype=torch.int64)
        scratch = weight.new_empty(self._scratch[size_for(B, TOKENS)].size(B), dtype=torch.int32)
        launcher(
            Call(x, weight, self._columns, *copy, bias, values, ids, scratch, self.most_tokens)
        )
        return ids
