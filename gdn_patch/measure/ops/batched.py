"""The projections of a layer, for a batch of tokens."""

from collections.abc import Iterator
from types import MappingProxyType

from gdn_decode.linear import batched
from gdn_decode.linear.batched.schedules import BATCHED, TOKENS, Schedule, waves
from gdn_decode.linear.call import MOST_BATCHED
from gdn_decode.schedule import Gpu, Variant

from ..linear.layer import Layer
from ..linear.record import Projections
from ..peers import Stock
from ..record import Target


class Batched(Projections):
    name = "batched"
    launchers = (batched.launcher,)
    variants = (BATCHED,)
    benchmark_batches = calibrated_batches = TOKENS
    most_rows, is_batched = MOST_BATCHED, True
    invariant_from = TOKENS[-2] + 1  # fewer tokens have other kernels
    allocations = 1
    shortlisted = 2
    own_peers = MappingProxyType({"unbatched": "linear"})

    def targets(self, variant: Variant, stock: Stock | None) -> list[Target]:
        peers = "stock", *self.own_peers
        return [target._replace(peers=peers) for target in super().targets(variant, stock)]

    def candidates(self, variant: Variant, layer: Layer, gpu: Gpu) -> Iterator[Schedule]:
        """Where shared memory is small, a call runs fewer stages."""
        yield Schedule(64, 64, 4, 8, waves(gpu, 1), True)
        yield Schedule(64, 128, 4, 6, waves(gpu, 1), True)
        yield Schedule(64, 64, 4, 5, waves(gpu, 2), True)
        yield Schedule(32, 128, 4, 6, waves(gpu, 1), True)
        yield Schedule(128, 64, 4, 8, waves(gpu, 1), True)


RECORD = Batched()
