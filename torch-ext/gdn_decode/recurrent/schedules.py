"""The transformers kernel's one variant, and its schedule for GPUs that nobody tuned."""

from ..delta_rule.schedule import WHOLE_HEAD, DeltaRuleVariant, Key, Schedule, Shape
from ..schedule import Gpu
from ..tuning import Ranges, always


class _AnyKeyHeads(DeltaRuleVariant):
    def key(self, shape: Shape, gpu: Gpu) -> Key:
        """transformers' releases differ in H, and all keep fp32 states."""
        return super().key(shape, gpu)._replace(H=shape.HV, state="float32")


def _rule_of_thumb(shape: Shape, gpu: Gpu) -> Ranges[Schedule]:
    return always(WHOLE_HEAD if gpu.interpreted else Schedule(32, 1, 4, lanes=8))


RECURRENT = _AnyKeyHeads("recurrent", _rule_of_thumb)
