"""A random model with the layers of Qwen3.5-35B-A3B, as a bf16 and as an FP8 checkpoint."""

import json

import torch
from safetensors.torch import save_file

from gdn_patch.qualify.models import draw_weights

SIZES = {
    **{"vocab_size": 256, "hidden_size": 2048, "num_hidden_layers": 8},
    **{"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 32, "mamba_ssm_dtype": "float32"},
    **{"num_experts": 32, "num_experts_per_tok": 8, "tie_word_embeddings": False},
    **{"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
}


def _quantise(weight):
    """In place too. With powers of two as scales, both checkpoints hold the same numbers."""
    blocks = weight.unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    scale = (blocks.abs().amax((1, 3), keepdim=True).float() / 448).log2().ceil().exp2()
    scale *= torch.randint_like(scale, 3).exp2()  # so that a neighbour's scale would be wrong
    stored = (blocks / scale).to(torch.float8_e4m3fn)
    blocks.copy_(stored.float() * scale)
    return {"weight": stored.view(weight.shape), "weight_scale_inv": scale[:, 0, :, 0]}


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


def _save(folder, config, weights):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: weight.cpu().contiguous() for name, weight in weights.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def make_models(folder, device="cuda"):
    from transformers import AutoModelForCausalLM, Qwen3_5MoeTextConfig

    torch.manual_seed(0)
    with torch.device(device):
        built = AutoModelForCausalLM.from_config(Qwen3_5MoeTextConfig(**SIZES))
    weights, stored = draw_weights(built).bfloat16().state_dict(), {}
    for name, weight in weights.items():
        matrices = dict(_matrices(name, weight))
        stored |= {} if matrices else {name: weight}
        for prefix, matrix in matrices.items():
            stored |= {f"{prefix}.{kind}": x for kind, x in _quantise(matrix).items()}
    config = built.config.to_dict() | {"architectures": [type(built).__name__], "dtype": "bfloat16"}
    others = [name for name, _ in built.named_modules() if "_attn." in name]
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    quantised = config | {"quantization_config": fp8 | {"modules_to_not_convert": others}}
    return _save(folder / "bf16", config, weights), _save(folder / "fp8", quantised, stored)
