"""vLLM 0.18 to 0.34, which have no rings."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from . import base


class Binding(base.Binding):
    def cache(self, layer: Any, home: Any) -> Sequence[Tensor]:
        if isinstance(layer.kv_cache[0], Tensor):
            return layer.kv_cache
        return layer.kv_cache[home.get_forward_context().virtual_engine]  # in 0.18
