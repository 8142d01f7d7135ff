"""Runs in a host's environment: decodes one token through vLLM's layer, and says what ran."""

import importlib
import inspect
import json
import logging
import multiprocessing
import sys
from types import ModuleType, SimpleNamespace

import torch
import triton
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

PACKED = "fused_recurrent_gated_delta_rule_packed_decode"
H, HV, K, V = 1, 2, 16, 16
D = 2 * H * K + HV * V


def record_launches():
    launched, run = [], InterpretedFunction.run

    def recorded(self, *arguments, **options):
        launched.append(self.fn.__name__)
        options["launch_pdl"] = False  # whatever a stub answered
        return run(self, *arguments, **options)

    InterpretedFunction.run = recorded
    return launched


def mend_the_interpreter(fla):
    """Two things that keep vLLM's own kernels from running in it."""
    fla.exp = lambda x: triton.language.exp(x)  # an alias, which it cannot swap for its own

    # Triton 3.9's broadcasts a scalar comparison as an integer.
    splat = InterpreterBuilder.create_splat

    def typed_splat(self, result_type, scalar):
        if scalar.data.dtype == bool:
            scalar.dtype = triton.language.int1
        return splat(self, result_type, scalar)

    InterpreterBuilder.create_splat = typed_splat


def decode(module, indices, state_dtype=torch.float32):
    (layer_class,) = (
        c
        for c in vars(module).values()
        if isinstance(c, type) and "_forward_core_decode_non_spec" in vars(c)
    )
    torch.manual_seed(0)
    cache = torch.randn(3, 3, D), torch.randn(3, HV, V, K).to(state_dtype)
    method = layer_class._forward_core_decode_non_spec
    engine = (
        {"virtual_engine": 0} if "virtual_engine" in inspect.signature(method).parameters else {}
    )
    layer = SimpleNamespace(
        kv_cache=[cache] if engine else cache,
        conv1d=SimpleNamespace(weight=torch.randn(D, 1, 4), bias=None),
        activation="silu",
        A_log=torch.randn(HV),
        dt_bias=torch.randn(HV),
        head_k_dim=K,
        use_replayssm=False,
    )
    rows = len(indices)
    metadata = SimpleNamespace(
        non_spec_state_indices_tensor=torch.tensor(indices, dtype=torch.int32),
        num_actual_tokens=rows,
    )
    b, a = torch.randn(rows + 1, 2 * HV).chunk(2, dim=1)
    out = torch.zeros(rows + 1, HV, V)
    qkv = torch.randn(rows + 1, D)
    method(layer, mixed_qkv=qkv, b=b, a=a, core_attn_out=out, attn_metadata=metadata, **engine)
    return torch.cat([t.flatten().float() for t in (out, *cache)]).tolist()


def main(job):
    fla, actions = job["modules"]["fla"], job["actions"]
    if "spawn" in actions:
        job["actions"].remove("spawn")
        child = multiprocessing.get_context("spawn").Process(target=main, args=(job,))
        child.start()
        child.join()
        sys.exit(child.exitcode)
    if "stub" in actions:
        import stubs

        stubs.install()
        logging.basicConfig(level=logging.INFO)

    backend = sys.modules["backend"] = ModuleType("backend")  # out of tree, like ROCm's ATOM
    backend_import = f"from {fla.rpartition('.')[0]} import {PACKED} as packed"
    if "backend first" in actions:
        exec(backend_import, vars(backend))
    if "layer first" in actions:
        importlib.import_module(job["modules"]["layer"])
    importlib.import_module("vllm.plugins").load_general_plugins()
    if "patch" in actions:
        importlib.import_module("gdn_patch").patch()
    if "backend first" not in actions:
        exec(backend_import, vars(backend))
    layer = importlib.import_module(job["modules"]["layer"])
    if "unpatch" in actions:
        importlib.import_module("gdn_patch").unpatch()

    mend_the_interpreter(sys.modules[fla])
    launched = record_launches()
    state_dtype = torch.float64 if "float64 state" in actions else torch.float32
    values = decode(layer, [2, 0], state_dtype)
    report = {
        "kernels": launched,
        "values": values,
        "backend": "gdn_patch" in backend.packed.__module__,
        "imported": [name for name in ("typer", "kernels") if name in sys.modules],
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
