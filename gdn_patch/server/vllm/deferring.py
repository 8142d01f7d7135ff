"""Turns deferred writes on in a worker: after the weights are loaded, before the cache is laid out.

Only workers read vLLM's flag; the other processes go by the cache that the workers describe. So a
worker can try our kernels and count its memory first, and a no leaves the start as it would be.
"""

import logging
import os
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import settings
from ...features import DEFERRED_WRITES, SPECULATION
from ...hosts.vllm import names
from ...own_kernels import kernels
from ...verdicts import Verdict
from .. import patching
from ..core import deferring
from ..core.ring_store import RingStore
from ..core.rings import Rings
from ..core.views import Activations, Trackers
from ..patching import Function
from ..states import STATES
from . import facts, host, pages, qwen3_next, workers
from .layer import LayerView, give_rings
from .pages import Layout, Page


def _refusal_besides_drafts(stock: Function, config: Any, beta_scale: float = 1.0) -> str | None:
    if not STATES.has(SPECULATION):
        return stock(config, beta_scale)
    return facts.layers_refusal(config, beta_scale)


def lift_limit_on_drafts(home: ModuleType) -> None:
    """The layer's constructor brings the refusal back wherever ours cannot stand in."""
    owner = patching.class_with(home, names.DECODE)
    patching.replace(owner, names.REPLAY_REFUSAL, _refusal_besides_drafts)


class _Trial(LayerView):
    """A layer with a cache of one slot, before it has a real one."""

    def __init__(self, layer: Any, page: Page, device: torch.device):
        super().__init__(layer)
        self.pools = [
            torch.zeros(1, *s, dtype=d, device=device) for s, d in zip(*page, strict=True)
        ]

    def cache(self) -> Sequence[Tensor]:
        return self.pools

    def trackers(self) -> Trackers:
        zero = self.pools[0].new_zeros(1, dtype=torch.int32)
        return {"ring_start": zero, "ring_count": zero}

    def run(self, rings: Rings) -> None:
        H, HV, K, V, _ = self.facts.shape
        qkvz = self.pools[0].new_zeros(1, 2 * (H * K + HV * V), dtype=self.facts.dtype)
        gate, out = qkvz.new_zeros(1, HV), qkvz.new_zeros(1, HV, V)
        self.core.try_rings(rings, Activations(qkvz[:, : -HV * V], gate, gate, out))


class Deferral(NamedTuple):
    rings: Rings
    layout: Layout


def _prepare(
    engine: facts.Engine, layers: Sequence[Any], model: torch.nn.Module, device: torch.device
) -> Deferral | Verdict:
    """Or the verdict against them. It changes nothing."""
    config, gpu, how = engine.config, kernels.launch.gpu_of(device), f"pass {engine.flags.rings}"
    if not (verdict := deferring.decide(engine, gpu)).is_on:
        return verdict
    rings = Rings(deferring.reads_halves(engine.layer))
    if engine.drafts:
        rings.window = engine.window
    else:
        rings.fewest_rows = deferring.fewest_rows(engine.layer, gpu) or 1
        if settings.QUALIFYING in os.environ:  # its scenarios have batches on both sides
            rings.fewest_rows = 4
    block = None if engine.wish == "yes" else pages.stocks_block(layers[0], config)
    if not (layout := pages.choose(layers[0], config, block)):
        return Verdict("off", f"they would make the cache's blocks longer. To allow that, {how}")
    _Trial(layers[0], layout.whole, device).run(rings)
    if block and layout.apart:
        cache, spare = workers.expected_memory(config, model, device, block.tokens)
        if spare < pages.most_bytes_apart(layout, len(layers), engine.max_requests, max(cache, 0)):
            why = "beside their rings, the cache might not hold --max-model-len or --max-num-seqs"
            return Verdict("off", f"{why}. Lower those, or {how}")
        rings.store = RingStore(engine.max_requests, device)
    return Deferral(rings, layout)


def _take_over(config: Any, model: Any, layers: Sequence[Any], deferral: Deferral) -> None:
    rings, layout = deferral
    if rings.window:  # for vLLM's trackers
        config.cache_config.use_replayssm = True
        qwen3_next.admit(config.model_config)  # for vLLM's later copies of the config
    give_rings(layers, rings)
    if layout.page:
        pages.lay_out(model, layers, layout.page)
    for layer in layers:
        # Without drafts vLLM is told of no rings, or it would plan flushes of its own.
        layer.use_replayssm = layer.use_replayssm_trackers = bool(rings.window)
        if rings.window:
            layer.replayssm_buffer_len = rings.window
            # Both lead to vLLM's CUDA kernel for drafts.
            layer.enable_fused_gdn_spec_decode, layer.gdn_decode_kernel = False, "triton"
    if rings.window:
        host.binding().install_speculation(layers, rings)
    STATES.say_once(f"defers writes{', with half reads' * rings.half_reads}")


def settle(
    config: Any, model: torch.nn.Module, device: torch.device, obstacle: str | None
) -> Deferral | None:
    """Raises ValueError where the user's flag asks for what neither we nor vLLM can run."""
    layers, is_asked = host.layers_in(config), config.cache_config.use_replayssm
    found: Deferral | Verdict
    try:
        engine = facts.of_engine(config, layers)
        found = Verdict("off", obstacle) if obstacle else _prepare(engine, layers, model, device)
    except Exception as error:  # this worker still votes, or the others would hang
        why = f"their kernels cannot run: {type(error).__name__}: {error}"
        found = Verdict("off", why, warns=True)
    is_ready = not isinstance(found, Verdict)
    if workers.are_all_ours(config) and not workers.all_agree(is_ready, "tp") and is_ready:
        found = Verdict("off", "another worker cannot run them")
    if not isinstance(found, Verdict):
        _take_over(config, model, layers, found)
        return found
    if is_asked and facts.lifted_refusal(config):
        deferring.when_asked_in_vain(facts.of_engine(config, layers), found.why)
    STATES.withdraw(DEFERRED_WRITES, found.why, logging.WARNING if found.warns else logging.INFO)
    return None
