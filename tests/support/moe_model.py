"""A random model with the layers of Qwen3.5-35B-A3B, as a bf16 and as an FP8 checkpoint."""

import torch

from gdn_patch.qualify.models import draw_weights
from support.fp8_checkpoint import save_both

SIZES = {
    **{"vocab_size": 256, "hidden_size": 2048, "num_hidden_layers": 8},
    **{"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 32, "mamba_ssm_dtype": "float32"},
    **{"num_experts": 32, "num_experts_per_tok": 8, "tie_word_embeddings": False},
    **{"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
}


def _matrices(name, weight):
    """An expert layer's, under the names that FP8 checkpoints give them."""
    prefix, _, kind = name.rpartition(".")
    if ".shared_expert." in name:
        yield prefix, weight
    elif ".experts." in name:
        kinds = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
        for number, expert in enumerate(weight):
            for each, matrix in zip(kinds, expert.chunk(len(kinds)), strict=True):
                yield f"{prefix}.{number}.{each}", matrix


def make_models(folder, device="cuda"):
    from transformers import AutoModelForCausalLM, Qwen3_5MoeTextConfig

    torch.manual_seed(0)
    with torch.device(device):
        built = AutoModelForCausalLM.from_config(Qwen3_5MoeTextConfig(**SIZES))
    weights = draw_weights(built).bfloat16().state_dict()
    config = built.config.to_dict() | {"architectures": [type(built).__name__], "dtype": "bfloat16"}
    others = [name for name, _ in built.named_modules() if "_attn." in name]
    return save_both(folder, config, weights, _matrices, others)
