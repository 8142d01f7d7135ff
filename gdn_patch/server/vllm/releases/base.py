"""The questions that a binding answers, with the answers that most releases share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ...core.rings import Rings

if TYPE_CHECKING:
    from ..drafts import Speculation
    from ..pages import Page


class Binding:
    def cache(self, layer: Any, home: Any) -> Sequence[Tensor]:
        """The tensors of a `Page`. `home` is the layer's module."""
        return layer.kv_cache

    def empty_rings(self, layer: Any, slots: Tensor) -> None:
        """After the lean step has taken prompts, in a layer that vLLM knows to have rings."""
        if layer._plans_replayssm_decode and not layer.use_replayssm_trackers:
            layer._replayssm_ring_start.index_fill_(0, slots.long(), 0)

    def page(self, page: "Page", config: Any) -> "Page":
        """vLLM's page with rings, as our kernels want it."""
        return page

    def install_speculation(self, layers: Sequence[Any], rings: Rings) -> None:
        """At the least, vLLM must fold by `rings`: its own fold would misread ours, in silence."""
        raise NotImplementedError

    def mark_prompts(self, speculation: "Speculation", state: Any, batch: Any, step: Any) -> None:
        """For the trackers, which empty a prompt's ring after its step."""

    def empty_rings_of_hits(self, state: Any, batch: Any, requests: Sequence[int]) -> None:
        """Their states have just been copied from the prefix cache, which holds no rings."""
