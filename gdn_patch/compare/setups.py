"""The variables and flags of each server, and what vLLM makes of them."""

import shlex
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from ..errors import PatchError
from ..hosts.vllm import names
from ..install import asking
from ..install.compatibility import check_compatibility
from ..install.lending import switched
from ..install.locate import Installed
from ..privacy import VARIABLE, Secrets


def words_of(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise PatchError(f"--stock-flags: {error}. Quote them as for a shell.") from None


class Setup(NamedTuple):
    name: str
    flags: Sequence[str]
    environ: Mapping[str, str]

    def changed(self, text: str) -> "Setup":
        """By more flags, written as for a shell: before them may stand NAME=VALUE."""
        words = words_of(text)
        variables = {}
        while words and (found := VARIABLE.fullmatch(words[0])):
            variables[found[1]] = found[2]
            words.pop(0)
        return Setup(self.name, [*self.flags, *words], {**self.environ, **variables})


class Reading(NamedTuple):
    """What vLLM makes of a model and its flags: `describe` in vllm_config.py."""

    flags: Mapping[str, Any]  # those that are off their defaults
    model_type: str
    vocabulary: int
    context: int
    chat_fields: Sequence[str]
    completion_fields: Sequence[str]

    @property
    def ordinary_tokens(self) -> range:
        """A vocabulary ends in special ones, such as an image's."""
        return range(self.vocabulary * 9 // 10)


def read(python: str, model: str, setups: Sequence[Setup]) -> list[Reading]:
    def by_vllm(setup: Setup) -> Reading:
        line, environ = [model, *setup.flags], switched(setup.environ, patched=False)
        if "error" in (answer := asking.ask_vllm(python, "describe", line, environ)):
            said = Secrets(line, environ).hide(answer["error"])
            raise PatchError(f"vLLM cannot use the {setup.name} server's model and flags: {said}")
        return Reading(**answer)

    # Each imports all of vLLM, so they do that at once, and only once for the same flags.
    distinct = {tuple(setup.flags): setup for setup in reversed(setups)}
    with ThreadPoolExecutor() as pool:
        found = dict(zip(distinct, pool.map(by_vllm, distinct.values()), strict=True))
    return [found[tuple(setup.flags)] for setup in setups]


def split_off_flags(words: list[str]) -> tuple[list[str], list[str]]:
    """A script's own arguments, and the server's flags, which follow the first `--`."""
    split = words.index("--") if "--" in words else len(words)
    return words[:split], words[split + 1 :]


def stock_refuses_replay(reading: Reading, installed: Installed) -> bool:
    """Though these flags ask for it, and a patched server can have it."""
    flags = reading.flags
    speculation = flags.get("speculative_config") or {}
    drafts = flags.get("spec_tokens") or speculation.get("num_speculative_tokens")
    drafts = drafts or bool(speculation or flags.get("spec_method") or flags.get("spec_model"))
    most = getattr(check_compatibility(installed).row, "replayed_drafts", 0)
    is_beyond = drafts > most or reading.model_type == names.QWEN3_NEXT_TYPE
    return bool(flags.get("use_replayssm")) and is_beyond
