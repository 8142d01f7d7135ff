"""Runs in a host's environment: decodes some tokens through its layer, and says what ran."""

import importlib
import inspect
import json
import logging
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import interpreter
import stubs
import torch
import triton
from triton.runtime.interpreter import InterpretedFunction

PACKED = "fused_recurrent_gated_delta_rule_packed_decode"
DECODE = "_forward_core_decode_non_spec"
H, HV, K, V = 1, 2, 16, 16
D = 2 * H * K + HV * V
FLAGS = (
    *("", "--no-use-replayssm", "--use-replayssm", "--kv-offloading-size 1"),
    "--kv-offloading-size 1 --no-enable-prefix-caching",
    *("--use-replayssm --replayssm-buffer-len 64", "--config {}/no.yaml"),
)


def record_launches():
    launched, run = [], InterpretedFunction.run

    def recorded(self, *arguments, **options):
        launched.append(self.fn.__name__)
        options |= {name: False for name, x in options.items() if isinstance(x, stubs.Anything)}
        return run(self, *arguments, **options)

    InterpretedFunction.run = recorded
    return launched


def mend_the_interpreter(fla):
    """Two things that keep vLLM's own kernels from running in it."""
    fla.exp = lambda x: triton.language.exp(x)  # an alias, which it cannot swap for its own

    setattr(*interpreter.typed_splat())


def make_layer(module, state_dtype):
    (layer_class,) = (c for c in vars(module).values() if isinstance(c, type) and DECODE in vars(c))
    torch.manual_seed(0)
    cache = torch.randn(3, 3, D), torch.randn(3, HV, V, K).to(state_dtype)
    indexed = "virtual_engine" in inspect.signature(getattr(layer_class, DECODE)).parameters
    layer = object.__new__(layer_class)
    vars(layer).update(
        kv_cache=[cache] if indexed else cache,
        conv1d=SimpleNamespace(weight=torch.randn(D, 1, 4), bias=None),
        **{"activation": "silu", "A_log": torch.randn(HV), "dt_bias": torch.randn(HV)},
        **{"head_k_dim": K, "head_v_dim": V, "key_dim": H * K, "value_dim": HV * V, "tp_size": 1},
        **{"num_k_heads": H, "num_v_heads": HV, "use_replayssm": False, "hidden_size": 64},
        **{"prefix": "0", "enable_packed_recurrent_decode": True, "model_config": cache[0]},
        get_state_dtype=lambda: (torch.float32, state_dtype),
        beta_scale=2,  # no decode reads it, and it spares each run the lean step's trial
    )
    return layer, cache


def decode(module, layer):
    """Its second row names slot 0: live up to vLLM 0.19, padding from 0.20."""
    indices = torch.tensor([2, 0], dtype=torch.int32)
    metadata = SimpleNamespace(non_spec_state_indices_tensor=indices, spec_sequence_masks=None)
    vars(metadata).update(num_actual_tokens=2, num_decodes=2, num_prefills=0)
    context = SimpleNamespace(attn_metadata={"0": metadata}, virtual_engine=0)
    module.GDNAttentionMetadata, module.get_forward_context = SimpleNamespace, lambda: context
    b, a = torch.randn(3, 2 * HV).chunk(2, dim=1)
    out = torch.zeros(3, HV, V)
    layer._forward_core(mixed_qkv=torch.randn(3, D), b=b, a=a, core_attn_out=out)
    return out


def speculate(module, layer, state):
    q, k, v = layer.rearrange_mixed_qkv(torch.randn(2, D))
    return module.fused_sigmoid_gating_delta_rule_update(
        *(layer.A_log, *torch.randn(2, 2, HV), layer.dt_bias, q, k, v),
        initial_state=state,
        cu_seqlens=torch.tensor([0, 2]),
        ssm_state_indices=torch.tensor([[1, 2]]),
        num_accepted_tokens=torch.tensor([2]),
        use_qk_l2norm_in_kernel=True,
    )[0]


