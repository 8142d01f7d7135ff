"""Paged attention, behind the functions that vLLM's Triton and FlashAttention backends call."""

from collections.abc import Callable
from typing import Any

import torch

from ...hosts import vllm
from .. import plugins, rebind
from ..fallback import or_stock, say_once
from ..rebind import Function
from ..routing import Arguments, in_capture, kernels
from ..seam import Loaded
from . import attention_choice
from .attention_choice import Choice, Site, in_graphs, made, takers
from .served import gdn_layers

_schedules = kernels.attention.schedules

_NEEDED = frozenset(("q", "k", "v", "out", "cu_seqlens_q", "max_seqlen_q", "seqused_k"))
_READ = _NEEDED | {"block_table", "softmax_scale", "causal", "window_size", "sinks", "s_aux"}
_READ |= {"q_descale", "k_descale", "v_descale"}
_STEERING = {  # only the host's own kernels
    *("max_seqlen_k", "seq_threshold_3D", "num_par_softmax_segments", "softmax_segm_output"),
    *("softmax_segm_max", "softmax_segm_expsum", "use_td", "window_aware_segments"),
    *("scheduler_metadata", "fa_version", "num_splits"),
}
_HARMLESS = _READ | _STEERING
# The host's modes, each with the values besides None at which it is off
_MODES: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("alibi_slopes", "output_scale", "qq_bias", "mm_prefix_range"), ()),
    **dict.fromkeys(("rswa_prefix_lens", "rswa_window", "k_scale_cache", "v_scale_cache"), ()),
    **dict.fromkeys(("dynamic_causal", "mask_mod", "aux_tensors"), ()),
    **dict.fromkeys(("softcap", "use_alibi_sqrt", "mm_prefix_clamp_sliding_window"), (0,)),
    "return_softmax_lse": (0,),
    "chunk_lookback": (-1,),
    "kv_quant_mode": (0, 1),  # none, and FP8 with one scale
}


def _is_plain(call: Arguments) -> bool:
    """Causal attention over a paged cache, with no mode and no argument that we do not know."""
    for name in call.keys() - _HARMLESS:
        value = call[name]
        is_off = value is None or (isinstance(value, int | float) and value in _MODES.get(name, ()))
        if name not in _MODES or not is_off:
            return False
    before, after = call.get("window_size") or (-1, -1)
    return (
        call.get("causal") is True
        and (after == 0 or before == after == -1)
        and all(call.get(name) is not None for name in (*_NEEDED, "block_table"))
    )


def _window(call: Arguments) -> int:
    return (call.get("window_size") or (-1, -1))[0] + 1


def _run(**call: Any) -> None:
    kernels.paged_attention(
        *(call[name] for name in ("q", "k", "v", "block_table", "seqused_k", "cu_seqlens_q")),
        max_query_len=call["max_seqlen_q"],
        scale=call.get("softmax_scale"),
        window=_window(call) or None,
        sinks=call.get("sinks", call.get("s_aux")),
        q_scale=call.get("q_descale"),
        k_scale=call.get("k_descale"),
        v_scale=call.get("v_descale"),
        out=call["out"],
    )


def _is_captured(call: Arguments) -> bool:
    lengths = call.get("seqused_k")
    return lengths is not None and in_capture(lengths)


def _routed(name: str, stock: Function) -> Function:
    warmed: set[object] = set()

    def first_choice(site: Site, device: torch.device) -> Choice:
        runs_triton = device.type == "cuda" or kernels.launch.INTERPRETED
        choice = attention_choice.choose(site, kernels.launch.gpu_of(device), bool(gdn_layers))
        is_ours = runs_triton and True in takers(choice)
        if not is_ours or plugins.changed(vllm.VLLM, vllm.ATTENTION, {name: stock}):
            return dict.fromkeys(choice, kernels.tuning.always(False))
        say_once(vllm.VLLM, f"takes steps of {site.shape} from {site.rival}")
        return choice

    def choose(*positional: Any, **call: Any) -> Any:
        if positional or torch.compiler.is_compiling() or not _is_plain(call):
            return NotImplemented
        q, k = call["q"], call["k"]
        if q.ndim != 3 or k.ndim != 4:
            return NotImplemented
        shape = _schedules.Shape(q.shape[1], k.shape[2], k.shape[3], k.dtype, _window(call))
        version = call.get("fa_version", 2) if name == vllm.FLASH else None
        if (choice := made.get(site := Site(shape, vllm.attention_rival(version)))) is None:
            choice = made[site] = first_choice(site, q.device)
        variant = _schedules.variant_for(call["max_seqlen_q"])
        is_ours = choice[variant].at(call["seqused_k"].shape[0])

        # Both write nothing but `out`. So each runs in the warm-up, and not first for a request.
        if (site, variant) not in warmed:
            warmed.add((site, variant))
            if len(takers(choice)) == 2 and not _is_captured(call):
                (stock if is_ours else _run)(**call)
        if not is_ours:
            return NotImplemented
        _run(**call)
        if _is_captured(call):
            in_graphs.setdefault(len(call["seqused_k"]), True)
        return call["out"] if name == vllm.FLASH else None

    def hosts(*positional: Any, **call: Any) -> Any:
        if not torch.compiler.is_compiling() and _is_captured(call):
            in_graphs[len(call["seqused_k"])] = False
        return stock(*positional, **call)

    return or_stock(vllm.VLLM, vllm.ATTENTION, choose, hosts)


def attach_to(name: str) -> Callable[[Loaded], None]:
    def attach(backend: Loaded) -> None:
        made.clear()
        in_graphs.clear()
        if name in backend.namespace:  # FlashAttention is not built for every platform
            rebind.here(backend.namespace, name, lambda stock: _routed(name, stock))

    return attach
