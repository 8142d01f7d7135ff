"""vLLM's two attention functions, called as its backends call them."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from gdn_decode.attention.schedules import FEW_QUERIES

from ...hosts.vllm import names
from ..peers import Stock, stock_kernel
from ..timing import Arguments, over
from .layer import Layer

_GRAPH_SPLITS, _LARGEST_GRAPH = 32, 512  # vLLM's defaults; the second counts tokens


def _backend(stock: Stock, role: str) -> Any:
    return importlib.import_module(stock.modules[role])


def _flash_version(stock: Stock, layer: Layer) -> int | None:
    """None where vLLM has none for this layer."""
    if stock.chosen:
        return next((n for n in (2, 3, 4) if names.attention_rival(n) == stock.chosen), None)
    backend = _backend(stock, names.FLASH_BACKEND)
    version = backend.get_flash_attn_version() if hasattr(backend, names.FLASH) else None
    return None if version == 2 and (layer.fp8 or layer.sinks) else version


def rivals(stock: Stock | None, layer: Layer) -> dict[str, str]:
    """Each run's name in a tuning table."""
    if not stock or names.TRITON_BACKEND not in stock.modules:
        return {}
    version = _flash_version(stock, layer)
    flash = {"flash": names.attention_rival(version)} if version else {}
    return flash if flash and stock.chosen else flash | {"triton": names.attention_rival(None)}


def _common(x: Arguments) -> Arguments:
    _, block, H, D = x["k_cache"].shape
    scales = {f"{n}_descale": x.get(f"{n}_scale", torch.ones((), device="cuda")) for n in "qkv"}
    return {name: scale.expand(len(x["seq_lens"]), H) for name, scale in scales.items()} | {
        **{name: x[name] for name in ("q", "out", "cu_seqlens_q", "block_table")},
        "k": x["k_cache"],
        "v": x["v_cache"],
        "seqused_k": x["seq_lens"],
        "max_seqlen_q": x["max_query_len"],
        "max_seqlen_k": x["block_table"].shape[1] * block,
        "softmax_scale": D**-0.5,
        "causal": True,
        "window_size": (x["window"] - 1, 0) if x["window"] else (-1, -1),
        "softcap": 0,
    }


def _triton(stock: Stock, layer: Layer, layers: list[Arguments]) -> list[Arguments]:
    backend = _backend(stock, names.TRITON_BACKEND)
    most_requests = backend.MIN_LAUNCH_GRID_SIZE_2D // layer.H
    segments = backend.NUM_PAR_SOFTMAX_SEGMENTS
    rows = min(len(layers[0]["q"]), 16 * most_requests), layer.HQ, segments
    shared = {
        "seq_threshold_3D": most_requests,
        "num_par_softmax_segments": segments,
        "softmax_segm_output": torch.empty(*rows, 1 << (layer.D - 1).bit_length(), device="cuda"),
        "softmax_segm_max": torch.empty(rows, device="cuda"),
        "softmax_segm_expsum": torch.empty(rows, device="cuda"),
    }
    if layer.fp8 and hasattr(backend, "get_kv_quant_mode"):
        shared["kv_quant_mode"] = backend.get_kv_quant_mode("fp8")
    return [
        _common(x) | shared | {"sinks": x["sinks"], "q_descale": x.get("q_scale")} for x in layers
    ]


def _flash(stock: Stock, layer: Layer, layers: list[Arguments]) -> list[Arguments]:
    first, version = _common(layers[0]), _flash_version(stock, layer)
    longest, is_small = int(first["seqused_k"].max()), len(first["q"]) <= _LARGEST_GRAPH
    shared: Arguments = {"fa_version": version}
    if not is_small or first["max_seqlen_q"] > FEW_QUERIES:  # no graph hides these steps' lengths
        shared["max_seqlen_k"] = longest
    if version == 3:  # its plan is made once a step, outside the graph
        shared["num_splits"] = _GRAPH_SPLITS * is_small
        shared["scheduler_metadata"] = _backend(stock, names.FLASH_BACKEND).get_scheduler_metadata(
            batch_size=len(first["seqused_k"]),
            max_seqlen_k=longest,
            num_heads_q=layer.HQ,
            num_heads_kv=layer.H,
            headdim=layer.D,
            cache_seqlens=first["seqused_k"],
            qkv_dtype=layer.shape.cache_dtype,
            page_size=layer.block,
            num_splits=shared["num_splits"],
            **{n: first[n] for n in ("max_seqlen_q", "cu_seqlens_q", "causal", "window_size")},
        )
    return [_common(x) | shared | {"s_aux": x["sinks"]} for x in layers]


_PEERS = {
    "flash": (names.FLASH_BACKEND, names.FLASH, _flash),
    "triton": (names.TRITON_BACKEND, names.UNIFIED, _triton),
}


def runs(
    stock: Stock | None, layer: Layer, layers: list[Arguments]
) -> dict[str, Callable[[], object]]:
    """Each goes through `layers`, which must have the same lengths."""
    found: dict[str, Callable[[], object]] = {}
    for name in rivals(stock, layer):
        assert stock
        role, function, translate = _PEERS[name]
        found |= over(translate(stock, layer, layers), {name: stock_kernel(stock, role, function)})
    return found
