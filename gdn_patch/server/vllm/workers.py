"""What a worker must know before it changes the config: its peers' consent, and its memory."""

import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...hosts.vllm import names


def are_all_ours(config: Any) -> bool:
    """Only then is each of them patched, and sure to vote."""
    parallel = config.parallel_config
    return (
        parallel.worker_cls in ("auto", names.WORKER)
        and parallel.distributed_executor_backend in ("uni", "mp")
        and parallel.nnodes == 1
        and parallel.data_parallel_size_local == parallel.data_parallel_size
    )


def unanimous(own_votes: Sequence[bool], group: str) -> list[bool]:
    """Every worker of vLLM's group of this name must call it, with as many votes."""
    peers = getattr(importlib.import_module("vllm.distributed"), f"get_{group}_group")()
    votes = torch.tensor(own_votes, dtype=torch.int64, device="cpu")
    if peers.world_size > 1:
        torch.distributed.all_reduce(votes, torch.distributed.ReduceOp.MIN, peers.cpu_group)
    return votes.bool().tolist()


def all_agree(agrees: bool, group: str) -> bool:
    return unanimous([agrees], group)[0]


def _token_bytes(config: Any) -> int:
    """In one attention layer's cache."""
    model = config.model_config
    itemsize = 1 if config.cache_config.cache_dtype.startswith("fp8") else model.dtype.itemsize
    return 2 * model.get_num_kv_heads(config.parallel_config) * model.get_head_size() * itemsize


def _block_bytes(config: Any, block: int) -> int:
    layers = config.model_config.get_num_layers_by_block_type(config.parallel_config, "attention")
    return block * (layers + bool(config.num_speculative_tokens)) * _token_bytes(config)


def least_cache_bytes(config: Any, block: int) -> int:
    """With this much, vLLM starts: it needs the longest context, and a block for each sequence."""
    model, drafts = config.model_config, config.num_speculative_tokens
    states = 4 * (3 + drafts)  # of one request, in all cache groups
    blocks = max(
        model.max_model_len // block + 2 + states, config.scheduler_config.max_num_seqs + 1
    )
    return blocks * _block_bytes(config, block)


def _has_fixed_cache(config: Any) -> bool:
    cache = config.cache_config
    return bool(cache.kv_cache_memory_bytes or cache.num_gpu_blocks_override)


def spare_bytes(worker: Any, for_cache: int) -> int:
    """Once vLLM has measured its memory: beside a cache of fixed size, or else by shrinking it."""
    if _has_fixed_cache(config := worker.vllm_config):
        return torch.cuda.mem_get_info(worker.device)[0] - for_cache
    return for_cache - least_cache_bytes(config, config.cache_config.block_size)


def cache_without(config: Any, for_cache: int, taken: int) -> int:
    """An extensible cache is sized later, from what is left by then."""
    is_extensible = getattr(config.cache_config, "enable_extensible_kv_cache", False)
    return for_cache - taken * (not (_has_fixed_cache(config) or is_extensible))


class Memory(NamedTuple):
    cache: float
    spare: float  # beside a cache of fixed size, or else by shrinking it


def expected_memory(
    config: Any, model: torch.nn.Module, device: torch.device, block: int
) -> Memory:
    """A low guess, once the weights are loaded. vLLM itself knows only after compiling."""
    cache, (free, total) = config.cache_config, torch.cuda.mem_get_info(device)
    step = config.scheduler_config.max_num_batched_tokens * config.model_config.get_hidden_size()
    # For libraries, graphs and logits, and for the activations of the largest step
    others = (6 << 30) + 64 * step
    if _has_fixed_cache(config):
        blocks = cache.num_gpu_blocks_override
        fixed = blocks * _block_bytes(config, block) if blocks else cache.kv_cache_memory_bytes
        return Memory(fixed, free - fixed - others)
    weights = max(torch.cuda.memory_reserved(device), sum(p.nbytes for p in model.parameters()))
    left = total * cache.resolved_gpu_memory_utilization - weights
    left = (min(left, free) if cache.enable_extensible_kv_cache else left) - others
    return Memory(left, left - least_cache_bytes(config, block))
