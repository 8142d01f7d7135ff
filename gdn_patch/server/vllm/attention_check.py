"""Compares paged attention with vLLM's, on made-up calls that are like a real one."""

import math
from typing import Any

import torch

from ..checks import CHECKS, comparison
from ..checks.comparison import Draw, Results
from ..core.attention import Wins
from ..patching import Function
from ..routing import Arguments

_CONTEXT = 700  # tokens, unless the window is longer
_MOST_TOKENS, _MOST_QUERIES = 1024, 520


def _made_up(
    call: Arguments, requests: int, queries: int, shares: bool, draw: Draw
) -> dict[str, Any]:
    """The first request has no context, so that one key more or less shows."""
    block, lengths = call["k"].shape[1], call["seqused_k"]
    longest = _CONTEXT + min(max(call.get("window_size") or (0,)), _CONTEXT * 4)
    longest += 2 * block * shares
    blocks = math.ceil(longest / block)
    made = {name: draw.rows(call[name], requests * queries) for name in ("q", "out")}
    made |= {name: draw.pool(call[name], blocks + 1) for name in "kv"}
    made["block_table"] = draw.integers(call["block_table"], 1, blocks + 1, requests, blocks)
    if shares:
        made["block_table"][:, : blocks // 2] = 1
    made["seqused_k"] = draw.integers(lengths, queries, longest + 1, requests)
    made["seqused_k"][0] = queries + 1
    made["cu_seqlens_q"] = torch.arange(requests + 1).to(call["cu_seqlens_q"]) * queries
    for name in ("q_descale", "k_descale", "v_descale"):
        if (scale := call.get(name)) is not None and scale.ndim == 2:
            made[name] = scale[:1].expand(requests, -1)
    steering = {"scheduler_metadata": None, "num_splits": 1, "max_seqlen_k": longest}
    steering = {name: value for name, value in steering.items() if name in call}
    return {**call, **made, **steering, "max_seqlen_q": queries}


def compare(stock: Function, ours: Function, call: Arguments, wins: Wins) -> None:
    """In each size that ours may take."""

    def run(size: tuple[int, int], draw: Draw, is_ours: bool) -> Results:
        made = _made_up(call, *size, shares := wins.shares(*size), draw)
        if is_ours:
            ours(made, share_prefixes=shares)
        else:
            stock(**made)
        return {"the output": made["out"]}

    sizes = dict.fromkeys(
        (min(requests, _MOST_TOKENS // queries), queries)
        for variant in wins.apart
        for queries in [int(min(variant.most_queries, _MOST_QUERIES))]
        for requests in CHECKS.sizes
        if wins.takes(requests, queries)
    )
    tolerance = comparison.tolerance_for(call["k"].dtype)
    comparison.compare(run, sizes, call["q"].device, tolerance=tolerance)
