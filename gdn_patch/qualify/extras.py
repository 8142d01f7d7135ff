"""What a request may have besides its text. Each is the same in every process."""

import functools
import importlib
import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

_RANK = 8


@dataclass(frozen=True)
class Extra:
    tokens: Sequence[int] = ()  # which lead the prompt
    inputs: Mapping[str, Any] = field(default_factory=dict)
    adapter: Any = None


def _image(config: Any) -> Extra:
    pixels = torch.randint(256, (256, 320, 3), generator=torch.Generator().manual_seed(0))
    image = importlib.import_module("PIL.Image").fromarray(pixels.byte().numpy())
    names = "vision_start_token_id", "image_token_id", "vision_end_token_id"
    tokens = [getattr(config.model_config.hf_config, name) for name in names]
    return Extra(tokens, {"multi_modal_data": {"image": image}})


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="gdn-decode-")


def _write_adapter(folder: Path, model: Any) -> None:
    """On both sides of each GDN layer's core."""
    text, generator, weights = model.hf_text_config, torch.Generator().manual_seed(0), {}
    keys = text.linear_num_key_heads * text.linear_key_head_dim
    values, hidden = text.linear_num_value_heads * text.linear_value_head_dim, text.hidden_size
    sizes = {"in_proj_qkv": (hidden, 2 * keys + values), "in_proj_z": (hidden, values)}
    sizes["out_proj"] = values, hidden
    stack = "model.layers" if text is model.hf_config else "model.language_model.layers"
    for layer in (n for n, kind in enumerate(text.layer_types) if kind == "linear_attention"):
        for name, (inputs, outputs) in sizes.items():
            for part, shape in {"A": (_RANK, inputs), "B": (outputs, _RANK)}.items():
                key = f"base_model.model.{stack}.{layer}.linear_attn.{name}.lora_{part}.weight"
                weights[key] = torch.randn(shape, generator=generator) * 0.5 * shape[1] ** -0.5
    importlib.import_module("safetensors.torch").save_file(
        weights, folder / "adapter_model.safetensors"
    )
    settings = {"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK, "target_modules": [*sizes]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def _lora(config: Any) -> Extra:
    if not any((folder := Path(_folder().name)).iterdir()):
        _write_adapter(folder, config.model_config)
    request = importlib.import_module("vllm.lora.request").LoRARequest
    return Extra(adapter=request("random", 1, str(folder)))


MAKERS: dict[str, Callable[[Any], Extra]] = {"image": _image, "lora": _lora}
