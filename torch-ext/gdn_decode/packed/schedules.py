"""The packed kernel's variants, and its schedules for GPUs that nobody tuned."""

import math

from ..delta_rule.schedule import HOST_TILE, WHOLE_HEAD, DeltaRuleVariant, Schedule, Shape
from ..schedule import Gpu
from ..tuning import Ranges, always

# Not measured by us: the published best for the GB10, one program per head.
_GB10 = Schedule(rows=32, tiles=4, warps=4)


def _rule_of_thumb(shape: Shape, gpu: Gpu) -> Ranges[Schedule]:
    if gpu.arch == 121:
        return always(_GB10._replace(tiles=math.ceil(shape.V / _GB10.rows)))
    if gpu.arch in range(100, 110) and shape.K == shape.V == 128:
        # vLLM's rows there. One warp, like vLLM's, could not hold 32 of them.
        rows, warps = (8, 1) if shape.state_dtype.itemsize == 4 else (32, 2)
        return Ranges([(64, Schedule(4, 1, warps)), (math.inf, Schedule(rows, 1, warps))])
    return always(WHOLE_HEAD if gpu.interpreted else HOST_TILE)


PLAIN = DeltaRuleVariant("packed", _rule_of_thumb, replaces_untuned=True)
PREFETCH = DeltaRuleVariant(
    "packed, prefetch",
    _rule_of_thumb,
    same_bits_as=PLAIN,
    replaces_untuned=True,
    may_prefetch=True,
)
