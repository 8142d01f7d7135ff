"""Lets the layers of one forward pass use the groups of requests that the first of them found."""

from typing import Any, NamedTuple

from torch import Tensor

from ...own_kernels import kernels
from ..graphs import in_capture
from ..routing import Arguments
from . import host

_FOUND = "_gdn_decode_groups"  # on vLLM's forward context, so that they end with the pass
_TABLES = "block_table", "seqused_k", "cu_seqlens_q"


class _Found(NamedTuple):
    tables: list[Tensor]  # held, so that no others can take their addresses
    workspace: Tensor
    caches: set[int]  # of the layers that have used them


def arguments_for(call: Arguments) -> dict[str, Any]:
    """A layer that comes a second time begins another step, as a drafter's does."""
    q, k, queries = call["q"], call["k"], call["max_seqlen_q"]
    every = vars(host.module("layer").get_forward_context()).setdefault(_FOUND, {})
    tables = [call[name] for name in _TABLES]
    places = ((table.data_ptr(), table.shape, table.stride()) for table in tables)
    batch = *places, q.shape, k.shape[1:], k.dtype, queries, in_capture(q)
    if not (same_batch := batch in every and k.data_ptr() not in every[batch].caches):
        workspace = kernels.attention.new_workspace(
            q, k, max_query_len=queries, share_prefixes=True
        )
        every[batch] = _Found(tables, workspace, set())
    every[batch].caches.add(k.data_ptr())
    return {"share_prefixes": True, "same_batch": same_batch, "workspace": every[batch].workspace}
