"""Knows each request's age (gdn_decode.deferred), and folds its slot before any other reader.

Without speculation the CPU knows every step in advance, so the ages live there, by request. A slot
that changes hands therefore brings no stale count. The readers are:
- the usual core, for a prompt that resumes or a batch that has become small;
- prefix caching, at the end of a block or of a unit of prefix matching;
- a request that is added anew while it runs, as with streaming input.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from numpy.typing import NDArray

from .. import rebind
from ..rebind import Function
from ..routing import kernels
from . import folds
from .deferred import Core

Requests = NDArray[numpy.integer]  # their rows in the runner's tables
_NONE: Requests = numpy.zeros(0, numpy.int32)


def _staged(numbers: NDArray[numpy.integer], device: torch.device) -> torch.Tensor:
    staged = torch.tensor(numbers, dtype=torch.int32, device="cpu")
    return staged.pin_memory() if device.type == "cuda" else staged  # or the copy would wait


class Ledger:
    def __init__(self, state: Any, layers: Sequence[Any], core: Core):
        self.layers, self.core, self.device = layers, core, torch.device(state.device)
        self.ages, self.columns = numpy.zeros((2, state.max_num_reqs), numpy.int32)
        self.requests: dict[str, int] = {}
        self.leaving: tuple[str, int] | None = None
        self.batch: Any = None  # of the real step in progress
        self.due = _NONE  # after that step
        self.aged = b""  # the last ages that were sent to the GPU, each plus 1
        # Such a scheduler may cancel a block's last step after it has cached the block.
        scheduler = state.vllm_config.scheduler_config
        self.steps_early = int(scheduler.policy != "fcfs" or bool(scheduler.scheduler_cls))

    def fold(self, requests: Requests) -> None:
        if not len(requests) or not len(requests := requests[self.ages[requests] > 0]):
            return
        length = self.layers[0].kv_cache[2].shape[2]
        entries = kernels.deferred.entries_of(self.ages[requests], length)
        plan = _staged(numpy.stack([requests, self.columns[requests], *entries]), self.device)
        rows, columns, start, count = plan.to(self.device, non_blocking=True)
        by_group = {group: self.tables[group].gpu[rows, columns] for group in set(self.groups)}
        slots = torch.stack([by_group[group] for group in self.groups])
        folds.fold(self.layers, slots, slots, start, count, half_reads=self.core.half_reads)
        self.ages[requests] = 0

    def bind(self, kv_cache_config: Any, block_tables: Any) -> None:
        groups = kv_cache_config.kv_cache_groups
        group_of = {name: i for i, group in enumerate(groups) for name in group.layer_names}
        self.groups = [group_of[layer.prefix] for layer in self.layers]
        self.tables = block_tables.block_tables
        self.block_size = groups[self.groups[0]].block_size

    def remove(self, req_id: str) -> None:
        request = self.requests.pop(req_id, None)
        self.leaving = None if request is None else (req_id, request)

    def add(self, req_index: int, new_req_data: Any) -> None:
        if self.leaving and self.leaving[0] == new_req_data.req_id:
            self.fold(numpy.array(self.leaving[1:]))  # its new block table is only staged so far
        self.requests[new_req_data.req_id], self.ages[req_index] = req_index, 0

    def begin_step(self, input_batch: Any, *_: Any, **__: Any) -> None:
        """Before vLLM moves the states of rows that enter another block."""
        self.batch = input_batch
        if input_batch.has_prefill:
            self.fold(input_batch.idx_mapping_np[input_batch.num_scheduled_tokens > 1])

    def send_and_advance(self, requests: Requests) -> None:
        """Most steps only count on. A copy at each would cost a small batch more than it gains."""
        ages = self.ages[requests]
        if ages.tobytes() == self.aged:
            self.core.ages.add_(1)
        else:
            self.core.ages[: len(ages)].copy_(_staged(ages, self.device), non_blocking=True)
        self.ages[requests] = older = ages + 1
        self.aged = older.tobytes()

    def plan_step(self, batch: Any, every: dict[str, Any]) -> None:
        if not len(self.core.ages):  # once, as graphs hold it; not earlier, where sleep frees it
            self.core.ages = torch.zeros(len(self.ages), dtype=torch.int32, device=self.device)
        if batch is not self.batch:  # a dummy run
            return
        metadata = every[self.layers[0].prefix]
        rows = self.core.rows_to_defer(metadata)
        self.fold(batch.idx_mapping_np[rows:])
        if not len(requests := batch.idx_mapping_np[:rows]):
            return
        self.send_and_advance(requests)
        if unit := metadata.replayssm_align_block_size:  # 0 without prefix caching
            positions = batch.num_computed_tokens_np[: len(requests)]
            self.columns[requests] = positions // self.block_size
            self.due = requests[positions % unit >= unit - 1 - self.steps_early]

    def end_step(self, *_: Any, **__: Any) -> None:
        due, self.due, self.batch = self.due, _NONE, None
        self.fold(due)

    def watch(self, state: Any) -> None:
        def first(note: Callable[..., None]) -> rebind.Wrap:
            def wrap(stock: Function) -> Function:
                def call(state: Any, *arguments: Any, **named: Any) -> Any:
                    note(*arguments, **named)
                    return stock(state, *arguments, **named)

                return call

            return wrap

        def planning(stock: Function) -> Function:
            def prepare_attn(state: Any, input_batch: Any, *arguments: Any, **named: Any) -> Any:
                every = stock(state, input_batch, *arguments, **named)
                self.plan_step(input_batch, every)
                return every

            return prepare_attn

        rebind.on_instance(state, "initialize_kv_cache", first(self.bind))
        rebind.on_instance(state, "remove_request", first(self.remove))
        rebind.on_instance(state, "add_request", first(self.add))
        rebind.on_instance(state, "preprocess_state", first(self.begin_step))
        rebind.on_instance(state, "prepare_attn", planning)
        rebind.on_instance(state, "postprocess_state", first(self.end_step))
