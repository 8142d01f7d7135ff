"""The fused projections, in place of the method that runs a whole decoder layer in vLLM."""

import functools
import weakref
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ... import linear_layer, vllm_config
from ...calibration.needs import Need
from ...features import PROJECTIONS
from ...hosts.vllm import names
from ...linear_layer import UnreadableError
from ...own_kernels import Gpu, kernels
from ...verdicts import UNDECIDED, Verdict
from .. import checks, patching, plugins
from ..checks import CHECKS
from ..core import projections as policy
from ..core.projections import Wins
from ..fallback import attempt
from ..graphs import in_capture
from ..patching import Function
from ..routing import runs_triton, why_invariance_forbids
from . import decoder_layer, host, projections_check
from .decoder_layer import Parts
from .facts import Start

_ARGUMENTS = {"positions", "hidden_states", "residual"}


@dataclass(eq=False)
class _Site:
    config: Any
    is_decided: bool = False  # at its first call
    rival: str = ""
    wins: Wins = field(default_factory=Wins)
    why_not: str = "vLLM runs these layers another way"  # where there is no rival

    def leave(self, why: Exception) -> None:
        self.rival, self.wins, self.why_not = "", Wins(), str(why)


SITES: "weakref.WeakKeyDictionary[Any, _Site]" = weakref.WeakKeyDictionary()  # by layer


def _is_compiled(config: Any) -> bool:
    """Of the models that we serve, vLLM compiles only this one."""
    return host.model_type(config) == names.QWEN3_NEXT_TYPE


def _unserved_setting(config: Any, gpu: Gpu | None) -> str | None:
    offload, kernel = config.offload_config, config.kernel_config
    is_chosen = kernel.linear_backend != "auto" or getattr(kernel, "linear_backend_per_quant", None)
    is_split = config.parallel_config.tensor_parallel_size > 1
    has_no_graphs = not config.compilation_config.cudagraph_mode.value
    unasked, overriding = not policy.is_asked(), f"{policy.SWITCH}=1 overrides that"
    given = {
        "they do not serve LoRA": config.lora_config,
        "they do not serve offloaded weights": (
            offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size
        ),
        "on unreviewed code they need a single rank": is_split and checks.is_needed(PROJECTIONS),
        f"you chose a linear backend. {overriding}": is_chosen and unasked,
        f"they are timed only in CUDA graphs. {overriding}": has_no_graphs and unasked,
    }
    if _is_compiled(config):
        compilation, is_amd = config.compilation_config, gpu is not None and gpu.backend == "hip"
        given |= {
            "in Qwen3-Next they need reviewed code": checks.is_needed(PROJECTIONS),
            "in Qwen3-Next they need a single rank, on NVIDIA": is_split or is_amd,
            "in a compiled model they need full CUDA graphs": (
                compilation.mode and not compilation.cudagraph_mode.has_full_cudagraphs()
            ),
        }
    return next((why for why, holds in given.items() if holds), None)


def _shape(config: Any, gpu: Gpu | None) -> "kernels.linear.schedules.Shape | str":
    """Or why this engine does without them."""
    model = vllm_config.checkpoint(config, names.MODEL_SIZES)
    shape = linear_layer.shape_of(model, config.parallel_config.tensor_parallel_size)
    return (
        shape
        if isinstance(shape, str)
        else why_invariance_forbids() or _unserved_setting(config, gpu) or shape
    )


def read(layer: Any) -> Parts:
    """A comparison with stock shows how FP8 weights lie, so then their kernel may have any name."""
    fp8_kernels = () if checks.is_needed(PROJECTIONS) else host.release().fp8_linears
    return decoder_layer.read(layer, fp8_kernels)


def _decide(site: _Site, layer: Any, like: Tensor) -> None:
    if not runs_triton(like.device):
        raise UnreadableError("they need a GPU")
    gpu = kernels.launch.gpu_of(like.device)
    if isinstance(shape := _shape(site.config, gpu), str):
        raise UnreadableError(shape)
    parts = read(layer)
    wins = policy.wins_at(shape, parts.rival, gpu, _is_compiled(site.config))
    try:
        for is_batched in set(map(wins.batches, wins.sizes)):
            decoder_layer.compile_for(layer, parts._replace(is_batched=is_batched), like)
    except ValueError as error:
        raise UnreadableError(f"they do not cover this layer: {error}") from error
    site.rival, site.wins = parts.rival, wins


def parts_if_ours(stock: Function, layer: Any, hidden: Tensor, positions: Tensor) -> Parts | None:
    site, is_captured = SITES[layer], in_capture(hidden)

    def compare() -> None:
        projections_check.compare(stock, layer, read(layer), hidden, positions, site.wins)

    try:
        if not (site.is_decided or is_captured):
            site.is_decided = True
            _decide(site, layer, hidden)
        if not site.wins.sizes or not CHECKS.allows(PROJECTIONS, site, hidden, compare):
            return None
        if not (site.wins.takes(len(hidden)) and (is_captured or policy.is_asked())):
            return None
        if plugins.changed(PROJECTIONS, {"forward": stock}):
            return None
        return read(layer)._replace(is_batched=site.wins.batches(len(hidden)))
    except UnreadableError as why:
        site.leave(why)
        return None


def _forward(stock: Function, layer: Any, *others: Any, **named: Any) -> Any:
    is_plain = named.keys() == _ARGUMENTS and not (others or torch.compiler.is_compiling())
    if is_plain and layer in SITES:
        hidden, positions = named["hidden_states"], named["positions"]
        if parts := attempt(PROJECTIONS, parts_if_ours, stock, layer, hidden, positions):
            # Stock cannot start again once the mixer has moved the state on. So all was tried.
            mix = functools.partial(decoder_layer.between_projections, parts.mixer, positions)
            return decoder_layer.run(layer, parts, mix, hidden, named["residual"])
    return stock(layer, *others, **named)


def construct(stock: Function, layer: Any, *arguments: Any, **named: Any) -> None:
    stock(layer, *arguments, **named)
    SITES[layer] = _Site(arguments[0] if arguments else named.get("vllm_config"))


def install(model: ModuleType) -> None:
    owner = getattr(model, names.DECODER_LAYER)
    patching.replace(owner, "__init__", construct)
    patching.replace(owner, "forward", _forward)


def needs(start: Start, gpu: Gpu) -> list[Need]:
    if isinstance(shape := _shape(start.config, gpu), str):
        return []
    return policy.needs(shape, gpu, _is_compiled(start.config))


def decide(start: Start, gpu: Gpu | None) -> Verdict | None:
    """None before the release that first has them."""
    if PROJECTIONS not in host.release().relies_on:
        return None
    if isinstance(shape := _shape(start.config, gpu), str):
        return Verdict("off", shape, warns=policy.is_asked())
    if gpu is None:
        return UNDECIDED
    if not start.is_running:
        return policy.forecast(shape, gpu, _is_compiled(start.config))
    ours = [
        site for site in SITES.values() if site.config.model_config is start.config.model_config
    ]
    site = max(ours, key=lambda x: (bool(x.wins.sizes), x.is_decided), default=_Site(None))
    if not site.rival:
        return Verdict("off", site.why_not, warns=policy.is_asked())
    return policy.verdict(shape, site.rival, gpu, _is_compiled(start.config))
