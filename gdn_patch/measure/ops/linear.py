"""The projections of a layer, for a few tokens."""

from collections.abc import Iterator

from gdn_decode import linear
from gdn_decode.linear.call import MOST_TOKENS
from gdn_decode.linear.schedules import PROJECTIONS, TOKENS, Schedule
from gdn_decode.schedule import Gpu, Variant

from ..linear.layer import Layer
from ..linear.record import Projections


class Linear(Projections):
    name = "linear"
    launchers = (linear.launcher,)
    variants = (PROJECTIONS,)
    benchmark_batches = calibrated_batches = TOKENS
    most_rows, is_batched = MOST_TOKENS, False
    invariant_from = TOKENS[-2] + 1  # fewer tokens have other kernels

    def candidates(self, variant: Variant, layer: Layer, gpu: Gpu) -> Iterator[Schedule]:
        """On an H200, small programs won that have all their first weights in registers."""
        yield from self.shortlist(variant, layer, gpu)
        yield Schedule(16, 2, 64, 5, True, 168)
        yield Schedule(16, 4, 32, 5, True, 128)
        yield Schedule(16, 8, 32, 5, True, 128)
        yield Schedule(16, 4, 64, 5, True, 255)
        yield Schedule(64, 4, 32, 3, True, 255, least_fold=2)

    def shortlist(self, variant: Variant, layer: Layer, gpu: Gpu) -> list[Schedule]:
        if layer.fp8:
            return [Schedule(32, 4, 32, 3, True, 168), Schedule(32, 2, 32, 3, True, 168)]
        return [Schedule(32, 4, 32, 5, True, 168, 2), Schedule(32, 4, 64, 3, True, 255, 2)]


RECORD = Linear()
