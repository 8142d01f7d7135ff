"""The mixture of experts, in place of the method that runs a whole layer of them in vLLM."""

import importlib
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import expert_layer, vllm_config
from ...calibration.needs import Need
from ...features import EXPERTS
from ...hosts.vllm import names
from ...linear_layer import UnreadableError
from ...own_kernels import Gpu, Ranges, always, kernels
from ...verdicts import UNDECIDED, Verdict
from .. import checks, patching, plugins
from ..checks import CHECKS
from ..core import experts as policy
from ..fallback import or_stock
from ..patching import Function
from ..routing import runs_triton, why_invariance_forbids
from ..states import STATES
from . import experts_check, host
from .facts import Start


class _Decision(NamedTuple):
    wins: Ranges[bool] = always(False)
    site: expert_layer.Site | None = None
    why_not: str = "it failed on its first call"  # where there is no site


_DECISION = "_gdn_decode_decision"  # on a runner, from its first call


def _read(runner: Any) -> expert_layer.Layer:
    return expert_layer.read(runner, host.release(), checks.is_needed(EXPERTS))


def _padding(tokens: int) -> Tensor | None:
    """vLLM keeps its mask up to date only where its own routers read it."""
    if not getattr(importlib.import_module("vllm.envs"), "VLLM_MOE_SKIP_PADDING", False):
        return None
    mask = host.module(names.MOE_RUNNER).get_forward_context().is_padding
    return mask[:tokens] if mask is not None and len(mask) >= tokens else None


def _run(layer: expert_layer.Layer, x: Tensor, logits: Tensor, apart: bool) -> Any:
    """This rank's sum, or its shared and its routed part. The caller adds up the ranks."""
    shared_out = x.new_empty(x.shape) if apart and "shared" in layer.weights else None
    out = kernels.moe_decode(
        x,
        **layer.weights,
        router_logits=logits if layer.weights["router_weight"] is None else None,
        shared_out=shared_out,
        is_padding=_padding(len(x)),
    )
    return out if shared_out is None else (shared_out, out)


def _stock_forward() -> Function:
    owner = host.class_with(names.MOE_RUNNER, names.MOE_FORWARD)
    return patching.stock_of(owner, names.MOE_FORWARD)


def _bypassed(runner: Any) -> dict[str, Any]:
    routed = runner.routed_experts
    return {
        names.MOE_FORWARD: _stock_forward(),
        **plugins.methods(runner.router, "select_experts", "_compute_routing"),
        **plugins.methods(routed, "forward_modular"),
        **plugins.methods(routed.quant_method, "apply"),
    }


def _first_call(runner: Any, x: Tensor, logits: Tensor) -> _Decision:
    if not runs_triton(x.device):
        return _Decision(why_not="it needs a GPU")
    if why := policy.why_the_users_backend_stays(runner.moe_config.moe_backend):
        return _Decision(why_not=why)
    layer = _read(runner)
    wins = policy.wins_at(*layer.site, kernels.launch.gpu_of(x.device), STATES.has_gdn_layers)
    if True in wins.values:
        if plugins.changed(EXPERTS, _bypassed(runner)):
            return _Decision(why_not="other code has replaced a part of these layers")
        STATES.say_once(f"takes small batches of {layer.site.shape} from {layer.site.rival}")
        for apart in (True, False):  # so that both are compiled in the warm-up
            _run(layer, x[:1], logits[:1], apart)
        if runner.routed_scaling_factor == 1 and not checks.is_needed(EXPERTS):
            # vLLM's torch operator must return the two parts, and adding them would be a launch.
            summed = or_stock(EXPERTS)(lambda _, x, y, z, *__: _take(runner, x, y, z, apart=False))
            patching.replace_on(runner, "_forward_entry", summed)
    return _Decision(wins, layer.site)


