"""vLLM 0.36. Its GDN layers have ring trackers and a replay of drafts, with rings of their own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ... import patching
from ...core.rings import Rings
from ...patching import Function
from .. import host, workers
from ..layer import rings_of, view_of
from ..pages import Page
from . import base

_RING_KERNELS = ("_warm_replayssm_decode_kernel", "_warm_gdn_replayssm_verify_kernel")
_OURS = "_gdn_decode_has_our_rings"  # on a layer's states


def _warm_unless_ours(stock: Function, device: Any, config: Any, *others: Any) -> None:
    """They never run, and the one for drafts refuses more than 7."""
    if not vars(config.replayssm_cache[0]).get(_OURS):
        stock(device, config, *others)


def _make_folder(_: Function, layers: Sequence[Any], plan: Any) -> Callable[[int], None]:
    rings, views = rings_of(layers[0]), [view_of(layer) for layer in layers]
    assert rings
    tables = plan.src_slots, plan.dst_slots, plan.ring_start, plan.replay_prefix_len
    for layer in layers:
        vars(layer.kv_cache[1])[_OURS] = True
    return lambda requests: rings.take_snapshots(views, tables, requests)


class Binding(base.Binding):
    def page(self, page: Page, config: Any) -> Page:
        """In fp16 the rings take half the room. A worker that is not ours would not know."""
        if not workers.are_all_ours(config):
            return page
        conv, state, _, _, *others = page.dtypes
        return page._replace(dtypes=(conv, state, torch.float16, torch.float16, *others))

    def install_speculation(self, layers: Sequence[Any], rings: Rings) -> None:
        for layer in layers:
            patching.replace_on(layer, "make_replayssm_materializer", _make_folder)
        for name in _RING_KERNELS:
            patching.replace(host.module("kernel warm-up"), name, _warm_unless_ours, lasting=True)

    def empty_rings_of_hits(self, state: Any, batch: Any, requests: Sequence[int]) -> None:
        """A checkpoint that a prompt wrote keeps the trackers of its block's last user, and the
        copy has brought them along. vLLM resets those of rows that have no source.
        """
        sources = state._mamba_src_col_gpu
        for request in requests:
            sources[request].fill_(-1)
        state._mamba_ctx.replayssm.reset_new_slots(
            idx_mapping=batch.idx_mapping,
            src_cols=sources,
            dst_cols=state._mamba_state_idx_gpu,
            num_reqs=batch.num_reqs,
        )
