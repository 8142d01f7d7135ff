"""Flags and models as vLLM itself reads them, in every release. It loads no weights.

This runs in the server's Python, and imports nothing else of ours. So `install.asking` can also run
it as a script where we are not installed: vllm_config.py RESULT_FILE QUESTION MODEL FLAGS...
"""

import argparse
import importlib
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

_FP8 = "float8_e4m3fn"


def _from(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"vllm.{module}"), name)


def _parser() -> argparse.ArgumentParser:
    platform = _from("platforms", "current_platform")
    if platform.is_unspecified():  # without a GPU, vLLM builds nothing until it is told of one
        supported = dict.fromkeys(
            ("support_static_graph_mode", "support_hybrid_kv_cache"), classmethod(lambda _: True)
        )
        platform.__class__ = type("Absent", (type(platform),), supported | {"device_type": "cuda"})
    parser = _from("entrypoints.cli.serve", "FlexibleArgumentParser")(prog="vllm")
    _from("entrypoints.cli.serve", "make_arg_parser")(parser.add_subparsers().add_parser("serve"))
    return parser


def parsed(command_line: Sequence[str]) -> argparse.Namespace:
    """Of `vllm serve`: the model, then the flags. For a bad flag it exits, as vLLM does."""
    flags = _parser().parse_args(["serve", *command_line])
    flags.model = flags.model_tag or flags.model
    return flags


def engine_config(flags: argparse.Namespace) -> Any:
    server = _from("usage.usage_lib", "UsageContext").OPENAI_API_SERVER
    arguments = _from("engine.arg_utils", "AsyncEngineArgs").from_cli_args(flags)
    return arguments.create_engine_config(server)


def cache_dtype(config: Any) -> str:
    """Of attention's cache: torch's name for it, or else vLLM's."""
    named = config.cache_config.cache_dtype
    if named == "auto":  # an attention layer takes the checkpoint's scheme only when it is built
        has_scheme = getattr(config.quant_config, "kv_cache_scheme", None) is not None
        return _FP8 if has_scheme else str(config.model_config.dtype).removeprefix("torch.")
    return _FP8 if named in ("fp8", "fp8_e4m3") else named


def state_dtype(config: Any) -> Any:
    rules = _from("model_executor.layers.mamba.mamba_utils", "MambaStateDtypeCalculator")
    cache, dtype = config.cache_config, config.model_config.dtype
    return rules.gated_delta_net_state_dtype(
        dtype, cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype
    )[1]


def has_block_fp8(config: Any) -> bool:
    quantised = config.quant_config
    return config.model_config.quantization == "fp8" and bool(quantised.weight_block_size)


def checkpoint(config: Any, size_names: Sequence[str]) -> dict[str, Any]:
    """The fields of a `measure.checkpoint.Checkpoint`."""
    served, text = config.model_config, config.model_config.hf_text_config
    sizes = {name: getattr(text, name, None) for name in size_names}
    sizes |= {"num_key_value_heads": served.get_total_num_kv_heads()}
    sizes |= {"head_dim": served.get_head_size()}
    weights = "otherwise quantised" if served.quantization else "plain"
    return {
        "model_type": text.model_type,
        "sizes": {name: size for name, size in sizes.items() if size is not None},
        "dtype": str(served.dtype).removeprefix("torch."),
        "state_dtype": str(state_dtype(config)).removeprefix("torch."),
        "cache_dtype": cache_dtype(config),
        "weights": "block FP8" if has_block_fp8(config) else weights,
    }


def check(command_line: Sequence[str]) -> dict[str, Any]:
    engine_config(parsed(command_line))
    return {}


def describe(command_line: Sequence[str]) -> dict[str, Any]:
    """For `compare`. Flags go by their fields' names, and only those off their defaults."""
    flags, defaults = parsed(command_line), vars(parsed(["model"]))
    given = {name: value for name, value in vars(flags).items() if value != defaults.get(name)}
    model = _from("engine.arg_utils", "AsyncEngineArgs").from_cli_args(flags).create_model_config()
    chat = _from("entrypoints.openai.chat_completion.protocol", "ChatCompletionRequest")
    completion = _from("entrypoints.openai.completion.protocol", "CompletionRequest")
    return {
        "flags": given,
        "model_type": model.hf_text_config.model_type,
        "vocabulary": model.get_vocab_size(),
        "context": model.max_model_len,
        "chat_fields": [*chat.model_fields],
        "completion_fields": [*completion.model_fields],
    }


def answer(result: str, question: Callable[[Sequence[str]], Any], *command_line: str) -> None:
    try:
        found = question(command_line)
    except Exception as error:  # vLLM, transformers and the Hub each have their own
        found = {"error": str(error)}
    Path(result).write_text(json.dumps(found, default=str))


if __name__ == "__main__":
    answer(sys.argv[1], globals()[sys.argv[2]], *sys.argv[3:])
