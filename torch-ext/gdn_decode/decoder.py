"""Deferred writes without a host: one object keeps a pool's rings and positions."""

import math

import torch
from torch import Tensor

from . import layout
from .delta_rule.layout import check_state
from .replay import MAX_RING_LENGTH, check_half_reads, fused_recurrent_gated_delta_rule_replayssm


class ReplayDecoder:
    """Steps one layer's pool of states, and writes a slot only once in `ring_length` steps.

    In between, the slot is stale, and with `half_reads` unreadable: call `flush` before you
    read or overwrite it. `step` and `flush` can be captured in a CUDA graph.

    Args:
        state: [slots, HV, V, K], updated in place.
        key_heads: H.
        dtype: of the inputs that `step` will get.
        ring_length: 1 to 32.
        half_reads, first_slot: as in `fused_recurrent_gated_delta_rule_replayssm`.
    """

    def __init__(
        self,
        state: Tensor,
        key_heads: int,
        *,
        dtype: torch.dtype = torch.bfloat16,
        ring_length: int = 16,
        half_reads: bool = False,
        first_slot: int = 1,
    ):
        HV, V, K = check_state("state", state, first_slot)
        if key_heads < 1 or HV % key_heads:
            raise ValueError(f"`key_heads`: expected a divisor of {HV}, got {key_heads}")
        if not 1 <= ring_length <= MAX_RING_LENGTH:
            raise ValueError(f"`ring_length`: expected 1 to {MAX_RING_LENGTH}, got {ring_length}")
        if half_reads:
            check_half_reads(dtype, state.dtype, K)
        self.state, self.dtype, self.ring_length = state, dtype, ring_length
        self.half_reads, self.first_slot = half_reads, first_slot
        self._width = 2 * key_heads * K + HV * V
        slots, ring_dtype = len(state), torch.float32 if dtype == torch.float32 else torch.float16
        self._rings = (
            state.new_zeros((slots, HV, ring_length, V), dtype=ring_dtype),
            state.new_zeros((slots, key_heads, ring_length, K), dtype=ring_dtype),
            state.new_zeros((slots, HV, ring_length), dtype=torch.float32),
        )
        # The tokens in each slot's rings, and a last entry that all padded rows share.
        self._counts = state.new_zeros(slots + 1, dtype=torch.int32)

    def step(
        self,
        mixed_qkv: Tensor,
        a: Tensor,
        b: Tensor,
        A_log: Tensor,
        dt_bias: Tensor,
        scale: float,
        out: Tensor,
        indices: Tensor,
        use_qk_l2norm_in_kernel: bool = True,
    ) -> Tensor:
        """Advance each row by one token, and return `out`. See the packed function."""
        entries = self._entries(indices)
        held = self._counts[entries]
        inputs = (mixed_qkv, a, b, A_log, dt_bias, scale)
        self._run(inputs, out, indices, held, held == self.ring_length - 1, use_qk_l2norm_in_kernel)
        self._counts[entries] = (held + 1) % self.ring_length
        return out

    def flush(self, indices: Tensor | None = None) -> Tensor:
        """Make these slots, by default all, hold their true state. Returns the pool."""
        if indices is None:
            indices = torch.arange(len(self.state), dtype=torch.int32, device=self.state.device)
        entries = self._entries(indices)
        held = self._counts[entries]
        B, (_, HV, V, _) = len(indices), self.state.shape
        # A token that neither decays nor writes: softplus(-inf) = sigmoid(-inf) = 0.
        qkv = held.new_zeros(self._width, dtype=self.dtype).expand(B, -1)
        shut = qkv.new_full((HV,), -math.inf).expand(B, -1)
        weights = qkv.new_zeros(HV)
        inputs = (qkv, shut, shut, weights, weights, 1.0)
        due = held > 0
        self._run(inputs, qkv.new_empty(B, 1, HV, V), indices.where(due, -1), held, due, True)
        self._counts.index_fill_(0, entries, 0)
        return self.state

    def _entries(self, indices: Tensor) -> Tensor:
        device, slots = self.state.device, len(self.state)
        layout.expect("indices", indices, {"B": None}, device, dense_from=1, dtypes=layout.INTEGERS)
        return indices.where((indices >= self.first_slot) & (indices < slots), slots).long()

    def _run(
        self, inputs: tuple, out: Tensor, indices: Tensor, held: Tensor, flush: Tensor, l2: bool
    ) -> None:
        arguments: tuple = (*inputs, self.state, *self._rings, out, indices, held, flush, l2)
        fused_recurrent_gated_delta_rule_replayssm(
            *arguments, first_slot=self.first_slot, half_reads=self.half_reads
        )
