"""Paged attention, behind the functions that vLLM's Triton and FlashAttention backends call."""

import functools
from types import ModuleType
from typing import Any

import torch

from ... import vllm_config
from ...calibration.needs import Need
from ...features import ATTENTION
from ...hosts.vllm import names
from ...own_kernels import Gpu, kernels
from ...verdicts import UNDECIDED, Verdict
from .. import checks, patching, plugins
from ..checks import CHECKS
from ..core import attention as policy
from ..core.attention import Site, Wins
from ..fallback import attempt
from ..graphs import in_capture
from ..patching import Function
from ..routing import Arguments, kind_of, runs_triton, why_invariance_forbids
from ..states import STATES
from . import attention_check, host, mixed_attention, prefix_groups
from .facts import Engine, Start

_schedules = kernels.attention.schedules

sites: dict[Site, Wins] = {}  # those that were called
in_graphs: dict[int, bool] = {}  # by requests: whether ours took every call that was captured
_warmed: set[object] = set()

_NEEDED = frozenset(("q", "k", "v", "out", "cu_seqlens_q", "max_seqlen_q", "seqused_k"))
_READ = _NEEDED | {"block_table", "softmax_scale", "causal", "window_size", "sinks", "s_aux"}
_READ |= {"q_descale", "k_descale", "v_descale"}
_OF_A_KIND = sorted(_READ - {"max_seqlen_q"})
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


def _run(call: Arguments, **sharing: Any) -> None:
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
        **sharing,
    )


def _run_in_two(
    stock: Function, call: Arguments, leading: mixed_attention.Leading, shares: bool
) -> None:
    own = mixed_attention.call_for(call, leading)
    # Taken any later, the workspace could be the scratch that the host's kernel is still using.
    if shares:
        scratch = prefix_groups.arguments_for(own)
    else:
        new = kernels.attention.new_workspace(own["q"], own["k"], max_query_len=leading.queries)
        scratch = {"workspace": new}
    prompts = functools.partial(stock, **mixed_attention.call_after(call, leading))
    mixed_attention.at_once(prompts, functools.partial(_run, own, **scratch), call["q"].device)


def _warm_up(stock: Function, call: Arguments, wins: Wins, is_ours: bool, shares: bool) -> None:
    """Compiles and measures the kernels that may get a later step. They write only `out`."""
    for variant in wins.shared:
        first_token = mixed_attention.Leading(rows=1, tokens=1, queries=variant.most_queries)
        _run(mixed_attention.call_for(call, first_token), share_prefixes=True)
    if is_ours:
        stock(**call)
    if not is_ours or shares:
        _run(call)


def _first_call(name: str, stock: Function, site: Site, device: torch.device) -> Wins:
    gpu = kernels.launch.gpu_of(device)
    wins = policy.wins_at(site, gpu, STATES.has_gdn_layers, STATES.caches_prefixes)
    if not (runs_triton(device) and wins.has_any) or plugins.changed(ATTENTION, {name: stock}):
        return policy.NO_WINS
    STATES.say_once(f"takes steps of {site.shape} from {site.rival}")
    return wins


def _take(name: str, stock: Function, call: Arguments) -> bool:
    if not _is_plain(call) or (q := call["q"]).ndim != 3 or (k := call["k"]).ndim != 4:
        return False
    shape = _schedules.Shape(q.shape[1], k.shape[2], k.shape[3], k.dtype, _window(call))
    version = call.get("fa_version", 2) if name == names.FLASH else None
    if (wins := sites.get(site := Site(shape, names.attention_rival(version)))) is None:
        wins = sites[site] = _first_call(name, stock, site, q.device)
    if wins is policy.NO_WINS:
        return False
    step = len(call["seqused_k"]), call["max_seqlen_q"]
    is_ours = wins.takes(*step)

    if checks.is_needed(ATTENTION):
        kind = site, kind_of({name: call.get(name) for name in _OF_A_KIND})
        compare = functools.partial(attention_check.compare, stock, _run, call, wins)
        is_ours = CHECKS.allows(ATTENTION, kind, q, compare) and is_ours

    kernel = site, _schedules.variant_for(step[1])
    if STATES.warming_up or kernel not in _warmed:
        _warmed.add(kernel)
        if not in_capture(q):
            _warm_up(stock, call, wins, is_ours, wins.shares(*step))
    if is_ours:
        _run(call, **prefix_groups.arguments_for(call) if wins.shares(*step) else {})
        return True
    leading = mixed_attention.leading_rows(call)
    if leading and wins.takes(leading.rows, leading.queries):
        _run_in_two(stock, call, leading, wins.shares(leading.rows, leading.queries))
        return True
    return False


def _attend(name: str, stock: Function, *positional: Any, **call: Any) -> Any:
    if torch.compiler.is_compiling():
        return stock(*positional, **call)
    is_ours = not positional and bool(attempt(ATTENTION, _take, name, stock, call))
    if (lengths := call.get("seqused_k")) is not None and in_capture(lengths):
        in_graphs[len(lengths)] = is_ours and in_graphs.get(len(lengths), True)
    if not is_ours:
        return stock(*positional, **call)
    return call["out"] if name == names.FLASH else None


def _install(backend: ModuleType, name: str) -> None:
    for found in (sites, in_graphs, _warmed):
        found.clear()
    if name in vars(backend):  # FlashAttention is not built for every platform
        patching.replace(backend, name, lambda *given, **named: _attend(name, *given, **named))


def install_behind_triton(backend: ModuleType) -> None:
    _install(backend, names.UNIFIED)


def install_behind_flash(backend: ModuleType) -> None:
    _install(backend, names.FLASH)


def _likely_site(config: Any, gpu: Gpu) -> Site | None:
    """Before any attention layer is built. None for another backend or cache."""
    model, parallel = config.model_config, config.parallel_config
    dtype = getattr(torch, vllm_config.cache_dtype(config), None)
    if dtype not in (model.dtype, torch.float8_e4m3fn):
        return None
    is_fp8 = dtype != model.dtype
    heads = model.get_num_attention_heads(parallel), model.get_num_kv_heads(parallel)
    shape = _schedules.Shape(*heads, model.get_head_size(), dtype)
    prefers_flash = gpu.arch == 90 or not (is_fp8 or gpu.arch in range(100, 120))
    usual = "TRITON_ATTN" if gpu.backend != "cuda" else "FLASH_ATTN" if prefers_flash else None
    backend = getattr(config.attention_config.backend, "name", usual)
    on_hopper = host.release().fp8_flash_version if is_fp8 else 3
    version = config.attention_config.flash_attn_version or (on_hopper if gpu.arch == 90 else 2)
    versions = {"TRITON_ATTN": None, "FLASH_ATTN": version}
    return Site(shape, names.attention_rival(versions[backend])) if backend in versions else None


def decide(start: Start, gpu: Gpu | None) -> Verdict:
    if why := why_invariance_forbids():
        return Verdict("off", why)
    if gpu is None:
        return UNDECIDED
    found = sites
    if not start.is_running:
        site, caches = _likely_site(start.config, gpu), host.caches_prefixes(start.config)
        found = {site: policy.wins_at(site, gpu, True, caches)} if site else {}
    if not found:
        why = "it stands behind only the backends FLASH_ATTN and TRITON_ATTN, with a plain cache"
        return Verdict("off", why)
    return policy.verdict(found, gpu)


def needs(engine: Engine, gpu: Gpu) -> list[Need]:
    site = None if why_invariance_forbids() else _likely_site(engine.config, gpu)
    caches = host.caches_prefixes(engine.config)
    return policy.needs(site, gpu, engine.drafts, caches) if site else []
