"""`status MODEL`, in the server's Python: forecast.main(RESULT_FILE, MODEL, FLAGS...)

vLLM parses the flags and builds its config as for a start. No weights are loaded, and the GPU is
only asked for its name.
"""

import importlib
import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ...board import BOARD
from ...errors import PatchError
from ...hosts import vllm
from .. import rebind
from ..routing import Gpu
from ..seam import Loaded
from . import building, choice, features, lean, wishes
from .layer import is_gdn_model

_ROW = vllm.VLLM.rows[-1]


def _gpu() -> Gpu | None:
    """Without one, vLLM builds no config until it is told of a platform."""
    platforms: Any = importlib.import_module("vllm.platforms")
    if (platform := platforms.current_platform).is_cuda_alike():
        arch = platform.get_device_capability().to_int() if platform.is_cuda() else ""
        return Gpu("cuda" if arch else "hip", arch, 32, platform.get_device_name())
    if platform.is_unspecified():
        supported = dict.fromkeys(
            ("support_static_graph_mode", "support_hybrid_kv_cache"), classmethod(lambda _: True)
        )
        platform.__class__ = type("Absent", (type(platform),), supported | {"device_type": "cuda"})
    return None


def _config(command_line: list[str]) -> Any:
    arguments = importlib.import_module(_ROW.modules["arguments"])
    parser = arguments.FlexibleArgumentParser(prog="vllm")
    serve = parser.add_subparsers().add_parser("serve")
    importlib.import_module(_ROW.modules["flags"]).make_arg_parser(serve)
    parsed = parser.parse_args(["serve", *command_line])
    parsed.model = parsed.model_tag or parsed.model
    server = importlib.import_module("vllm.usage.usage_lib").UsageContext.OPENAI_API_SERVER
    return arguments.AsyncEngineArgs.from_cli_args(parsed).create_engine_config(server)


def stand_in(loaded: Loaded, config: Any) -> Any:
    """A layer without weights, which has what the verdicts read."""
    model, namespace = config.model_config.hf_text_config, loaded.namespace
    if not is_gdn_model(config):
        raise PatchError("This model has no Gated DeltaNet layers, so gdn-decode does nothing")
    layer: Any = object.__new__(rebind.class_with(namespace, vllm.DECODE))
    beta_scale = 2.0 if getattr(model, "linear_allow_neg_eigval", False) else 1.0
    packed = namespace["envs"].VLLM_ENABLE_FLA_PACKED_RECURRENT_DECODE and beta_scale == 1
    backend = namespace[vllm.BACKEND_CHOICE](config)[0]
    vars(layer).update(
        vllm_config=config,
        model_config=config.model_config,
        cache_config=config.cache_config,
        tp_size=config.parallel_config.tensor_parallel_size,
        num_k_heads=model.linear_num_key_heads,
        num_v_heads=model.linear_num_value_heads,
        head_k_dim=model.linear_key_head_dim,
        head_v_dim=model.linear_value_head_dim,
        activation=model.hidden_act,
        beta_scale=beta_scale,
        enable_packed_recurrent_decode=packed,
        chunk_gated_delta_rule=SimpleNamespace(**{lean.REQUESTED: backend}),
    )
    return layer


def forecast(command_line: list[str]) -> dict[str, Any]:
    gpu = _gpu()
    config = _config(command_line)
    loaded = vars(importlib.import_module(_ROW.modules["layer"]))[building.LOADED]
    layer = stand_in(loaded, config)
    if wishes.of(config) == "yes" and (
        why := choice.refusal_besides_speculation(layer, config, layer.beta_scale)
    ):
        raise ValueError(f"{choice.FLAG} {why}")
    found = features.verdicts(layer, loaded, gpu)
    return {"features": found, "warnings": BOARD.warnings}


def main(result: str, *command_line: str) -> None:
    try:
        found = forecast(list(command_line))
    except Exception as error:  # vLLM, transformers and the Hub each have their own
        found = {"error": str(error)}
    Path(result).write_text(json.dumps(found))
