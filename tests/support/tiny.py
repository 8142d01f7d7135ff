"""A model and an engine so small that the interpreter can run them. Needs absent_gpu.py."""

import copy
import tempfile

import torch
import vllm

import gdn_patch
from gdn_patch.qualify.driver import Driver
from gdn_patch.server.vllm import host
from support import scoring

RELEASE = vllm.__version__.rpartition(".")[0]
SIZES = {
    **{"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3, "head_dim": 32},
    **{"num_attention_heads": 1, "num_key_value_heads": 1, "linear_num_key_heads": 1},
    **{"linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16},
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
}
_FOLDER = tempfile.TemporaryDirectory()


def like_it(folder, **sizes):
    return scoring.make_model(str(folder), False, 0.7, torch.float16, **SIZES | sizes)


MODEL = like_it(_FOLDER.name)

_NATIVE = {"rotary_embedding": ["native"]}
OPTIONS = {
    **{"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 128},
    **{"kv_cache_memory_bytes": 1 << 21, "enable_extensible_kv_cache": False},
    **{"attention_backend": "TRITON_ATTN", "gdn_prefill_backend": "triton"},
    **{"skip_tokenizer_init": True, "replayssm_buffer_len": 6},
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False, "ir_op_priority": _NATIVE},
}
PIECEWISE = {"compilation_config": {"custom_ops": ["none"]}, "max_num_batched_tokens": 700}
RIGHT, SPOILT = 0.01, 0.03  # in log-probability; stock is off by up to 0.003 here


def config(model=MODEL, **options):
    return vllm.EngineArgs(model, **copy.deepcopy(OPTIONS | options)).create_engine_config()


class Engine(Driver):
    """Patched."""

    def __init__(self, model=MODEL, **options):
        gdn_patch.patch()
        super().__init__(vllm.LLM(model, **copy.deepcopy(OPTIONS | options)).llm_engine)
        self.model = model
        self.layers = host.layers_in(self.config)

    def litter(self):
        """As earlier requests would have left each free slot."""
        for layer in self.layers:
            for pool in layer.kv_cache:
                pool[1:] = 2 if pool.dtype is torch.int32 else 0.5

    def worst_error(self):
        """Of the answers since the last call."""
        requests, self.outputs = list(self.outputs.values()), {}
        return scoring.errors_of(requests, self.model, "cpu").max().item()
