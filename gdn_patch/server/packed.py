"""The packed function, which vLLM and SGLang call alike."""

from types import ModuleType

from ..features import PACKED_DECODE
from ..hosts.vllm.names import PACKED
from ..own_kernels import Shape, kernels
from . import patching
from .checks.comparison import Draw, Results, slot_table
from .patching import Function
from .routing import Arguments, Batch, route


def _describe(call: Arguments) -> Batch:
    (rows, width), state = call["mixed_qkv"].shape, call["initial_state"]
    _, HV, V, K = state.shape
    if min(HV, K) < 1:
        raise ValueError("there are no heads")
    shape = Shape((width - HV * V) // (2 * K), HV, K, V, state.dtype)
    return Batch(kernels.packed.schedules.PLAIN, shape, state.device, rows * HV)


def _example(function: Function, call: Arguments, rows: int, draw: Draw) -> Results:
    table, live, slots = slot_table(call["ssm_state_indices"], rows)
    made = {name: draw.rows(call[name], rows) for name in ("mixed_qkv", "a", "b", "out")}
    made["initial_state"] = draw.states(call["initial_state"], slots)
    function(**{**call, **made, "ssm_state_indices": table[:, 0]})
    return {"the output": made["out"][live], "the state": made["initial_state"]}


def install(fla: ModuleType) -> None:
    hook = route(PACKED_DECODE, getattr(kernels, PACKED), _describe, _example)
    patching.replace_everywhere(fla, PACKED, hook)
