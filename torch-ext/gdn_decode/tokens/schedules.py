"""The many-token kernel's variants, and its schedules for GPUs that nobody tuned."""

from ..delta_rule.schedule import HOST_TILE, WHOLE_HEAD, DeltaRuleVariant, Schedule, Shape
from ..schedule import Gpu
from ..tuning import Ranges, always


def _rule_of_thumb(shape: Shape, gpu: Gpu) -> Ranges[Schedule]:
    return always(WHOLE_HEAD if gpu.interpreted else HOST_TILE)


SEVERAL = DeltaRuleVariant("tokens", _rule_of_thumb)
SINGLE = DeltaRuleVariant("tokens, single", _rule_of_thumb, same_bits_as=SEVERAL)


def variant_for(requests: int, tokens: int) -> DeltaRuleVariant:
    return SINGLE if requests >= tokens else SEVERAL
