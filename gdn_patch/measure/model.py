"""The model that the user names."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ..errors import PatchError
from ..hosts.table import Host

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
REMEDY = "Give a Hub id, a model's folder or its config.json, or use --heads KEY,VALUE."

_LARGEST_CONFIG = 32 << 20  # quantised ones list every layer


def _config_path(model: str) -> Path:
    if (path := Path(model)).exists():
        return path / "config.json" if path.is_dir() else path
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:  # the Hub's client raises its HTTP library's errors too
        cause = " ".join(str(error).split())
        raise PatchError(
            f"{model} is not on this disk, and its config could not be fetched ({cause}). {REMEDY}"
        ) from error


def _read_config(model: str) -> dict[str, Any]:
    path = _config_path(model)
    try:
        with path.open("rb") as file:
            if len(text := file.read(_LARGEST_CONFIG + 1)) > _LARGEST_CONFIG:
                raise ValueError(f"it is over {_LARGEST_CONFIG >> 20} MiB, as weights are")
        config = json.loads(text)
        whole_model = {key: config[key] for key in ("architectures", "model_type") if key in config}
        return config | (config.get("text_config") or {}) | whole_model
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise PatchError(f"{path} is not a model's config ({error}). {REMEDY}") from error


def named_dtype(name: object) -> torch.dtype | None:
    return next((dtype for dtype in DTYPES.values() if str(dtype) == f"torch.{name}"), None)


def short_name(dtype: torch.dtype) -> str:
    return next(name for name in DTYPES if DTYPES[name] == dtype)


@dataclass(frozen=True)
class Choice:
    """What the user asked `bench` or `tune` to measure. Each operation finds its layers in it."""

    host: Host
    model: str | None = None
    tp: int = 1
    heads: Sequence[str] = ()
    states: Sequence[str] = ()
    fp8_cache: bool = False

    def __post_init__(self) -> None:
        if self.model and self.heads:
            raise PatchError("Give a model or --heads, not both.")
        if self.tp > 1 and not (self.model or self.heads):
            raise PatchError(f"--tp needs a model to divide. {REMEDY}")

    @cached_property
    def config(self) -> dict[str, Any]:
        return _read_config(self.model) if self.model else {}

    @property
    def dtype(self) -> torch.dtype:
        named = self.config.get("dtype") or self.config.get("torch_dtype")
        return torch.float16 if named == "float16" else torch.bfloat16  # hosts halve fp32
