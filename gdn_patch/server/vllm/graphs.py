"""Graphs for steps of up to 2,048 tokens. Past its 512, vLLM runs the whole model from Python.

They are added where vLLM settles its sizes, as only there can a default be told from a user's
choice. A worker takes them out again unless its GPU gains from them and has the memory to spare.
"""

import importlib
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ... import settings
from ...board import BOARD, NO_FIGURES, UNDECIDED, Verdict
from ...hosts import vllm
from ...hosts.table import Row
from .. import rebind
from ..fallback import or_stock, say_once
from ..rebind import Function
from ..routing import Gpu
from ..seam import Loaded
from . import workers
from .layer import is_gdn_model, layers_in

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
_WHY_NOT = "_gdn_decode_why_no_graphs"  # likewise; None if sizes were added
_WIDEST_FULL = "_gdn_decode_widest_full_graph"  # likewise, in a worker that keeps our sizes

SPARE_BYTES = 4 << 30  # for all graphs, ours and vLLM's, and for a step's scratch memory
COST_BYTES = 1 << 30  # of ours


def _swap(compilation: Any, sizes: dict[str, Any]) -> dict[str, Any]:
    before = {name: getattr(compilation, name) for name in sizes}
    vars(compilation).update(sizes)
    return before


def _add_sizes(config: Any) -> str | None:
    """Or give the reason for adding none."""
    compilation = config.compilation_config
    prefill = compilation.prefill_cudagraph_capture_token_sizes
    if not prefill or not compilation.cudagraph_mode.mixed_mode():
        return "vLLM captures no graphs for prompts"
    if not is_gdn_model(config):
        return "the model is of another kind"
    if not workers.are_all_ours(config) or config.parallel_config.data_parallel_size > 1:
        return "they need one node, vLLM's own workers and no data parallelism"
    most = config.scheduler_config.max_num_batched_tokens
    if not (added := [size for size in SIZES if prefill[-1] < size <= most]):
        return "vLLM's own are as large"
    every = sorted({*compilation.cudagraph_capture_sizes, *added})
    sizes = every, every[-1], prefill + added, added[-1]
    vars(compilation)[_STOCK] = _swap(compilation, dict(zip(_SIZE_SETTINGS, sizes, strict=True)))
    return None


def verdict(layer: Any, gpu: Gpu | None, gains: Callable[[Any, Gpu], bool]) -> Verdict:
    compilation, switch = layer.vllm_config.compilation_config, settings.LEAN_STEP
    if why := vars(compilation).get(_WHY_NOT, "the config was made without gdn-decode"):
        return Verdict("off", why)
    if gpu is None and not settings.is_on(os.environ, switch):
        return UNDECIDED
    if gpu and not gains(layer, gpu):
        return Verdict("off", NO_FIGURES, f"on: `tune`, or {switch}=1")
    most = compilation.max_prefill_cudagraph_capture_tokens
    return Verdict("on", f"steps of up to {most} tokens run as graphs", "off: set any graph size")


def attach(loaded: Loaded) -> None:
    """To a module that vLLM imports just before it settles the sizes."""
    add_sizes = or_stock(vllm.VLLM, vllm.LARGER_GRAPHS, _add_sizes, lambda _: "see above")

    def wrap(stock: Function) -> Function:
        def settle(config: Any) -> None:
            names = (*_SIZE_SETTINGS, *_DECODE_SETTINGS)
            untouched = all(getattr(config.compilation_config, name) is None for name in names)
            stock(config)
            # A copy of the config settles again, with the sizes that it now has.
            why = add_sizes(config) if untouched else "you chose graph sizes, or eager mode"
            vars(config.compilation_config).setdefault(_WHY_NOT, why)

        return settle

    namespace = vars(importlib.import_module(loaded.row.modules["config"]))
    rebind.method(namespace, rebind.class_with(namespace, vllm.GRAPH_SIZES), vllm.GRAPH_SIZES, wrap)


def _has_fixed_cache(config: Any) -> bool:
    cache = config.cache_config
    return bool(cache.kv_cache_memory_bytes or cache.num_gpu_blocks_override)


def _spare_bytes(config: Any, for_cache: int, device: torch.device) -> float:
    if _has_fixed_cache(config):
        return torch.cuda.mem_get_info(device)[0] - for_cache
    return for_cache - workers.least_cache_bytes(layers_in(config)[0])  # the cache may shrink


def _why_not(gains: Callable[..., bool], worker: Any, for_cache: int) -> str | None:
    config = worker.vllm_config
    if not all(gains(layer, worker.device) for layer in layers_in(config)):
        return f"{NO_FIGURES}. {settings.LEAN_STEP}=1 turns them on"
    if _spare_bytes(config, for_cache, worker.device) < SPARE_BYTES:
        return f"they need {SPARE_BYTES >> 30} GiB of memory to spare"
    return None


def _splitting_as_stock(stock: Function) -> Function:
    def init(builder: Any, *arguments: Any, **named: Any) -> None:
        stock(builder, *arguments, **named)
        if widest := vars(builder.compilation_config).get(_WIDEST_FULL):
            builder.max_cudagraph_size = widest

    return init


def _keep_attention_as_it_was(row: Row, compilation: Any) -> None:
    """Up to the largest graph, FlashAttention 3 takes scratch for 32 copies of its output.

    Only full graphs need that, and at 2,048 tokens it would be a GiB that nobody counted.
    """
    module = sys.modules.get(row.modules[vllm.FLASH_BACKEND])
    if module and compilation.cudagraph_mode.mixed_mode().name == "PIECEWISE":
        widest = vars(compilation)[_WIDEST_FULL] = compilation.max_cudagraph_capture_size
        given = compilation.max_decode_cudagraph_capture_tokens
        compilation.max_decode_cudagraph_capture_tokens = min(given or widest, widest)
        builder = getattr(module, vllm.FLASH_METADATA)
        rebind.method(vars(module), builder, "__init__", _splitting_as_stock)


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
            if not workers.all_agree(not why, "world"):  # they capture together
                why = why or "another worker cannot"
                say_once(vllm.VLLM, f"adds no prefill graphs: {why}")
                BOARD.withdraw(vllm.LARGER_GRAPHS.name, why)
                return for_cache
            _keep_attention_as_it_was(row, compilation)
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
