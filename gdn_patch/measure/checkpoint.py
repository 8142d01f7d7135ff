"""What a server makes of a checkpoint: by vLLM's own code if that is installed, else by ours."""

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple

from .. import vllm_config
from ..errors import PatchError
from ..hosts.table import Host
from ..hosts.vllm import VLLM, names
from ..privacy import Secrets

REMEDY = "Give a Hub id, a model's folder or its config.json, or use --heads KEY,VALUE."
FP8 = "float8_e4m3fn"

_CONFIG, _MODELOPT_CONFIG = "config.json", "hf_quant_config.json"
_LARGEST_CONFIG = 32 << 20  # quantised ones list every layer
_DTYPES = ("float32", "bfloat16", "float16")


class Checkpoint(NamedTuple):
    """With default flags. Dtypes go by torch's names."""

    model_type: str = ""
    sizes: Mapping[str, Any] = {}  # those that it has, by their names in Qwen's configs
    dtype: str = "bfloat16"
    state_dtype: str = "float32"
    cache_dtype: str = "bfloat16"
    weights: Literal["plain", "block FP8", "otherwise quantised"] = "plain"


def _path_of(model: str, name: str) -> Path:
    if (path := Path(model)).is_dir():
        return path / name
    if path.exists():
        return path if name == _CONFIG else path.with_name(name)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, name))


def _load(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            if len(text := file.read(_LARGEST_CONFIG + 1)) > _LARGEST_CONFIG:
                raise ValueError(f"it is over {_LARGEST_CONFIG >> 20} MiB, as weights are")
        config = json.loads(text)
        if not (isinstance(config, dict) and isinstance(config.get("text_config") or {}, dict)):
            raise ValueError("it is no JSON object")
    except (OSError, ValueError, RecursionError) as error:
        raise PatchError(f"{path} is not a model's config ({error}). {REMEDY}") from error
    return config


def _quantisation(model: str, whole: dict[str, Any], text: dict[str, Any]) -> dict[str, Any]:
    given = whole.get("quantization_config") or text.get("quantization_config")
    if not (given := given or whole.get("compression_config")):
        try:
            path = _path_of(model, _MODELOPT_CONFIG)
        except Exception:  # most models have none
            return {}
        given = _load(path) if path.exists() else {}
    if not isinstance(given, dict):
        raise PatchError(f"The quantization_config of {model} is no JSON object. {REMEDY}")
    return given | (given.get("quantization") or {})


def _declared_cache(quantised: dict[str, Any]) -> str | None:
    if isinstance(scheme := quantised.get("kv_cache_scheme"), dict):
        return "nvfp4" if scheme.get("num_bits") == 4 else FP8
    named = str(scheme or quantised.get("kv_cache_quant_algo")).lower()
    return {"fp8": FP8, "nvfp4": "nvfp4"}.get(named)


def _state_dtype(host: Host, whole: dict[str, Any], config: dict[str, Any]) -> object:
    rule, kind = host.state_dtype, str(whole.get("architectures") or whole.get("model_type"))
    configured = re.search(rule.config_read_for, kind) and config.get("mamba_ssm_dtype")
    return (rule.variable and os.environ.get(rule.variable)) or configured or rule.default


def by_its_files(model: str, host: Host) -> Checkpoint:
    try:
        path = _path_of(model, _CONFIG)
    except Exception as error:  # the Hub's client raises its HTTP library's errors too
        cause = " ".join(str(error).split())
        said = f"{model} is not on this disk, and its config could not be fetched ({cause})."
        raise PatchError(f"{Secrets([], os.environ).hide(said)} {REMEDY}") from error
    text = (whole := _load(path)).get("text_config") or {}
    config = {"num_experts": (text or whole).get("num_local_experts")} | whole | text
    heads, hidden = config.get("num_attention_heads"), config.get("hidden_size")
    if type(heads) is type(hidden) is int and heads > 0:
        config["num_key_value_heads"] = config.get("num_key_value_heads") or heads
        config["head_dim"] = config.get("head_dim") or hidden // heads
    is_fp16 = (config.get("dtype") or config.get("torch_dtype")) == "float16"
    dtype = "float16" if is_fp16 else "bfloat16"  # hosts halve fp32
    quantised, state = _quantisation(model, whole, text), _state_dtype(host, whole, config)
    has_blocks = quantised.get("quant_method") == "fp8" and quantised.get("weight_block_size")
    return Checkpoint(
        model_type=str(config.get("model_type")),
        sizes={name: config[name] for name in names.MODEL_SIZES if config.get(name) is not None},
        dtype=dtype,
        state_dtype=str(state) if state in _DTYPES else dtype,
        cache_dtype=_declared_cache(quantised) or dtype,
        weights="block FP8" if has_blocks else "otherwise quantised" if quantised else "plain",
    )


@contextlib.contextmanager
def _as_vllm_names_it(model: str) -> Iterator[str]:
    """It takes no single file."""
    if not (path := Path(model)).is_file():
        yield model
        return
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, _CONFIG).write_text(json.dumps(_load(path)))
        if (beside := _path_of(model, _MODELOPT_CONFIG)).exists():
            shutil.copy(beside, folder)
        yield folder


def by_vllm(model: str) -> Checkpoint:
    with _as_vllm_names_it(model) as name:
        config = vllm_config.engine_config(vllm_config.parsed([name, "--skip-tokenizer-init"]))
    return Checkpoint(**vllm_config.checkpoint(config, names.MODEL_SIZES))


def read(model: str, host: Host) -> tuple[Checkpoint, str | None]:
    """And a warning, if the installed host could not read it."""
    if host is not VLLM or not find_spec(host.package):
        return by_its_files(model, host), None
    try:
        return by_vllm(model), None
    except Exception as error:  # as for a model that needs --trust-remote-code
        cause = " ".join(Secrets([], os.environ).hide(str(error)).split())[:300]
    warning = f"vLLM cannot read {model} with default flags ({cause}), so its files are read as is."
    return by_its_files(model, host), warning
