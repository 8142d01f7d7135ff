"""Skips the cache's bookkeeping for a request that is decoding in the middle of a block.

With a lean step, `allocate_slots` takes a quarter of a busy engine's time. All that it decides
follows from the blocks in which some token counts lie, and from the number of block hashes. So
while none of those changes, a call that got no new block would again get none, and change nothing.
"""

import importlib
from typing import Any

from ...hosts import vllm
from ...hosts.table import Row
from .. import plugins, rebind
from ..fallback import or_stock, say_once
from ..rebind import Function
from ..seam import Loaded
from .layer import methods

_QUIET = "_gdn_decode_quiet"  # on a request: (a block's start, its end, the number of hashes)
_NEVER = 0, 0, 0


def _skipping(manager: Any, stock: Function, block_sizes: set[int]) -> Function:
    nothing = manager.empty_kv_cache_blocks

    def allocate_slots(request: Any, num_new_tokens: int, *others: Any, **named: Any) -> Any:
        lookahead, computed = named.get("num_lookahead_tokens"), request.num_computed_tokens
        start, end, hashes = getattr(request, _QUIET, _NEVER)
        # Admission, also after a preemption, has further arguments.
        if others or len(named) != 1 or lookahead is None or computed + 1 < request.num_tokens:
            setattr(request, _QUIET, _NEVER)
            return stock(request, num_new_tokens, *others, **named)
        low = min(computed - request.num_in_flight_tokens, request.num_tokens) - 1
        high = computed + num_new_tokens + lookahead
        if start < low and high < end and hashes == len(request.block_hashes) and num_new_tokens:
            return nothing
        blocks = stock(request, num_new_tokens, **named)
        start = max(low // size * size for size in block_sizes)
        end = min(low // size * size + size for size in block_sizes)
        quiet = blocks is nothing and start < low and high < end
        setattr(request, _QUIET, (start, end, len(request.block_hashes)) if quiet else _NEVER)
        return blocks

    return allocate_slots


def _shorten(row: Row, manager: Any) -> None:
    specs = (s for group in manager.kv_cache_config.kv_cache_groups for s in group.distinct_specs)
    if not any(spec.mamba_type.name == "GDN_ATTN" for spec in specs if hasattr(spec, "mamba_type")):
        return
    module, groups = importlib.import_module(row.modules["state cache"]), manager.coordinator
    known = [getattr(module, name) for name in vllm.CACHE_MANAGERS]
    sizes = {group.block_size for group in groups.single_type_managers}
    if any(type(group) not in known for group in groups.single_type_managers) or (
        manager.enable_caching and sizes != {manager.block_pool.hash_block_size}
    ):
        why = "the cache has groups of another kind, or matches prefixes within a block"
        return say_once(vllm.VLLM, f"runs without {vllm.QUIET_ALLOCATION.name}: {why}")
    skipped = [
        methods(x, *vllm.ALLOCATION) for x in (manager, groups, *groups.single_type_managers)
    ]
    if not any(plugins.changed(vllm.VLLM, vllm.QUIET_ALLOCATION, found) for found in skipped):
        manager.allocate_slots = _skipping(manager, manager.allocate_slots, sizes)


def attach(cache: Loaded) -> None:
    shorten = or_stock(vllm.VLLM, vllm.QUIET_ALLOCATION, _shorten, lambda *_: None)

    def wrap(stock: Function) -> Function:
        def init(manager: Any, *arguments: Any, **named: Any) -> None:
            stock(manager, *arguments, **named)
            shorten(cache.row, manager)

        return init

    owner = rebind.class_with(cache.namespace, vllm.ALLOCATION[0])
    rebind.method(cache.namespace, owner, "__init__", wrap)
