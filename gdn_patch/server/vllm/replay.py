"""Deferred writes, for `--use-replayssm`."""

from functools import partial

from ...hosts import vllm
from .. import packed
from ..routing import kernels, route
from ..seam import Loaded
from .layer import replace_function


def attach(layer: Loaded) -> None:
    ours = kernels.fused_recurrent_gated_delta_rule_replayssm
    describe = partial(packed.describe, kernels.replay.schedules.FULL_READS)
    wrap = partial(
        route, layer.host, vllm.REPLAY_DECODE, ours, describe, first_slot=layer.row.first_slot
    )
    replace_function(layer, "replay", vllm.REPLAY, wrap)
