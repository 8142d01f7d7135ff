"""Graphs for steps of up to 2,048 tokens. Past its 512, vLLM runs the whole model from Python.

They are added where vLLM settles its sizes, as only there can a default be told from a user's
choice. A worker takes them out again unless its GPU gains from them and has the memory to spare.
"""

import importlib
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ... import settings
from ...hosts import vllm
from ...hosts.table import Row
from .. import rebind
from ..fallback import or_stock, say_once
from ..rebind import Function
from ..seam import Loaded

# A step is padded to the next one. Matrix products go by tiles of about 128 rows anyway.
SIZES = (8, 16, 32, 48, 64, 96, 128, 192, 256, 320, 384, 448, *range(512, 2049, 128))

_SIZE_SETTINGS = (
    *("cudagraph_capture_sizes", "max_cudagraph_capture_size"),
    *("prefill_cudagraph_capture_token_sizes", "max_prefill_cudagraph_capture_tokens"),
)
_DECODE_SETTINGS = (
    *("decode_cudagraph_capture_request_sizes", "max_decode_cudagraph_capture_requests"),
    "max_decode_cudagraph_capture_tokens",
)
_STOCK = "_gdn_decode_stock_sizes"  # on the compilation config, which is pickled for the workers

SPARE_BYTES = 4 << 30  # for all graphs, ours and vLLM's, and for a step's scratch memory
COST_BYTES = 1 << 30  # of ours


def _swap(compilation: Any, sizes: dict[str, Any]) -> dict[str, Any]:
    before = {name: getattr(compilation, name) for name in sizes}
    vars(compilation).update(sizes)
    return before


def _add_sizes(config: Any) -> None:
    compilation, parallel = config.compilation_config, config.parallel_config
    prefill = compilation.prefill_cudagraph_capture_token_sizes
    if (
        not prefill  # eager mode
        or not compilation.cudagraph_mode.mixed_mode()
        or not hasattr(config.model_config.hf_text_config, "linear_num_value_heads")
        # The workers must all be ours, and able to agree.
        or parallel.worker_cls not in ("auto", vllm.WORKER)
        or parallel.distributed_executor_backend not in ("uni", "mp")
        or max(parallel.nnodes, parallel.data_parallel_size) > 1
    ):
        return
    most = config.scheduler_config.max_num_batched_tokens
    if added := [size for size in SIZES if prefill[-1] < size <= most]:
        every = sorted({*compilation.cudagraph_capture_sizes, *added})
        sizes = every, every[-1], prefill + added, added[-1]
        vars(compilation)[_STOCK] = _swap(
            compilation, dict(zip(_SIZE_SETTINGS, sizes, strict=True))
        )


def attach(loaded: Loaded) -> None:
    """To a module that vLLM imports just before it settles the sizes."""
    add_sizes = or_stock(vllm.VLLM, vllm.LARGER_GRAPHS, _add_sizes, lambda _: None)

    def wrap(stock: Function) -> Function:
        def settle(config: Any) -> None:
            names = (*_SIZE_SETTINGS, *_DECODE_SETTINGS)
            untouched = all(getattr(config.compilation_config, name) is None for name in names)
            stock(config)
            if untouched:
                add_sizes(config)

        return settle

    namespace = vars(importlib.import_module(loaded.row.modules["config"]))
    rebind.method(namespace, rebind.class_with(namespace, vllm.GRAPH_SIZES), vllm.GRAPH_SIZES, wrap)


def _has_fixed_cache(config: Any) -> bool:
    cache = config.cache_config
    return bool(cache.kv_cache_memory_bytes or cache.num_gpu_blocks_override)


def _spare_bytes(config: Any, for_cache: int, device: torch.device) -> float:
    if _has_fixed_cache(config):
        return torch.cuda.mem_get_info(device)[0] - for_cache
    # The cache may shrink, but must hold a request of the greatest length.
    model, parallel = config.model_config, config.parallel_config
    layers = model.get_num_layers_by_block_type(parallel, "attention") + 1  # one for drafts
    token = 2 * model.get_num_kv_heads(parallel) * model.get_head_size() * model.dtype.itemsize
    return for_cache - 1.1 * model.max_model_len * layers * token


def _all_workers(agree: bool) -> bool:
    """They capture together, so they need the same sizes."""
    world = importlib.import_module("vllm.distributed").get_world_group()
    votes = torch.tensor([int(agree)])
    if world.world_size > 1:
        torch.distributed.all_reduce(votes, torch.distributed.ReduceOp.MIN, world.cpu_group)
    return bool(votes)


def _why_not(gains: Callable[..., bool], worker: Any, for_cache: int) -> str | None:
    config = worker.vllm_config
    layers = config.compilation_config.static_forward_context.values()
    if not all(gains(layer, worker.device) for layer in layers if hasattr(layer, vllm.DECODE)):
        return f"there are no figures for this GPU. {settings.LEAN_STEP}=1 turns them on"
    if _spare_bytes(config, for_cache, worker.device) < SPARE_BYTES:
        return f"they need {SPARE_BYTES >> 30} GiB of memory to spare"
    return None


def watch_memory(row: Row, gains: Callable[[Any, torch.device], bool]) -> None:
    why_not = or_stock(
        vllm.VLLM, vllm.LARGER_GRAPHS, partial(_why_not, gains), lambda *_: "see above"
    )

    def wrap(stock: Function) -> Function:
        def measure(worker: Any) -> int:
            config = worker.vllm_config
            compilation = config.compilation_config
            if _STOCK not in vars(compilation):
                return stock(worker)
            larger = _swap(compilation, vars(compilation).pop(_STOCK))
            for_cache, most = stock(worker), compilation.max_prefill_cudagraph_capture_tokens
            why = why_not(worker, for_cache)
            if not _all_workers(not why):
                say_once(vllm.VLLM, f"adds no prefill graphs: {why or 'another worker cannot'}")
                return for_cache
            _swap(compilation, larger)
            say_once(
                vllm.VLLM,
                f"raises the prefill graphs from {most} to "
                f"{compilation.max_prefill_cudagraph_capture_tokens} tokens. Set any graph size, "
                f"or {settings.LEAN_STEP}=0, to prevent that",
            )
            # An extensible cache is sized later, from what the graphs have left.
            sized_now = not (
                _has_fixed_cache(config) or config.cache_config.enable_extensible_kv_cache
            )
            return for_cache - COST_BYTES * sized_now

        return measure

    if module := sys.modules.get(row.modules["worker"]):
        namespace = vars(module)
        rebind.method(namespace, rebind.class_with(namespace, vllm.MEMORY), vllm.MEMORY, wrap)
