"""Our one subclass of vLLM's model state: all that happens around a step, in its order.

It is imported only by a worker that uses it.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ...features import REPEATED_STEPS
from ..core.fold_planner import Batch, Cache, FoldPlanner
from ..core.ring_store import RingStore
from ..states import STATES
from . import host, pages, steps
from .deferring import Deferral
from .drafts import Speculation
from .engine.step_reuse import StepReuse
from .layer import view_of

Stock: Any = host.module("model state").MambaHybridModelState


def _batch_of(batch: Any) -> Batch:
    counts = batch.num_computed_tokens_np, batch.num_scheduled_tokens
    return Batch(batch.idx_mapping_np, *counts, batch.is_prefilling_np)


class GdnModelState(Stock):
    deferral: Deferral | None = None
    store: RingStore | None = None  # if its rings lie beside the cache
    folds: FoldPlanner | None = None  # deferred writes without drafts
    speculation: Speculation | None = None  # and with them
    reuse: StepReuse | None = None
    has_drafts = False
    real_batch: Any = None  # of the step in progress; dummy runs skip `preprocess_state`

    def start(self, deferral: Deferral | None) -> None:
        config, rings = self.vllm_config, deferral.rings if deferral else None
        self.deferral, self.store = deferral, rings.store if rings else None
        self.gdn_layers, self.has_drafts = host.layers_in(config), bool(config.speculative_config)
        views = [view_of(layer) for layer in self.gdn_layers]
        if rings and rings.window:
            self.speculation = Speculation(rings, views)
        elif rings:
            scheduler, device = config.scheduler_config, torch.device(self.device)
            may_cancel_steps = scheduler.policy != "fcfs" or bool(scheduler.scheduler_cls)
            self.folds = FoldPlanner(rings, views, self.max_num_reqs, device, may_cancel_steps)
        if STATES.has(REPEATED_STEPS):
            self.reuse = StepReuse(Stock)

    def most_ring_bytes(self, for_cache: int) -> int:
        sizes = len(self.gdn_layers), self.max_num_reqs, for_cache
        return pages.most_bytes_apart(self.deferral.layout, *sizes) if self.deferral else 0

    def initialize_kv_cache(self, kv_cache_config: Any, block_tables: Any) -> None:
        every, self.gdn_tables = kv_cache_config.kv_cache_groups, block_tables
        group_of = {name: i for i, group in enumerate(every) for name in group.layer_names}
        groups = [group_of[layer.prefix] for layer in self.gdn_layers]
        if self.store and self.deferral and (rings := self.deferral.layout.apart):
            # A running request has a block of its own in each of these groups, and for attention.
            count = min(self.max_num_reqs, kv_cache_config.num_blocks // (len(set(groups)) + 1) + 1)
            pages.allocate_apart(self.gdn_layers, rings, count, self.device)
            self.store.reset(count)
        if self.folds:

            def slots(requests: Tensor, columns: Tensor) -> Tensor:
                tables = block_tables.block_tables
                by_group = {group: tables[group].gpu[requests, columns] for group in set(groups)}
                return torch.stack([by_group[group] for group in groups])

            self.folds.cache = Cache(slots, every[groups[0]].block_size * self.prefix_caching)
        super().initialize_kv_cache(kv_cache_config, block_tables)

    def remove_request(self, req_id: str) -> None:
        if self.folds:
            self.folds.remove(req_id)
        if self.store:
            self.store.remove(req_id)
        super().remove_request(req_id)

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        if self.folds:
            self.folds.add(new_req_data.req_id, req_index)  # first, as it may fold the old ring
        if self.store and not self.gdn_tables.redirect_writes_to_null_block:  # as in a warm-up
            self.store.add(new_req_data.req_id, req_index)
        if self.speculation:
            self.speculation.add(req_index, new_req_data.num_computed_tokens)
        super().add_request(req_index, new_req_data)

    def preprocess_state(self, input_batch: Any, *others: Any, **named: Any) -> None:
        """vLLM moves the states of rows that enter another block."""
        self.real_batch = input_batch
        if self.folds and input_batch.has_prefill:
            self.folds.before_moves(_batch_of(input_batch))
        if self.reuse and self.reuse.repeats and not self.has_drafts:
            return
        if self.speculation and self.speculation.skips_copies(self, input_batch):
            return
        super().preprocess_state(input_batch, *others, **named)
        if self.speculation:
            self.speculation.after_moves(self, input_batch)

    def prepare_attn(self, input_batch: Any, *others: Any, **named: Any) -> dict[str, Any]:
        """vLLM builds each layer's metadata."""
        build = super().prepare_attn
        if self.reuse:
            build = functools.partial(self.reuse.metadata, build)
        every = build(input_batch, *others, **named)
        if self.reuse and self.reuse.repeats and self.has_drafts:
            self._renew_acceptance(input_batch, every)
            self._replayssm_query_start_loc = input_batch.query_start_loc  # each step uses it up
        if self.deferral:
            self.deferral.rings.allocate_tables(self.max_num_reqs, torch.device(self.device))
        if self.speculation:
            self.speculation.before_step(self, input_batch, every)
        if self.folds and input_batch is self.real_batch:
            step = steps.view_of(every[self.gdn_layers[0].prefix])
            self.folds.before_step(_batch_of(input_batch), step)
        return every

    def _renew_acceptance(self, batch: Any, every: dict[str, Any]) -> None:
        """As building the metadata would have: the layers read how many drafts last stood."""
        buffers = (every[layer.prefix].num_accepted_tokens for layer in self.gdn_layers)
        for buffer in {id(each): each for each in buffers if each is not None}.values():
            rows = buffer[: batch.num_reqs]
            torch.index_select(self.num_accepted_tokens_gpu, 0, batch.idx_mapping, out=rows)

    def postprocess_state(self, *arguments: Any, **named: Any) -> None:
        """After sampling, vLLM notes what was accepted, and takes snapshots for prefix caching."""
        self.real_batch = None
        if self.folds:
            self.folds.after_step()
        # Without drafts it would set counts that are 1 to 1, and copy states onto themselves.
        if self.has_drafts or not (self.reuse and self.reuse.is_on):
            super().postprocess_state(*arguments, **named)
        if self.speculation:
            self.speculation.after_step()
