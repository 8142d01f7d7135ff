"""Detects an explicit `--no-use-replayssm`, which vLLM stores just like its default.

The user's wish travels to the workers, which decide.
"""

import importlib
import weakref
from argparse import ArgumentParser
from pathlib import Path
from types import ModuleType
from typing import Any

from ...hosts.vllm import names
from .. import patching
from ..core.views import Wish
from ..patching import Function
from . import host

_WISH = "_gdn_decode_wish"  # on the compilation config, which is pickled for the workers
_UNSAID = 0.0  # False to all of vLLM, even after `unpatch`; only its type gives it away

# A plugin loads inside the first constructor, too late to see where its False came from.
_said_no: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_parsers: weakref.WeakSet[ArgumentParser] = weakref.WeakSet()


def wish_in(config: Any) -> Wish:
    """The same after a worker has turned the flag on."""
    unseen = "yes" if config.cache_config.use_replayssm else "unknown"
    return vars(config.compilation_config).setdefault(_WISH, unseen)


def _wish_of(arguments: Any) -> Wish:
    if arguments.use_replayssm:
        return "yes"
    if type(arguments.use_replayssm) is float:
        return "unsaid"
    return "no" if id(arguments) in _said_no else "unknown"


def _add_flags(stock: Function, parser: ArgumentParser) -> ArgumentParser:
    parser = stock(parser)
    parser.set_defaults(use_replayssm=_UNSAID)
    _parsers.add(parser)
    return parser


def _load_file(stock: Function, outer: ArgumentParser, file_path: str) -> list[str]:
    """Under a subcommand, as `vllm serve` is, vLLM drops each false of a --config file."""
    flags = stock(outer, file_path)
    settings = importlib.import_module("yaml").safe_load(Path(file_path).read_bytes())
    if any(settings.get(key) is False for key in ("use-replayssm", "use_replayssm")):
        for parser in _parsers:
            parser.set_defaults(use_replayssm=False)
    return flags


def _construct(stock: Function, arguments: Any, *positional: Any, **named: Any) -> None:
    if named.setdefault("use_replayssm", _UNSAID) is False:
        _said_no[id(arguments)] = arguments
    stock(arguments, *positional, **named)


def _make_config(stock: Function, arguments: Any, *positional: Any, **named: Any) -> Any:
    config = stock(arguments, *positional, **named)  # which makes a bool of it
    vars(config.compilation_config)[_WISH] = _wish_of(arguments)
    return config


def install(arguments: ModuleType) -> None:
    owners = [getattr(arguments, name) for name in names.ARGUMENTS]
    for owner in owners:
        patching.replace(owner, "__init__", _construct)
    patching.replace(owners[0], "add_cli_args", _add_flags)
    patching.replace(owners[0], "create_engine_config", _make_config)
    patching.replace(host.class_with("parser", names.CONFIG_FILE), names.CONFIG_FILE, _load_file)
