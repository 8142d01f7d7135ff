"""vLLM's GDN layer as the core sees it, and the one hook on its core."""

import contextlib
import functools
import inspect
import logging
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ... import features
from ...features import Feature, Tier
from ...hosts.vllm import names
from .. import checks, fallback, patching, plugins
from ..checks import CHECKS
from ..core import deferring
from ..core.layer_core import LayerCore
from ..core.rings import Rings
from ..core.views import (
    Activations,
    Conv,
    LayerFacts,
    Norm,
    Recurrence,
    RingPools,
    RowKinds,
    Rows,
    Step,
    Trackers,
)
from ..patching import Function
from ..states import STATES
from . import calibration, facts, host, norm, qualified, scheduled, steps

_VIEW = "_gdn_decode_view"  # on a layer
_MOST_MADE_UP_ROWS = 512


class LayerView:
    """A `core.views.Layer`."""

    def __init__(self, layer: Any):
        self.layer, self.home, self.binding = layer, host.module("layer"), host.binding()
        self.config: Any = None  # if the layer was built while we were in
        self.stock_core: Function  # set for each call
        self.core = LayerCore(self)
        self.rings_apart: Sequence[Tensor] = ()  # d, k and g, unless they are in the cache
        self.stand_in: Callable[[Activations], None] | None = None  # for it, in `run_whole`

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # a pickled or copied layer gets a view of its own

    @functools.cached_property
    def facts(self) -> LayerFacts:
        return facts.of_layer(self.layer, self.config)

    @functools.cached_property
    def why_norm_stays(self) -> str | None:
        return norm.why_it_stays(self.layer)

    @property
    def host_replays(self) -> bool:
        return getattr(self.layer, "use_replayssm", False)

    def cache(self) -> Sequence[Tensor]:
        return self.binding.cache(self.layer, self.home)

    def recurrence(self) -> Recurrence:
        layer = self.layer
        return {
            "A_log": layer.A_log,
            "dt_bias": layer.dt_bias,
            "scale": layer.head_k_dim**-0.5,
            "state": self.cache()[1],
            "first_slot": STATES.row.first_slot,
        }

    def conv(self) -> Conv:
        history, conv = self.cache()[0], self.layer.conv1d
        channels_first = getattr(self.home, "is_conv_state_dim_first", bool)()
        return {
            "conv_state": history if channels_first else history.mT,
            "conv_weight": conv.weight.squeeze(1),
            "conv_bias": conv.bias,
        }

    def rings(self) -> RingPools:
        d, k, g = self.rings_apart or self.cache()[2:5]
        if d.dtype is torch.bfloat16:  # only we read them, and fp16 rounds less
            d, k = d.view(torch.float16), k.view(torch.float16)
        return {"d_cache": d, "k_cache": k, "g_cache": g}

    def trackers(self) -> Trackers:
        start, count = self.layer._replayssm_ring_start, self.layer._replayssm_prev_num_accepted
        return {"ring_start": start, "ring_count": count}

    def norm(self, x: Activations) -> Norm:
        return norm.arguments(self.layer, x)

    def norm_is_in_a_graph(self) -> bool:
        return self.home.get_forward_context().cudagraph_runtime_mode.name == "PIECEWISE"

    def skip_norm(self) -> None:
        norm.skip_next(self.layer)

    def may_bypass(self, feature: Feature) -> bool:
        layer, functions = self.layer, vars(self.home)
        if STATES.unreviewed and steps.unknown_field(self.metadata()):
            return False
        bypassed = {names.CORE: self.stock_core, **plugins.methods(layer, names.DECODE)}
        if feature is features.FUSED_STEP:
            called = {name: name for name in (names.CONV, names.PACKED)}
        else:
            called, operator = names.PREFILL_FUNCTIONS, getattr(layer, names.CHUNKS, None)
            bypassed |= plugins.methods(operator, "forward_cuda", "forward_native")
        bypassed |= {own: functions[alias] for alias, own in called.items() if alias in functions}
        return not plugins.changed(feature, bypassed)

    def metadata(self) -> Any:
        """None in a dummy run that leaves the layer out."""
        every = self.home.get_forward_context().attn_metadata
        return every.get(self.layer.prefix) if isinstance(every, dict) else None

    def convolve_drafts(self, qkv: Tensor) -> Tensor:
        conv, layer = self.conv(), self.layer
        tables = steps.conv_tables_for_drafts(self.metadata(), layer.num_spec + 1)
        weights = conv["conv_weight"], conv["conv_bias"], layer.activation
        return getattr(self.home, names.CONV)(qkv, conv["conv_state"], *weights, **tables)

    def note_prefilled(self, slots: Tensor) -> None:
        if self.host_replays:
            self.binding.empty_rings(self.layer, slots)

    def run_stock(self, rows: Rows, x: Activations) -> None:
        layer, every = self.layer, self.home.get_forward_context().attn_metadata
        whole = every[layer.prefix]
        if rows is Rows.DECODES:
            return getattr(layer, names.DECODE)(x.qkv, x.b, x.a, x.out, steps.decodes(whole))
        every[layer.prefix] = steps.for_stock(whole, rows)
        try:
            self.stock_core(layer, mixed_qkv=x.qkv, b=x.b, a=x.a, core_attn_out=x.out)
        finally:
            every[layer.prefix] = whole

    def scheduled_rows(self) -> RowKinds | None:
        return scheduled.row_kinds()

    @contextlib.contextmanager
    def rehearsing(self, pools: Sequence[Tensor], slots: Tensor) -> Iterator[None]:
        layer, every = self.layer, self.home.get_forward_context().attn_metadata
        cache, real = layer.kv_cache, every[layer.prefix]
        try:
            layer.kv_cache = (*pools, *cache[2:] * bool(self.core.rings))
            every[layer.prefix] = steps.made_up_decodes(real, slots)
            yield
        finally:
            layer.kv_cache, every[layer.prefix] = cache, real

    def run_whole(self, hidden: Tensor, core: Callable[[Activations], None]) -> Tensor:
        forward = inspect.unwrap(self.layer.forward_cuda).__code__
        if not any(frame.f_code is forward for frame, _ in traceback.walk_stack(None)):
            raise LookupError("the model no longer runs the layer's forward_cuda")
        linear = getattr(self.layer.out_proj, "base_layer", self.layer.out_proj)  # under LoRA
        sums, self.stand_in = linear.reduce_results, core
        try:
            linear.reduce_results = False
            with norm.restored(self.layer):
                return self.layer.forward_cuda(hidden)
        finally:
            linear.reduce_results, self.stand_in = sums, None


