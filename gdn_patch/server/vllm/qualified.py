"""Lets the reviewed tier into unreviewed code, for an engine like one that passed `qualify`.

The frontend describes the engine, as only it has the user's flags. Each process then looks that up.
"""

import dataclasses
import hashlib
import importlib
import json
import os
import re
from importlib import metadata
from types import ModuleType
from typing import Any

from ... import settings
from ...features import Tier
from ...hosts.vllm import names
from .. import patching
from ..patching import Function
from ..states import STATES
from . import host
from .steps import defaults_of

_ENGINE = "_gdn_decode_engine"  # on the model's config, which is pickled for the other processes
_FLASHINFER = "flashinfer-python"
# All other flags count, so also those of a later release.
_CHOOSES_NO_PATH = re.compile(
    "^(model|seed|max_model_len|max_num_seqs|max_num_batched_tokens|gpu_memory_utilization)$"
    "|^(kv_cache_memory_bytes|served_model_name|hf_token|trust_remote_code|download_dir)$"
    "|^(language_model_only|limit_mm_per_prompt|structured_outputs_config|model_weights)$"
    "|^(_api_process|allowed_|mm_|media_|reasoning_)|(^|_)(log|logging|port|addr|address)(_|$)"
    "|tokenizer|revision|generation_config|metrics|traces|tqdm"
)
_CHOOSES_A_PATH = re.compile(
    "VLLM_.*(GDN|FLA|SSM|MAMBA|MOE|ATTENTION|GRAPH|RUNNER|INVARIANT|GEMM|AITER|KV_CACHE|SPEC)"
)


def _off_defaults(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if not dataclasses.is_dataclass(value):
        return str(value)
    given = ((n, getattr(value, n, default), default) for n, default in defaults_of(value).items())
    return {name: found for name, found, default in given if found != default}


def _hashed(value: Any) -> str:
    """A flag's value may be a secret."""
    text = json.dumps(value, default=_off_defaults, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _describe(arguments: Any) -> dict[str, str]:
    found = {"GPU": host.platform().get_device_name()}
    found |= {name: str(importlib.import_module(name).__version__) for name in ("torch", "triton")}
    found |= {x.name: x.metadata["Version"] for x in metadata.distributions(name=_FLASHINFER)}
    for name, value in _off_defaults(arguments).items():
        if not _CHOOSES_NO_PATH.search(name):
            found[f"--{name.replace('_', '-')}"] = _hashed(value)
    return found | {n: _hashed(x) for n, x in os.environ.items() if _CHOOSES_A_PATH.match(n)}


def engine_of(model_config: Any) -> dict[str, str] | None:
    return vars(model_config).get(_ENGINE)


def _why_not(engine: dict[str, str] | None) -> str:
    if engine is None:
        return "`qualify` holds for one engine, and this one's flags are unknown"
    others = (sorted({n for n, _ in x.items() ^ engine.items()}) for x, _ in STATES.qualified)
    if differing := min(others, key=len, default=None):
        return f"`qualify` has not passed for this engine: it differs in {', '.join(differing)}"
    return "`qualify` has not tried it with these flags"


def admit(model_config: Any) -> None:
    """Or turn away."""
    engine = engine_of(model_config)
    passed = [name for other, found in STATES.qualified if other == engine for name in found]
    for name in (name for name, tier in STATES.unreviewed.items() if tier is Tier.REVIEWED):
        if name in passed or settings.is_on(os.environ, settings.QUALIFYING):
            STATES.refused.pop(name, None)
            STATES.locked_out.discard(name)
            STATES.running |= {name} - STATES.fallbacks
        else:
            STATES.refused[name] = _why_not(engine)
            STATES.locked_out.add(name)
            STATES.running.discard(name)


def admit_current() -> None:
    if Tier.REVIEWED in STATES.unreviewed.values():
        admit(importlib.import_module("vllm.config").get_current_vllm_config().model_config)


def _make_model_config(stock: Function, arguments: Any, *others: Any, **named: Any) -> Any:
    config: Any = stock(arguments, *others, **named)
    try:
        config.__dict__[_ENGINE] = _describe(arguments)
    except Exception as error:  # so it matches no pass
        STATES.say_once(f"cannot describe this engine: {type(error).__name__}")
    admit(config)
    return config


def install(arguments: ModuleType) -> None:
    if Tier.REVIEWED in STATES.unreviewed.values() or settings.QUALIFYING in os.environ:
        owner = getattr(arguments, names.ARGUMENTS[0])
        patching.replace(owner, "create_model_config", _make_model_config)
