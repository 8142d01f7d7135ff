"""Quiet allocation: skips the cache's bookkeeping for a request that decodes in mid-block.

With a lean step, `allocate_slots` takes a quarter of a busy engine's time. All that it decides
follows from the blocks in which some token counts lie, and from the number of block hashes. So
while none of those changes, a call that got no new block would again get none, and change nothing.
"""

from types import ModuleType
from typing import Any

from ....features import QUIET_ALLOCATION
from ....hosts.vllm import names
from ... import patching, plugins
from ...fallback import attempt
from ...patching import Function, Hook
from ...states import STATES
from .. import host, qualified

_QUIET = "_gdn_decode_quiet"  # on a request: (a block's start, its end, the number of hashes)
_NEVER = 0, 0, 0


def _skipping(nothing: Any, block_sizes: set[int]) -> Hook:
    def allocate_slots(
        stock: Function, request: Any, num_new_tokens: int, *others: Any, **named: Any
    ) -> Any:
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


def shorten(manager: Any) -> None:
    known = [getattr(host.module("state cache"), name) for name in names.CACHE_MANAGERS]
    groups = manager.coordinator.single_type_managers
    sizes = {group.block_size for group in groups}
    if any(type(group) not in known for group in groups):
        return STATES.withdraw(QUIET_ALLOCATION, "the cache has groups of another kind")
    if manager.enable_caching:  # a finer unit of prefix matching counts as a block
        sizes.add(manager.block_pool.hash_block_size)
    skipped = (
        plugins.methods(x, *names.ALLOCATION) for x in (manager, manager.coordinator, *groups)
    )
    if not any(plugins.changed(QUIET_ALLOCATION, found) for found in skipped):
        hook = _skipping(manager.empty_kv_cache_blocks, sizes)
        patching.replace_on(manager, names.ALLOCATION[0], hook)


def _construct(stock: Function, scheduler: Any, *arguments: Any, **named: Any) -> None:
    stock(scheduler, *arguments, **named)
    qualified.admit(scheduler.vllm_config.model_config)
    if host.is_served(scheduler.vllm_config):
        attempt(QUIET_ALLOCATION, shorten, scheduler.kv_cache_manager)


def install(scheduler: ModuleType) -> None:
    patching.replace(scheduler.Scheduler, "__init__", _construct)
