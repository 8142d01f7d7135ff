"""Each feature's verdict: for a running engine's layer, or for forecast.py's stand-in."""

import os
from collections.abc import Callable
from typing import Any

from ... import settings
from ...board import BOARD, Verdict, switched_off
from ...hosts import vllm
from ...hosts.table import Replacement
from ..routing import Gpu, kernels
from ..seam import Loaded
from . import attention_choice, choice, graphs, half_reads, lean, moe_choice, step
from .layer import shape_of_layer


def _packed_decode(layer: Any, gpu: Gpu | None) -> Verdict:
    how = f"all off: {settings.DISABLE}=1"
    if not layer.enable_packed_recurrent_decode:
        return Verdict("off", "vLLM's own packed decode is off")
    if gpu is None:
        return Verdict("on", "with schedules that depend on the GPU", how)
    if origin := kernels.packed.schedules.PLAIN.origin(shape_of_layer(layer), gpu):
        return Verdict("on", f"schedules for the {gpu.name} from {origin}", how)
    return Verdict("on", f"not timed for this model on the {gpu.name}", "faster: `tune`")


def verdicts(layer: Any, loaded: Loaded, gpu: Gpu | None) -> dict[str, Verdict]:
    """Raises ValueError if the server would refuse to start."""

    def judged(replacement: Replacement, judge: Callable[[], Verdict]) -> Verdict:
        name, switch = replacement.name, replacement.switch
        if switch and settings.is_off(os.environ, switch):
            return switched_off(switch)
        if why := BOARD.refused.get(name):
            return Verdict("off", why)
        found = judge()
        return Verdict("off", why) if found.is_on and (why := BOARD.withdrawn.get(name)) else found

    deferring = judged(vllm.DEFERRED_WRITES, lambda: choice.verdict(layer, loaded, gpu))
    judges: dict[Replacement, Callable[[], Verdict]] = {
        vllm.PACKED_DECODE: lambda: _packed_decode(layer, gpu),
        vllm.FUSED_STEP: lambda: step.verdict(layer, gpu),
        vllm.LEAN_STEP: lambda: lean.verdict(layer, gpu),
        vllm.LARGER_GRAPHS: lambda: graphs.verdict(layer, gpu, lean.gains_from_graphs),
        vllm.DEFERRED_WRITES: lambda: deferring,
        vllm.HALF_READS: lambda: half_reads.verdict(layer, loaded, deferring),
        vllm.ATTENTION: lambda: attention_choice.verdict(layer, gpu),
    }
    if moe_choice.has_experts(layer.vllm_config):
        judges[vllm.MOE] = lambda: moe_choice.verdict(layer, gpu)
    return {replacement.name: judged(replacement, judge) for replacement, judge in judges.items()}
