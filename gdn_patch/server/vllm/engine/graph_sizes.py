"""Graphs for steps of up to 2,048 tokens. Past its 512, vLLM runs the whole model from Python.

They are added where vLLM settles its sizes, as only there can a default be told from a user's
choice. A worker takes them out again unless its GPU gains from them and has the memory to spare.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from .... import settings
from ....calibration.needs import Need
from ....features import LARGER_GRAPHS
from ....hosts.vllm import names
from ....own_kernels import Gpu
from ....verdicts import NO_FIGURES, UNDECIDED, Verdict
from ... import patching
from ...core import prompts
from ...fallback import attempt
from ...patching import Function
from ...states import STATES
from .. import facts, host, workers

# A step is padded to the next one. Matrix products go by tiles of about 128 rows anyway.
SIZES = (8, 16, 32, 48, 64, 96, 128, 192, 256, 320, 384, 448, *range(512, 2049, 128))

# On the compilation config, which is pickled for the workers
_STOCK = "_gdn_decode_stock_sizes"  # while ours are in their place
_WHY_NOT = "_gdn_decode_why_no_graphs"  # empty if sizes were added

SPARE_BYTES = 4 << 30  # for all graphs, ours and vLLM's, and for a step's scratch memory
COST_BYTES = 1 << 30  # of ours
UNREVIEWED_COST_BYTES = 3 << 30  # with attention's scratch memory for them
_FAILED = "a check failed, as logged above"


def _swap(compilation: Any, sizes: dict[str, Any]) -> dict[str, Any]:
    before = {name: getattr(compilation, name) for name in sizes}
    vars(compilation).update(sizes)
    return before


def _why_no_piecewise_graphs(compilation: Any) -> str:
    """Attention stays outside those, so it needs nothing for the larger sizes."""
    is_piecewise = compilation.cudagraph_mode.mixed_mode().name == "PIECEWISE"
    if is_piecewise and compilation.prefill_cudagraph_capture_token_sizes:
        return ""
    return "vLLM captures no piecewise graphs for prompts"


def _add_sizes(config: Any) -> str:
    """Or give the reason for adding none."""
    compilation = config.compilation_config
    if why := _why_no_piecewise_graphs(compilation):
        return why
    if not host.is_served(config):
        return "the model is of another kind"
    if not workers.are_all_ours(config) or config.parallel_config.data_parallel_size > 1:
        return "they need one node, vLLM's own workers and no data parallelism"
    prefill = compilation.prefill_cudagraph_capture_token_sizes
    most = config.scheduler_config.max_num_batched_tokens
    if not (added := [size for size in SIZES if prefill[-1] < size <= most]):
        return "vLLM's own are as large"
    every = sorted({*compilation.cudagraph_capture_sizes, *added})
    sizes = zip(names.GRAPH_SETTINGS, (every, every[-1], prefill + added, added[-1]), strict=True)
    vars(compilation)[_STOCK] = _swap(compilation, dict(sizes))
    return ""


def _settle_sizes(stock: Function, config: Any, *others: Any, **named: Any) -> None:
    every = *names.GRAPH_SETTINGS, *names.DECODE_GRAPH_SETTINGS
    untouched = all(getattr(config.compilation_config, name) is None for name in every)
    stock(config, *others, **named)
    why = (
        attempt(LARGER_GRAPHS, _add_sizes, config)
        if untouched
        else "you chose graph sizes, or eager mode"
    )
    # A copy of the config settles again, with the sizes that it now has.
    vars(config.compilation_config).setdefault(_WHY_NOT, _FAILED if why is None else why)


def install_in_config(_: ModuleType) -> None:
    """vLLM imports that module just before it settles the sizes."""
    patching.replace(host.class_with("config", names.GRAPH_SIZES), names.GRAPH_SIZES, _settle_sizes)


def _why_this_worker_cannot(worker: Any, for_cache: int) -> str:
    config = worker.vllm_config
    if why := _why_no_piecewise_graphs(config.compilation_config):
        return why
    # On a slower GPU than those measured, padding a step might cost more than a graph saves.
    if not any(prompts.wins(facts.of_unbuilt_layer(config), worker.device).values):
        return f"{NO_FIGURES}. {settings.LEAN_STEP}=1 turns them on"
    has_room = workers.spare_bytes(worker, for_cache) >= SPARE_BYTES
    return "" if has_room else f"they need {SPARE_BYTES >> 30} GiB of memory to spare"


def settle(worker: Any, measure: Callable[[], int]) -> int:
    """vLLM measures with its own sizes. Gives the bytes that are left for the cache."""
    config = worker.vllm_config
    compilation = config.compilation_config
    if _STOCK not in vars(compilation):
        return measure()
    larger = _swap(compilation, vars(compilation).pop(_STOCK))
    for_cache = measure()
    why = attempt(LARGER_GRAPHS, _why_this_worker_cannot, worker, for_cache)
    # They capture together. So each votes, even one whose stage has no GDN layer.
    if not workers.all_agree(why == "", "world"):
        STATES.withdraw(LARGER_GRAPHS, _FAILED if why is None else why or "another worker cannot")
        return for_cache
    # Full graphs stay as narrow as attention's builders are told.
    widest = compilation.max_cudagraph_capture_size
    given = compilation.max_decode_cudagraph_capture_tokens
    compilation.max_decode_cudagraph_capture_tokens = min(given or widest, widest)
    vars(compilation)[_STOCK] = _swap(compilation, larger)
    STATES.say_once(
        f"raises the prefill graphs to {compilation.max_prefill_cudagraph_capture_tokens} "
        f"tokens. Set any graph size, or {settings.LEAN_STEP}=0, to prevent that"
    )
    if LARGER_GRAPHS.name in STATES.unreviewed:  # there it changes only public settings
        return workers.cache_without(config, for_cache, UNREVIEWED_COST_BYTES)
    groups = host.class_with("attention groups", names.BUILDERS)
    patching.replace(groups, names.BUILDERS, _make_builders)
    return workers.cache_without(config, for_cache, COST_BYTES)


def _make_builders(
    stock: Function, group: Any, vllm_config: Any, *others: Any, **named: Any
) -> Any:
    """Backends keep memory for each size up to the largest graph, though only full ones need it."""
    compilation = vllm_config.compilation_config
    ours = _swap(compilation, vars(compilation).get(_STOCK, {}))
    try:
        return stock(group, vllm_config, *others, **named)
    finally:
        _swap(compilation, ours)


def decide(engine: facts.Engine, gpu: Gpu | None) -> Verdict:
    compilation = engine.config.compilation_config
    if why := vars(compilation).get(_WHY_NOT, "the config was made without gdn-decode"):
        return Verdict("off", why)
    if gpu is None and not prompts.is_forced():
        return UNDECIDED
    if gpu and not any(prompts.wins(engine.layer, gpu).values):
        return Verdict("off", NO_FIGURES, f"on: `tune`, or {settings.LEAN_STEP}=1")
    most = compilation.max_prefill_cudagraph_capture_tokens
    return Verdict("on", f"steps of up to {most} tokens run as graphs", "off: set any graph size")


def needs(engine: facts.Engine, gpu: Gpu) -> list[Need]:
    has_sizes = _STOCK in vars(engine.config.compilation_config)
    return prompts.prefill_needs(engine.layer, gpu) * has_sizes