def run_sglang(module):
    """Slot 0 is live, and -1 is padding."""
    torch.manual_seed(0)
    state = torch.randn(3, HV, V, K)
    out = vars(module.TritonGDNKernel)["packed_decode"](
        *(None, torch.randn(3, D), *torch.randn(2, 3, HV)),
        **{"A_log": torch.randn(HV), "dt_bias": torch.randn(HV), "scale": 0.25},
        **{"ssm_states": state, "cache_indices": torch.tensor([2, 0, -1], dtype=torch.int32)},
        **{"num_v_heads": HV, "head_v_dim": V},
    )
    return torch.cat([out.flatten(), state.flatten()]).tolist()


def run(module, actions):
    state_dtype = torch.float64 if "float64 state" in actions else torch.float32
    layer, cache = make_layer(module, state_dtype)
    results = [decode(module, layer)]
    if "every path" in actions:
        results += [decode(module, layer), speculate(module, layer, cache[1])]
    return torch.cat([t.flatten().float() for t in (*results, *cache)]).tolist()


def front_end(model, private="_gdn_decode_vllm.gdn_patch.server"):
    """Each forecast for these flags, each wish as `LLM` passes it, and what a scrape gets."""
    from prometheus_client import generate_latest

    forecast, flag, metrics = (
        importlib.import_module(f"{private}.vllm.{name}")
        for name in ("forecast", "replay_flag", "metrics")
    )
    found = {"forecasts": []}
    Path(model, "no.yaml").write_text("use_replayssm: false")
    for flags in FLAGS:
        forecast.main(result := f"{model}/result.json", model, *flags.format(model).split())
        found["forecasts"].append(json.loads(Path(result).read_text()))
    from vllm.engine.arg_utils import EngineArgs

    said = [{}, {"use_replayssm": False}, {"use_replayssm": True}]
    configs = [EngineArgs(model, **named).create_engine_config() for named in said]
    found["wishes"] = [[flag.wish_in(c), repr(c.cache_config.use_replayssm)] for c in configs]

    importlib.import_module("vllm.v1.engine.async_llm")
    from vllm.v1.metrics.prometheus import get_prometheus_registry

    metrics.STATES.fallbacks |= {"lean step", "experts"}
    metrics.publish({"lean step": metrics.Verdict("off", 'a "reason": /a/path')})
    scraped = generate_latest([get_prometheus_registry() for _ in range(2)][1]).decode()
    return found | {"metrics": [line for line in scraped.splitlines() if line.startswith("gdn_")]}


def main(job):
    fla, actions = job["modules"]["fla"], job["actions"]
    if "stub" in actions:
        stubs.install()
    logging.basicConfig(level=logging.INFO)

    backend = sys.modules["backend"] = ModuleType("backend")  # out of tree, like ROCm's ATOM
    is_sglang = fla.startswith("sglang")
    backend_import = (
        f"from {fla if is_sglang else fla.rpartition('.')[0]} import {PACKED} as packed"
    )
    if "backend first" in actions:
        exec(backend_import, vars(backend))
    if "layer first" in actions:
        layer = importlib.import_module(job["modules"]["layer"])
    exec(job.get("first", ""), {"layer": layer if "layer first" in actions else None})
    if is_sglang:
        importlib.import_module("sglang.srt.plugins").load_plugins()
    else:
        importlib.import_module("vllm.plugins").load_general_plugins()
    if "patch" in actions:
        importlib.import_module("gdn_patch").patch()
    if "backend first" not in actions:
        exec(backend_import, vars(backend))
    layer = importlib.import_module(job["modules"]["layer"])
    if "unpatch" in actions:
        importlib.import_module("gdn_patch").unpatch()

    interpreter.skip_idle_work()
    mend_the_interpreter(sys.modules[fla])
    launched = record_launches()
    exec(job.get("then", ""), {"layer": layer, "launched": launched})
    values = run_sglang(layer) if is_sglang else run(layer, actions)
    report = {
        "kernels": launched,
        "values": values,
        "backend": "gdn_patch" in backend.packed.__module__,
        "imported": [name for name in ("typer", "kernels") if name in sys.modules],
    }
    if model := job.get("model"):
        report["front end"] = front_end(model)
    print(json.dumps(report))
