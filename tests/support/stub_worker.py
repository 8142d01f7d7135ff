"""Builds vLLM's real GDN layer class as a worker would, among stubs."""

import contextlib
import importlib
import os
import sys
from types import SimpleNamespace as Bag
from unittest import mock

import torch

from gdn_patch.hosts import vllm
from gdn_patch.server import fallback, rebind
from gdn_patch.server.seam import Loaded
from gdn_patch.server.vllm import switching, wishes, workers
from support import interpreter, stubs
from support.numerics import DEVICE, FP32, Inputs, Layer

LAYER, ROW = Layer(1, 1, 16, 16, dtype=FP32), vllm.VLLM.rows[-1]
WINDOW, BLOCK = 4, 8
ACCEPTED = [r.name for r in vllm.VLLM.replacements if r not in (vllm.HALF_READS, vllm.FUSED_NORM)]


def module(role):
    return importlib.import_module(ROW.modules[role])


class Config(Bag):
    def validate_mamba_cached_kernel(self):
        if self.cache_config.use_replayssm and self.connector:
            raise ValueError("no KV connectors")


def config(wish="unsaid", drafts=0, connector=False, **changes):
    """One that may defer its writes. A key is PART__FIELD."""
    parts = {
        "model": {
            **{"dtype": FP32, "runner_type": "generate", "architecture": "Qwen3_5"},
            **{"max_model_len": 1024, "hf_text_config": Bag(model_type="qwen3_5_text")},
            **{"get_num_kv_heads": lambda _: 1, "get_head_size": lambda: 16},
            "get_num_attention_heads": lambda _: 2,
            "get_num_layers_by_block_type": lambda *_: 1,
        },
        "cache": {
            **{"use_replayssm": wish == "yes", "replayssm_buffer_len": WINDOW},
            **{"num_gpu_blocks_override": None, "prefix_match_unit": None},
            **{"cache_dtype": "auto", "kv_cache_memory_bytes": 1 << 20},
        },
        "scheduler": {"policy": "fcfs", "scheduler_cls": None, "max_num_seqs": 4},
        "parallel": {
            **{"worker_cls": vllm.WORKER, "distributed_executor_backend": "mp", "nnodes": 1},
            **{"data_parallel_size": 1, "data_parallel_size_local": 1, "use_ubatching": False},
            **{"pipeline_parallel_size": 1, "prefill_context_parallel_size": 1},
            "decode_context_parallel_size": 1,
        },
        "speculative": {"method": "mtp", "enable_adaptive_verification": False},
        "mamba": {"backend": "triton", "enable_stochastic_rounding": False},
        "attention": {"backend": None, "flash_attn_version": None},
        "device": {"device": torch.device(DEVICE)},
        "compilation": {"static_forward_context": {}, wishes._WISH: wish},
    }
    for key, value in changes.items():
        part, field = key.split("__")
        parts[part][field] = value
    configs = {f"{part}_config": Bag(**fields) for part, fields in parts.items()}
    return Config(**configs, num_speculative_tokens=drafts, connector=connector)


class Worker:
    def __init__(self):
        self.namespace = namespace = vars(module("layer"))
        self.layer_class = rebind.class_with(namespace, vllm.DECODE)
        namespace["get_forward_context"] = lambda: self.context
        namespace.update(MambaBackendEnum=Bag(TRITON="triton"), GDN_MAX_BUFFER_LEN=32)
        namespace["MambaStateShapeCalculator"] = module("state shapes").MambaStateShapeCalculator
        self.layer_class.get_state_dtype = stubs.as_vllms(
            "get_state_dtype", lambda layer: [FP32] * len(layer.get_state_shape())
        )
        module("state shapes").is_conv_state_dim_first = lambda: False
        module("state shapes").divide = int.__floordiv__

        def init(state, vllm_config, model, encoder_cache, device):
            vars(state).update(vllm_config=vllm_config, device=device, max_num_reqs=4)

        hooks = ("initialize_kv_cache", "add_request", "remove_request", "postprocess_state")
        members = {name: lambda *_: None for name in (*hooks, "preprocess_state")}
        members |= {"__init__": init, "prepare_attn": lambda *_: self.context.attn_metadata}
        self.state_class = module("model state").MambaHybridModelState = type("State", (), members)
        self.loaded = Loaded(vllm.VLLM, ROW, list(ACCEPTED), namespace)
        self.inputs = Inputs(LAYER, DEVICE)
        self.x = self.inputs.with_conv(1, 4, 4)

    def _stock_init(self, layer, config):
        x, asked = self.x, config.cache_config.use_replayssm
        vars(layer).update(
            **{"prefix": "0", "A_log": x["A_log"], "dt_bias": x["dt_bias"], "beta_scale": 1.0},
            **{"head_k_dim": 16, "head_v_dim": 16, "num_k_heads": 1, "num_v_heads": 1},
            **{"tp_size": 1, "conv_kernel_size": 4, "activation": "silu", "use_replayssm": asked},
            **{"enable_packed_recurrent_decode": True, "gdn_prefill_backend": "triton"},
            **{"num_spec": config.num_speculative_tokens, "_plans_replayssm_decode": True},
            **{name: getattr(config, name) for name in ("model_config", "cache_config")},
            vllm_config=config,
            chunk_gated_delta_rule=Bag(),
            conv1d=Bag(weight=x["conv_weight"][:, None], bias=None),
            norm=Bag(weight=x["A_log"].new_ones(16)),
        )
        config.compilation_config.static_forward_context["0"] = layer
        if asked and (why := layer._replayssm_unsupported_reason(config, 1.0)):
            raise ValueError(why)

    def load(self, config):
        """Whether the layer has rings, and a core of ours."""
        self.layer = layer = object.__new__(self.layer_class)
        switching.layer_init(self.loaded, self._stock_init)(layer, config)
        self.state = self.state_class(config, None, None, torch.device(DEVICE))
        return len(layer.get_state_shape()) == 5, vllm.CORE in vars(layer)


@contextlib.contextmanager
def among_stubs(env, monkeypatch):
    monkeypatch.syspath_prepend(env.site)
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    monkeypatch.setattr(stubs, "ONLY_READ", stubs.ONLY_READ[:-1])  # with the real shapes
    monkeypatch.setattr(*interpreter.typed_splat())
    monkeypatch.setattr(workers, "all_agree", lambda agrees, _: bool(agrees))
    stubs.install()
    fallback.forget()
    with stubs.own_modules("vllm", "transformers"), mock.patch.dict(os.environ):
        yield
    fallback.forget()
