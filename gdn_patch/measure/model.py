"""A model's config, or head counts -> the layers to measure."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from gdn_decode.layout import MAX_HEAD_SIZE

from ..errors import PatchError
from ..hosts.table import Host
from .inputs import DTYPES, Layer

_SIZES = (
    *("linear_num_key_heads", "linear_num_value_heads"),
    *("linear_key_head_dim", "linear_value_head_dim", "hidden_size"),
)
_REMEDY = "Give a Hub id, a model's folder or its config.json, or use --heads KEY,VALUE."


def _config_path(model: str) -> Path:
    if (path := Path(model)).exists():
        return path / "config.json" if path.is_dir() else path
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:  # the Hub's client raises its HTTP library's errors too
        cause = " ".join(str(error).split())
        raise PatchError(
            f"{model} is not on this disk, and its config could not be fetched ({cause}). {_REMEDY}"
        ) from error


def _read_config(model: str) -> dict[str, Any]:
    path = _config_path(model)
    try:
        config = json.loads(path.read_bytes())
        return config | (config.get("text_config") or {})
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise PatchError(f"{path} is not a model's config ({error}). {_REMEDY}") from error


def _dtype(name: object) -> torch.dtype | None:
    return next((dtype for dtype in DTYPES.values() if str(dtype) == f"torch.{name}"), None)


def model_layer(model: str, tp: int, host: Host) -> Layer:
    """One rank's share, with the state dtype that this host gives the model by default."""
    config = _read_config(model)
    for name in _SIZES:
        if type(config.get(name)) is not int or config[name] < 1:
            raise PatchError(f"{model} has no Gated DeltaNet layers: it lacks {name}. {_REMEDY}")
    H, HV, K, V, hidden = (config[name] for name in _SIZES)
    if HV % H or max(K, V) > MAX_HEAD_SIZE:
        raise PatchError(
            f"{model} has {H},{HV} heads of {K} by {V}. The kernels need heads of at most "
            f"{MAX_HEAD_SIZE}, and a whole number of value heads for each key head."
        )
    if H % tp:
        raise PatchError(f"--tp {tp} does not divide the {H} key heads of {model}. Use a divisor.")
    dtype = _dtype(config.get("dtype") or config.get("torch_dtype")) or torch.bfloat16
    state = _dtype(host.state_dtype(config, os.environ)) or dtype
    return Layer(H // tp, HV // tp, K, V, state, dtype, hidden)


def _parse_heads(text: str, tp: int) -> tuple[int, int]:
    parts = [int(part) if part.strip().isdecimal() else 0 for part in text.split(",")]
    if len(parts) != 2 or 0 in parts or parts[1] % parts[0] or parts[0] % tp:
        raise PatchError(
            f"--heads {text}: expected KEY,VALUE head counts, the second a multiple of the "
            "first, and both of --tp, such as 16,32."
        )
    return parts[0] // tp, parts[1] // tp


def with_states(layers: Sequence[Layer], states: Sequence[str]) -> list[Layer]:
    changed = [replace(layer, state_dtype=DTYPES[state]) for state in states for layer in layers]
    return list({layer.shape: layer for layer in changed or layers}.values())


def chosen_layers(model: str | None, tp: int, heads: Sequence[str], host: Host) -> list[Layer]:
    if model and heads:
        raise PatchError("Give a model or --heads, not both.")
    if tp > 1 and not (model or heads):
        raise PatchError(f"--tp needs a model to divide. {_REMEDY}")
    return [model_layer(model, tp, host)] if model else [Layer(*_parse_heads(h, tp)) for h in heads]
