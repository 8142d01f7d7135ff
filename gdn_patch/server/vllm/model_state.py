"""Our one subclass of vLLM's model state: all that happens around a step, in its order.

It is imported only by a worker that uses it.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ...features import REPEATED_STEPS
from ..core.fold_planner import Batch, Cache, FoldPlanner
from ..core.rings import Rings
from ..states import STATES
from . import host, steps
from .drafts import Speculation
from .engine.step_reuse import StepReuse
from .layer import view_of

Stock: Any = host.module("model state").MambaHybridModelState


def _batch_of(batch: Any) -> Batch:
    return Batch(batch.idx_mapping_np, batch.num_computed_tokens_np, batch.num_scheduled_tokens)


class GdnModelState(Stock):
    folds: FoldPlanner | None = None  # deferred writes without drafts
    speculation: Speculation | None = None  # and with them
    reuse: StepReuse | None = None
    has_drafts = False
    real_batch: Any = None  # of the step in progress; dummy runs skip `preprocess_state`

    def start(self, rings: Rings | None) -> None:
        config = self.vllm_config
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

    def initialize_kv_cache(self, kv_cache_config: Any, block_tables: Any) -> None:
        if self.folds:
            every = kv_cache_config.kv_cache_groups
            group_of = {name: i for i, group in enumerate(every) for name in group.layer_names}
            groups = [group_of[layer.prefix] for layer in self.gdn_layers]

            def slots(requests: Tensor, columns: Tensor) -> Tensor:
                tables = block_tables.block_tables
                by_group = {group: tables[group].gpu[requests, columns] for group in set(groups)}
                return torch.stack([by_group[group] for group in groups])

            self.folds.cache = Cache(slots, every[groups[0]].block_size)
        super().initialize_kv_cache(kv_cache_config, block_tables)

    def remove_request(self, req_id: str) -> None:
        if self.folds:
            self.folds.remove(req_id)
        super().remove_request(req_id)

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        if self.folds:
            self.folds.add(new_req_data.req_id, req_index)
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
        if self.speculation:
            self.speculation.before_step(self, input_batch, every)
        if self.folds:
            self.folds.allocate_ages()
            if input_batch is self.real_batch:
                metadata = every[self.gdn_layers[0].prefix]
                step, cached_every = steps.view_of(metadata), metadata.replayssm_align_block_size
                self.folds.before_step(_batch_of(input_batch), step, cached_every)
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
