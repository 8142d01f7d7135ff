"""Streaming input under speculation with rings: a request that resumes is computed again.

When it paused, its state may have taken in accepted drafts that lie past the stop, and the conv's
history stands at an offset that only a speculative step applies. Neither can be undone.
"""

from types import ModuleType
from typing import Any

from ....hosts.vllm import names
from ... import patching
from ...patching import Function
from .. import host


def _has_rings(scheduler: Any) -> bool:
    """Only the workers know of the flag. A page without rings has two tensors."""
    groups = scheduler.kv_cache_config.kv_cache_groups
    specs = (spec for group in groups for spec in host.binding().cache_specs(group))
    return any(len(getattr(spec, "shapes", ())) > 2 for spec in specs)


def _resume(stock: Function, scheduler: Any, session: Any, update: Any) -> bool:
    resumes, config = stock(scheduler, session, update), scheduler.vllm_config
    if resumes and config.speculative_config and host.is_served(config) and _has_rings(scheduler):
        scheduler._free_request_blocks(session)  # the prefix cache gives most of them back
        scheduler.encoder_cache_manager.free(session)
        session.num_computed_tokens = 0
    return resumes


def install(scheduler: ModuleType) -> None:
    owner = patching.class_with(scheduler, names.SESSION_UPDATE)
    patching.replace(owner, names.SESSION_UPDATE, _resume)
