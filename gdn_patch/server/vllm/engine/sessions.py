"""Streaming input under speculation: a request that resumes is computed again.

When it paused, its state may have taken in accepted drafts that lie past the stop, and the conv's
history stands at an offset that only a speculative step applies. Neither can be undone.
"""

from types import ModuleType
from typing import Any

from ....features import SPECULATION
from ....hosts.vllm import names
from ... import patching
from ...patching import Function
from ...states import STATES
from .. import host, qualified


def _resume(stock: Function, scheduler: Any, session: Any, update: Any) -> bool:
    resumes, config = stock(scheduler, session, update), scheduler.vllm_config
    qualified.admit(config.model_config)
    if resumes and config.speculative_config and STATES.has(SPECULATION) and host.is_served(config):
        scheduler._free_request_blocks(session)  # the prefix cache gives most of them back
        scheduler.encoder_cache_manager.free(session)
        session.num_computed_tokens = 0
        if not scheduler.connector:  # rings are counted by blocks, so the worker must free its own
            scheduler.reset_preempted_req_ids.add(session.request_id)
    return resumes


def install(scheduler: ModuleType) -> None:
    owner = patching.class_with(scheduler, names.SESSION_UPDATE)
    patching.replace(owner, names.SESSION_UPDATE, _resume)