def _take(runner: Any, x: Tensor, logits: Tensor, shared_input: Tensor | None, apart: bool) -> Any:
    if torch.compiler.is_compiling() or not len(x):
        return NotImplemented
    kept = vars(runner)
    try:
        if _DECISION not in kept:
            kept[_DECISION] = _Decision()  # in case the next line raises
            kept[_DECISION] = _first_call(runner, x, logits)
        wins = kept[_DECISION].wins
        if checks.is_needed(EXPERTS) and True in wins.values:
            call = experts_check.Call(runner, x, logits, shared_input is not None)

            def compare() -> None:
                experts_check.compare(call, _stock_forward(), _run, wins)

            if not CHECKS.allows(EXPERTS, runner, x, compare):
                return NotImplemented
        if not wins.at(len(x)):
            return NotImplemented
        if shared_input is not None and not shared_input.is_set_to(x):
            return NotImplemented
        return _run(_read(runner), x, logits, apart)
    except UnreadableError as why:
        kept[_DECISION] = _Decision(why_not=str(why))
        return NotImplemented


@or_stock(EXPERTS)
def _forward(
    _: Function,
    runner: Any,
    hidden_states: Tensor,
    router_logits: Tensor,
    shared_experts_input: Tensor | None,
    input_ids: Tensor | None = None,
) -> Any:
    return _take(runner, hidden_states, router_logits, shared_experts_input, apart=True)


def install(runner: ModuleType) -> None:
    patching.replace(patching.class_with(runner, names.MOE_FORWARD), names.MOE_FORWARD, _forward)


def _unserved_setting(config: Any) -> str | None:
    """The settings that give a built layer one of the modes that expert_layer.py refuses."""
    parallel = config.parallel_config
    outputs = getattr(config, "aux_output_config", config.model_config)  # which had it before
    given = {
        "expert parallelism": parallel.enable_expert_parallel,
        "data parallelism": parallel.data_parallel_size > 1,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "LoRA": config.lora_config,
        "recorded routing": outputs.enable_return_routed_experts,
        "weights offloaded to the CPU": config.offload_config.uva.cpu_offload_gb,
    }
    return next((name for name, value in given.items() if value), None)


def _likely_shape(config: Any) -> "kernels.moe.schedules.Shape | Verdict":
    """Or the verdict against, before any layer of them is built."""
    model = config.model_config
    if why := policy.why_the_users_backend_stays(config.kernel_config.moe_backend):
        return Verdict("off", why)
    if model.quantization and not vllm_config.has_block_fp8(config):
        why = "of quantised weights, it reads only FP8 with block scales"
        return Verdict("off", why, warns=policy.is_asked())
    if setting := _unserved_setting(config):
        return Verdict("off", f"it does not serve {setting}", warns=policy.is_asked())
    E, top, C, *inner = (getattr(model.hf_text_config, name, 0) for name in names.EXPERT_SIZES)
    inner[0] = inner[0] or model.hf_text_config.intermediate_size  # as in GPT-OSS
    routed, shared = (size // config.parallel_config.tensor_parallel_size for size in inner)
    weights = torch.float8_e4m3fn if model.quantization else model.dtype
    return kernels.moe.schedules.Shape(E, top, C, routed, shared, weights)


def _is_dense(config: Any) -> bool:
    return not getattr(config.model_config.hf_text_config, names.EXPERT_SIZES[0], 0)


def needs(start: Start, gpu: Gpu) -> list[Need]:
    config = start.config
    if _is_dense(config) or why_invariance_forbids():
        return []
    if isinstance(shape := _likely_shape(config), Verdict):
        return []
    backend = config.kernel_config.moe_backend
    rival = names.moe_rival("TRITON") if backend == "triton" else None
    return policy.needs(shape, gpu, backend, rival)


def decide(start: Start, gpu: Gpu | None) -> Verdict | None:
    """None for a dense model."""
    config = start.config
    if _is_dense(config):
        return None
    if why := why_invariance_forbids():
        return Verdict("off", why)
    if gpu is None:
        return UNDECIDED
    if not start.is_running:
        shape = _likely_shape(config)
        return shape if isinstance(shape, Verdict) else policy.forecast(shape, gpu)
    built = config.compilation_config.static_forward_context.values()
    made: list[_Decision] = [vars(each)[_DECISION] for each in built if _DECISION in vars(each)]
    untouched = _Decision(why_not="vLLM runs these layers another way")
    wins, site, why_not = max(made, key=lambda each: True in each.wins.values, default=untouched)
    if not site:
        return Verdict("off", why_not, warns=policy.is_asked())
    return policy.verdict(*site, wins, gpu)
