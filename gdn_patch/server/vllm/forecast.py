"""`status MODEL`, in the server's Python: forecast.main(RESULT_FILE, MODEL, FLAGS...)

vLLM parses the flags and builds its config as for a start. No weights are loaded, and the GPU is
only asked for its name.
"""

import importlib
import json
from pathlib import Path
from typing import Any

from ...errors import PatchError
from ...hosts.vllm import v0_35
from ...own_kernels import Gpu
from ..states import STATES
from . import facts, report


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
    arguments = importlib.import_module(v0_35.ROW.modules["arguments"])  # this starts our patch
    parser = arguments.FlexibleArgumentParser(prog="vllm")
    serve = parser.add_subparsers().add_parser("serve")
    importlib.import_module(v0_35.ROW.modules["flags"]).make_arg_parser(serve)
    parsed = parser.parse_args(["serve", *command_line])
    parsed.model = parsed.model_tag or parsed.model
    server = importlib.import_module("vllm.usage.usage_lib").UsageContext.OPENAI_API_SERVER
    return arguments.AsyncEngineArgs.from_cli_args(parsed).create_engine_config(server)


def forecast(command_line: list[str]) -> dict[str, Any]:
    gpu = _gpu()
    config = _config(command_line)
    if not hasattr(config.model_config.hf_text_config, "linear_num_value_heads"):
        raise PatchError("This model has no Gated DeltaNet layers, so gdn-decode does nothing")
    engine = facts.of_engine(config)
    if engine.wish == "yes" and engine.refusal:
        raise ValueError(engine.refusal)
    return {"features": report.verdicts_for(engine, gpu), "warnings": STATES.warnings}


def main(result: str, *command_line: str) -> None:
    try:
        found = forecast(list(command_line))
    except Exception as error:  # vLLM, transformers and the Hub each have their own
        found = {"error": str(error)}
    Path(result).write_text(json.dumps(found))
