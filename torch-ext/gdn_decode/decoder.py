"""Deferred writes without a host: one object keeps a pool's rings and positions."""

import torch
from torch import Tensor

from . import layout
from .delta_rule.layout import MAX_RING_LENGTH, check_half_reads, check_state
from .rings.fold import RingFolder
from .rings.schedule import MAX_TOKENS
from .rings.verify import verify_tokens


class ReplayDecoder:
    """Steps one layer's pool of states, and writes a slot only once in `ring_length` steps.

    In between, the slot is stale, and with `half_reads` unreadable: call `flush` before you
    read or overwrite it. All methods can be captured in a CUDA graph.

    Args:
        state: [slots, HV, V, K], updated in place.
        key_heads: H.
        dtype: of the inputs that `step` will get.
        ring_length: 1 to 32.
        drafts: the most that a row of `verify` may have, below `ring_length` and 16.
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
        drafts: int = 0,
    ):
        HV, V, K = check_state("state", state, first_slot)
        if key_heads < 1 or HV % key_heads:
            raise ValueError(f"`key_heads`: expected a divisor of {HV}, got {key_heads}")
        if not 1 <= ring_length <= MAX_RING_LENGTH:
            raise ValueError(f"`ring_length`: expected 1 to {MAX_RING_LENGTH}, got {ring_length}")
        if not 0 <= drafts < (most := min(ring_length, MAX_TOKENS)):
            raise ValueError(f"`drafts`: expected 0 to {most - 1}, got {drafts}")
        if half_reads:
            check_half_reads(dtype, state.dtype, K)
        self.state, self.dtype, self.ring_length = state, dtype, ring_length
        self.half_reads, self.first_slot, self.drafts = half_reads, first_slot, drafts
        self._length = length = ring_length + drafts + 1
        slots, ring_dtype = len(state), torch.float32 if dtype == torch.float32 else torch.float16
        self._rings = (
            state.new_zeros((slots, HV, length, V), dtype=ring_dtype),
            state.new_zeros((slots, key_heads, length, K), dtype=ring_dtype),
            state.new_zeros((slots, HV, length), dtype=torch.float32),
        )
        # For each slot, with a last entry that all padded rows share: the tokens in its rings,
        # where they start, and the drafts after them that await `accept`.
        self._counts, self._starts, self._waiting = (
            state.new_zeros(slots + 1, dtype=torch.int32) for _ in range(3)
        )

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
        entries, B = self._entries(indices), len(indices)
        layout.check_out(out, {"B": B, "1": 1, "HV": None, "V": None}, out.device)
        starts = torch.arange(B + 1, dtype=torch.int32, device=indices.device)
        inputs = mixed_qkv, a, b, A_log, dt_bias, scale
        self._append(inputs, out[:, 0], indices, starts, use_qk_l2norm_in_kernel)
        self._keep_first(entries, 1, True)
        if self.drafts:
            self._waiting.index_fill_(0, entries, 0)
        return out

    def verify(
        self,
        mixed_qkv: Tensor,
        a: Tensor,
        b: Tensor,
        A_log: Tensor,
        dt_bias: Tensor,
        scale: float,
        out: Tensor,
        indices: Tensor,
        cu_seqlens: Tensor,
    ) -> Tensor:
        """Run each row's next token and its drafts, and return `out`. See `verify_tokens`.

        Only the first token is kept, unless `accept` is the next call for that slot.
        """
        if not self.drafts:
            raise ValueError("`verify` needs room in the rings: make the decoder with `drafts`")
        entries = self._entries(indices)
        layout.check_per_row(
            "indices", indices, layout.check_starts(cu_seqlens, out.device), out.device
        )
        self._append((mixed_qkv, a, b, A_log, dt_bias, scale), out, indices, cu_seqlens, True)
        lengths = cu_seqlens.clamp(0, len(out)).diff().int()
        ran = (lengths > 0) & (lengths <= self.drafts + 1)
        self._keep_first(entries, lengths * ran, ran)
        self._waiting[entries] = (lengths - 1) * ran
        return out

    def accept(self, indices: Tensor, accepted: Tensor) -> None:
        """Keep that many of each row's tokens, counting its first. Both arguments are [N]."""
        entries = self._entries(indices)
        layout.check_per_row("accepted", accepted, len(indices), self.state.device)
        self._counts[entries] += (accepted.int() - 1).clamp_min(0).minimum(self._waiting[entries])
        self._waiting.index_fill_(0, entries, 0)

    def flush(self, indices: Tensor | None = None) -> Tensor:
        """Make these slots, by default all, hold their true state. Returns the pool."""
        if indices is None:
            indices = torch.arange(len(self.state), dtype=torch.int32, device=self.state.device)
        entries = self._entries(indices)
        # Of the rows that name one slot, one wins it. A second fold would add the rings again.
        places = torch.arange(len(entries), dtype=torch.int32, device=entries.device)
        winners = torch.empty_like(self._counts).index_put_((entries,), places)
        counts = self._counts[entries].where(winners[entries] == places, -1)
        rows = indices[None], indices[None], self._starts[entries], counts
        RingFolder([(self.state, *self._rings)]).fold(
            *rows, first_slot=self.first_slot, half_reads=self.half_reads
        )
        for numbers in (self._counts, self._waiting):
            numbers.index_fill_(0, entries, 0)
        return self.state

    def _append(
        self, inputs: tuple, out: Tensor, indices: Tensor, starts: Tensor, normalise: bool
    ) -> None:
        arguments: tuple = (*inputs, self.state, *self._rings, out, indices, starts)
        arguments += (self._starts[:-1], self._counts[:-1])
        verify_tokens(
            *arguments,
            window=self.ring_length,
            first_slot=self.first_slot,
            half_reads=self.half_reads,
            use_qk_l2norm_in_kernel=normalise,
        )

    def _keep_first(self, entries: Tensor, appended: Tensor | int, ran: Tensor | bool) -> None:
        """Count each row's first token, and drop the entries that its call has folded."""
        held = self._counts[entries]
        folded = held * (held + appended > self.ring_length)
        self._starts[entries] = (self._starts[entries] + folded) % self._length
        self._counts[entries] = held - folded + ran

    def _entries(self, indices: Tensor) -> Tensor:
        device, slots = self.state.device, len(self.state)
        layout.expect("indices", indices, {"B": None}, device, dense_from=1, dtypes=layout.INTEGERS)
        return indices.where((indices >= self.first_slot) & (indices < slots), slots).long()
