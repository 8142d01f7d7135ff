"""Saves the same numbers as a bf16 checkpoint and as one in block FP8."""

import json

import torch
from safetensors.torch import load_file, save_file

_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def _quantise(weight):
    """In place too. With powers of two as scales, both checkpoints hold the same numbers."""
    blocks = weight.unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    scale = (blocks.abs().amax((1, 3), keepdim=True).float() / 448 + 1e-9).log2().ceil().exp2()
    scale *= torch.randint_like(scale, 3).exp2()  # so that a neighbour's scale would be wrong
    stored = (blocks / scale).to(torch.float8_e4m3fn)
    blocks.copy_(stored.float() * scale)
    return {"weight": stored.view(weight.shape), "weight_scale_inv": scale[:, 0, :, 0]}


def _save(folder, config, weights):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: weight.cpu().contiguous() for name, weight in weights.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def save_both(folder, config, weights, matrices_of, unquantised):
    """`matrices_of(name, weight)` gives the (prefix, matrix) to quantise in its place, if any."""
    stored = {}
    for name, weight in weights.items():
        matrices = dict(matrices_of(name, weight))
        stored |= {} if matrices else {name: weight}
        for prefix, matrix in matrices.items():
            stored |= {f"{prefix}.{kind}": x for kind, x in _quantise(matrix).items()}
    quantised = config | {"quantization_config": _FP8 | {"modules_to_not_convert": unquantised}}
    return _save(folder / "bf16", config, weights), _save(folder / "fp8", quantised, stored)


def from_dense(model, folder):
    """As Qwen quantises: all projections but a GDN layer's two small ones."""

    def matrices_of(name, weight):
        if name.endswith(("_proj.weight", "_qkv.weight", "_z.weight")):
            yield name.removesuffix(".weight"), weight

    weights = load_file(model / "model.safetensors")
    kept = ("_a.weight", "_b.weight", "fc.weight")
    others = [name.removesuffix(".weight") for name in weights if name.endswith(kept)]
    config = json.loads((model / "config.json").read_text())
    return save_both(folder, config, weights, matrices_of, others)
