"""Makes a slot with deferred writes hold its true state."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ... import layout
from ...delta_rule.layout import MAX_RING_LENGTH, check_half_reads, check_rings, check_state
from ...delta_rule.schedule import Schedule
from ...launch import INTERPRETED, Launch, Launcher, Plan
from ...layout import INTEGERS, UnsupportedError
from ...schedule import Gpu, padded
from ..schedule import MAX_TOKENS
from . import reference
from .kernel import GROUP, gdn_decode_fold_kernel


class Call(NamedTuple):
    state: Tensor
    d_cache: Tensor
    k_cache: Tensor
    g_cache: Tensor
    table: Tensor | None  # of several layers that are laid out as this one
    source: Tensor
    destination: Tensor
    ring_indices: Tensor  # as `source`, which it is unless `rings_are_apart`
    start: Tensor
    entries: Tensor  # `count` is a tuple's method
    aligned: bool
    first_slot: int
    half_reads: bool
    rings_are_apart: bool


def _check_pool(
    state: Tensor, d: Tensor, k: Tensor, g: Tensor, first_slot: int, are_apart: bool
) -> tuple[int, int]:
    """Return (H, R)."""
    HV, _, _ = check_state("state", state, first_slot)
    if k.ndim != 4 or not k.shape[1] or HV % k.shape[1]:
        raise ValueError(
            f"`k_cache`: expected shape [slots, H, L, K] with H dividing {HV}, got {list(k.shape)}"
        )
    H, longest = k.shape[1], MAX_RING_LENGTH + MAX_TOKENS
    return H, check_rings(d, k, g, state, H, longest, are_apart=are_apart)


def _plan(gpu: Gpu, call: Call) -> Plan:
    state, source, target = call.state, call.source, call.destination
    H, R = _check_pool(*call[:4], call.first_slot, call.rings_are_apart)
    (slots, HV, V, K), device = state.shape, state.device
    layers = 1 if call.table is None else len(call.table)
    layout.expect("count", call.entries, {"N": None}, device, dense_from=1, dtypes=INTEGERS)
    layout.check_per_row("start", call.start, N := len(call.entries), device)
    sizes: dict[str, int | None] = {"layers": layers, "N": N}
    for name in ("source", "destination", "ring_indices"):
        layout.expect(name, getattr(call, name), sizes, device, dense_from=2, dtypes=INTEGERS)
    if call.half_reads:
        check_half_reads(torch.bfloat16, state.dtype, K)
    schedule = Schedule(256 if gpu.interpreted else 32, 1, 4)
    arguments = dict(
        state_stride=state.stride(0),
        d_ring_stride=call.d_cache.stride(0),
        k_ring_stride=call.k_cache.stride(0),
        g_ring_stride=call.g_cache.stride(0),
        source_layers=source.stride(0),
        source_stride=source.stride(1),
        target_layers=target.stride(0),
        target_stride=target.stride(1),
        ring_indices_layers=call.ring_indices.stride(0),
        ring_indices_stride=call.ring_indices.stride(1),
        start_stride=call.start.stride(0),
        count_stride=call.entries.stride(0),
        batch=N,
        first_slot=call.first_slot,
        slots=slots,
        rings=len(call.d_cache),
        H=H,
        HV=HV,
        K=K,
        V=V,
        R=R,
        HALF_READS=bool(call.half_reads),
        ALIGNED=call.aligned,
        RING=padded(R),
        PADDED_K=padded(K),
        ROWS=min(schedule.rows, padded(V)),
        PRECISION=gpu.fp32_products,
    )
    launch = Launch(schedule, layers * triton.cdiv(N, GROUP.value) * HV, arguments)
    return Plan(launch, [launch])


def _on_cpu(call: Call) -> None:
    rows = call.source, call.destination, call.start, call.entries
    options: dict = {"first_slot": call.first_slot, "half_reads": call.half_reads}
    reference.fold([call[:4]], *rows, **options, ring_indices=call.ring_indices[0])


launcher = Launcher("fold_rings", gdn_decode_fold_kernel, Call, _plan, _on_cpu, ("state",))


class RingFolder:
    """Folds the rings of `verify_tokens`, or of the replay function, for all layers in one launch.

    Args:
        pools: each layer's (state, d_cache, k_cache, g_cache). All layers have the same shapes,
            strides and dtypes. Their addresses are kept, so make a new folder for new tensors.

    Raises:
        ValueError: for a shape, dtype, stride or device that is not supported.
    """

    def __init__(self, pools: Sequence[Sequence[Tensor]]):
        if not pools or any(len(pool) != 4 for pool in pools):
            raise ValueError("`pools`: expected (state, d_cache, k_cache, g_cache) for each layer")
        self.pools = [(state, d, k, g) for state, d, k, g in pools]
        state = self.pools[0][0]
        _check_pool(*self.pools[0], 0, are_apart=True)
        layouts = [[(t.shape, t.stride(), t.dtype, t.device) for t in pool] for pool in pools]
        if other := next((found for found in layouts if found != layouts[0]), None):
            raise UnsupportedError(f"`pools`: expected all layers as {layouts[0]}, got {other}")
        self._table, self._aligned = None, False
        if len(pools) > 1 and (state.is_cuda or INTERPRETED):
            addresses = [[tensor.data_ptr() for tensor in pool] for pool in pools]
            self._aligned = not any(address % 16 for layer in addresses for address in layer[:3])
            table = torch.tensor(addresses, dtype=torch.uint64, device="cpu").view(torch.int64)
            table = table.pin_memory() if state.is_cuda else table  # or the copy would wait
            self._table = table.to(state.device, non_blocking=True)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.pools,)  # a copy has other addresses

    def fold(
        self,
        source: Tensor,
        destination: Tensor,
        start: Tensor,
        count: Tensor,
        *,
        first_slot: int = 1,
        half_reads: bool = False,
        ring_indices: Tensor | None = None,
    ) -> None:
        """Write each source's checkpoint, with `count` entries from `start`, to its destination.

        Only the destinations' states change, to the ordinary layout. Set their counts to 0.

        Args:
            source, destination: slots, [layers, N]. A row's two may be equal, but no destination
                may be another row's slot. A row is skipped if either is padding.
            start, count: [N]. A count below 0 skips the row, and 0 copies the checkpoint.
            half_reads: the sources whose `count` is above 0 are split.
            ring_indices: [N], as in `deferred_step`. A row whose ring is missing is skipped.
        """
        options: tuple = self._aligned, first_slot, half_reads, ring_indices is not None
        rings = source
        if ring_indices is not None:
            layout.check_per_row("ring_indices", ring_indices, count.numel(), count.device)
            rings = ring_indices.expand(len(self.pools), -1)
        if self._table is not None and not torch.compiler.is_compiling():
            rows = source, destination, rings, start, count
            launcher(Call(*self.pools[0], self._table, *rows, *options))
            return
        # A layer at a time, as an operator must name all that it writes.
        for name, slots in (("source", source), ("destination", destination)):
            sizes = {"layers": len(self.pools), "N": None}
            layout.expect(
                name, slots, sizes, self.pools[0][0].device, dense_from=2, dtypes=INTEGERS
            )
        for layer, pool in enumerate(self.pools):
            of_layer = source[layer, None], destination[layer, None], rings[layer, None]
            launcher(Call(*pool, None, *of_layer, start, count, *options))
