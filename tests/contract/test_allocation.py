"""Quiet allocation, in vLLM's cache manager."""

import itertools
import random
from collections import deque

import torch
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as kinds
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request, RequestStatus

import gdn_patch
from gdn_patch.server.vllm.engine import allocation
from support.cache_audit import audit


def make_manager(caching, drafts, retention, hashes, block=16):
    def group(spec, owner, *params):
        config = kv.ManagerConfig(owner, owner.Params(*params))
        return kv.KVCacheGroup({str(spec): spec}, config, spec.block_size)

    attention = kv.AttentionSpec(block, num_kv_heads=1, head_size=1, dtype=torch.float32)
    kind = kv.MambaAttentionBackendEnum.GDN_ATTN
    state = kv.MambaSpec(block if caching else 256, ((1,),), (torch.float32,), mamba_type=kind)
    groups = [
        group(attention, kinds.FullAttentionManager),
        group(state, kinds.MambaManager, caching, drafts, 1, 4),
    ]
    config = kv.KVCacheConfig(30, [], groups, prefix_cache_retention_interval=retention)
    manager = KVCacheManager(
        *(config, 256, state.block_size, 16),
        **{"enable_caching": caching, "num_hash_lookahead_tokens": hashes},
        enable_mamba_shared_prefix_checkpoint=block > 16,
    )
    allocation.shorten(manager)
    return manager


def serve(manager, drafts, hashes, lag, draw):
    """As a scheduler that is `lag` steps ahead of the results, with too few blocks."""
    kv_cache_utils.init_none_hash(sha256)
    hasher = kv_cache_utils.get_request_block_hasher(16, sha256, hashes)
    waiting, running, results = deque(), [], deque()
    for number in range(10):
        prompt = [number % 2] * draw.randint(1, 50)
        waiting.append(Request(str(number), prompt, SamplingParams(), None, block_hasher=hasher))

    def leave(request):
        running.remove(request)
        manager.free(request)
        request.status, request.num_computed_tokens = RequestStatus.PREEMPTED, 0
        request.num_in_flight_tokens = 0
        for step in results:
            step.pop(request, None)

    for _ in range(250):
        manager.new_step_starts()
        manager.take_kv_cache_block_copies()
        step = {}
        for request in list(running):
            new = 1 + draw.randint(0, drafts)
            if manager.allocate_slots(request, new, num_lookahead_tokens=drafts):
                step[request] = new, draw.randint(0, new - 1)  # and how many are rejected
            else:
                leave(request)
                waiting.appendleft(request)
        if waiting:
            hit, known, _ = manager.get_computed_blocks(request := waiting[0])
            new = request.num_tokens - known
            if manager.allocate_slots(request, new, known, hit, num_lookahead_tokens=drafts):
                request.status, request.num_computed_tokens = RequestStatus.RUNNING, known
                running.append(waiting.popleft())
                step[request] = new, None
        for request, (new, _) in step.items():
            request.num_computed_tokens += new
            request.num_in_flight_tokens += new
        results.append(step)
        for request, (new, rejected) in results.popleft().items() if len(results) > lag else ():
            request.num_in_flight_tokens -= new
            request.num_computed_tokens -= rejected or 0
            request.append_output_token_ids([0] * (1 if rejected is None else new - rejected))
            if request.num_output_tokens > 60:
                leave(request)


def test_each_call_that_is_skipped_would_have_done_nothing():
    gdn_patch.patch()
    set_ups = itertools.product((True, False), (0, 3), (0, None), (0, 5), (0, 1))
    for seed, (caching, drafts, retention, hashes, lag) in enumerate(set_ups):
        if caching or not (retention is None or hashes):
            counts = audit(manager := make_manager(caching, drafts, retention, hashes))
            serve(manager, drafts, hashes, lag, random.Random(seed))
            assert counts["skipped"] > 20


def test_so_it_is_where_prefixes_match_within_a_block():
    gdn_patch.patch()
    for seed, (drafts, hashes, lag) in enumerate(itertools.product((0, 3), (0, 1), (0, 1))):
        counts = audit(manager := make_manager(True, drafts, 0, hashes, block=64))
        serve(manager, drafts, hashes, lag, random.Random(seed))
        assert counts["skipped"] > 20