def view_of(layer: Any) -> LayerView:
    if (view := vars(layer).get(_VIEW)) is None:
        view = vars(layer)[_VIEW] = LayerView(layer)
    return view


def rings_of(layer: Any) -> Rings | None:
    """None for any layer whose writes we do not defer."""
    view = vars(layer).get(_VIEW)
    return view and view.core.rings


def _step_for(view: LayerView) -> Step | None:
    if STATES.unreviewed:
        CHECKS.hold_memory(view.layer.A_log.device)  # the first step is the one that vLLM measures
    if not (metadata := view.metadata()):
        return None
    if STATES.unreviewed and (name := steps.unknown_field(metadata)):
        STATES.say_once(f"leaves steps with {name} to vLLM, as it does not know that field")
        if view.core.rings:
            why = f"cannot hand deferred writes back, though it does not know the field {name}"
            STATES.say_once(f"{why}. Restart with --no-use-replayssm", logging.WARNING)
            STATES.count_fallback(features.DEFERRED_WRITES)
    return steps.view_of(metadata)


def _core(
    stock: Function,
    layer: Any,
    mixed_qkv: Tensor,
    b: Tensor,
    a: Tensor,
    core_attn_out: Tensor,
    *others: Any,
    **named: Any,
) -> None:
    view, step, x = view_of(layer), None, Activations(mixed_qkv, a, b, core_attn_out)
    try:
        if (others or named) and any(value is not None for value in (*others, *named.values())):
            raise ValueError("its core has an argument that we do not know")
        step = _step_for(view)
    except Exception as error:  # in forced or unreviewed code
        if view.core.rings:
            raise
        fallback.note_failure(features.FUSED_STEP, error)
    if not step:
        if others:
            return stock(layer, mixed_qkv, b, a, core_attn_out, *others, **named)
        return stock(layer, mixed_qkv=mixed_qkv, b=b, a=a, core_attn_out=core_attn_out, **named)
    view.stock_core = stock
    return view.stand_in(x) if view.stand_in else view.core.run(step, x)


def _note_config(layer: Any) -> Any:
    view_of(layer).config = config = host.module("layer").get_current_vllm_config()
    STATES.caches_prefixes = host.caches_prefixes(config)
    if STATES.known_fields and not host.is_served(config):  # such as Qwen4, which has this layer
        checked = (f.name for f in features.FEATURES if f.tier is Tier.CHECKED and STATES.has(f))
        STATES.unreviewed = dict.fromkeys(checked, Tier.CHECKED) | STATES.unreviewed
    if checks.is_needed(features.LEAN_STEP):
        scheduled.install()
    if STATES.unreviewed:
        most = config.scheduler_config.max_num_seqs
        sizes = {1, 2, 3, most, *(config.compilation_config.cudagraph_capture_sizes or ())}
        CHECKS.sizes = sorted(size for size in sizes if size <= min(most, _MOST_MADE_UP_ROWS))
        CHECKS.peers.tensor_parallel = config.parallel_config.tensor_parallel_size
    return config


def _construct(stock: Function, layer: Any, *arguments: Any, **named: Any) -> None:
    STATES.has_gdn_layers, STATES.gathering = True, STATES.has(features.REPORT)
    qualified.admit_current()  # before the constructor asks what the flag for rings allows
    stock(layer, *arguments, **named)
    try:
        config = _note_config(layer)
    except Exception as error:  # in unreviewed code
        return fallback.note_failure(features.LEAN_STEP, error)
    fallback.attempt(features.CALIBRATION, calibration.before_loading, config, layer)
    is_asked = STATES.has(features.DEFERRED_WRITES) and config.cache_config.use_replayssm
    if is_asked and facts.lifted_refusal(config):
        # It raises if ours cannot stand in, and so before the weights are loaded.
        deferring.by_config(facts.of_engine(config, [layer]))
    return None


def install(home: ModuleType) -> None:
    owner = patching.class_with(home, names.DECODE)
    patching.replace(owner, "__init__", _construct)
    if any(map(STATES.has, (features.FUSED_STEP, features.LEAN_STEP, features.DEFERRED_WRITES))):
        patching.replace(owner, names.CORE, _core)


def give_rings(layers: Sequence[Any], rings: Rings) -> None:
    """From now on no other core can read their slots, so the hook outlasts `unpatch`."""
    patching.replace(host.layer_class(), names.CORE, _core, lasting=True)
    for layer in layers:
        view_of(layer).core.rings = rings
