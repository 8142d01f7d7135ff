"""Whether the user asked for deferred writes, against them, or said nothing.

vLLM's own default is a plain False. The answer travels to the workers, which decide (choice.py).
"""

import importlib
import weakref
from argparse import ArgumentParser
from pathlib import Path
from typing import Any, Literal

from ...hosts import vllm
from .. import rebind
from ..rebind import Function
from ..seam import Loaded

Wish = Literal["yes", "no", "unsaid", "unknown"]

_WISH = "_gdn_decode_wish"  # on the compilation config, which is pickled for the workers
_UNSAID = 0.0  # False to all of vLLM, even after `unpatch`; only its type gives it away

# A plugin loads inside the first constructor, too late to see where its False came from.
_said_no: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_parsers: weakref.WeakSet[ArgumentParser] = weakref.WeakSet()


def of(config: Any) -> Wish:
    """The same after a worker has turned the flag on."""
    unseen = "yes" if config.cache_config.use_replayssm else "unknown"
    return vars(config.compilation_config).setdefault(_WISH, unseen)


def _wish_in(arguments: Any) -> Wish:
    if arguments.use_replayssm:
        return "yes"
    if type(arguments.use_replayssm) is float:
        return "unsaid"
    return "no" if id(arguments) in _said_no else "unknown"


def _parsing(stock: Function) -> Function:
    def add_cli_args(parser: ArgumentParser) -> ArgumentParser:
        parser = stock(parser)
        parser.set_defaults(use_replayssm=_UNSAID)
        _parsers.add(parser)
        return parser

    return add_cli_args


def _reading_files(stock: Function) -> Function:
    """Under a subcommand, as `vllm serve` is, vLLM drops each false of a --config file."""

    def load_config_file(outer: ArgumentParser, file_path: str) -> list[str]:
        flags = stock(outer, file_path)
        settings = importlib.import_module("yaml").safe_load(Path(file_path).read_bytes())
        if any(settings.get(key) is False for key in ("use-replayssm", "use_replayssm")):
            for parser in _parsers:
                parser.set_defaults(use_replayssm=False)
        return flags

    return load_config_file


def _constructing(stock: Function) -> Function:
    def init(arguments: Any, *positional: Any, **named: Any) -> None:
        if named.setdefault("use_replayssm", _UNSAID) is False:
            _said_no[id(arguments)] = arguments
        stock(arguments, *positional, **named)

    return init


def _configuring(stock: Function) -> Function:
    def create_engine_config(arguments: Any, *positional: Any, **named: Any) -> Any:
        config = stock(arguments, *positional, **named)  # which makes a bool of it
        vars(config.compilation_config)[_WISH] = _wish_in(arguments)
        return config

    return create_engine_config


def attach(loaded: Loaded) -> None:
    namespace = loaded.namespace
    for name in vllm.ARGUMENTS:
        rebind.method(namespace, namespace[name], "__init__", _constructing)
    owner = namespace[vllm.ARGUMENTS[0]]
    rebind.method(namespace, owner, "add_cli_args", _parsing)
    rebind.method(namespace, owner, "create_engine_config", _configuring)
    parsing = vars(importlib.import_module(loaded.row.modules["parser"]))
    rebind.method(
        parsing, rebind.class_with(parsing, vllm.CONFIG_FILE), vllm.CONFIG_FILE, _reading_files
    )
