"""Keeps the secrets among a server's flags and variables out of all that we print or keep."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

HIDDEN = "***"
VARIABLE = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)  # as a shell sets one

# A value is shown only if it is a number, or its flag is one of these.
_HARMLESS = re.compile(
    r"(attention|compilation|kernel|speculative)-config|[acs]c|spec-(method|model)|config|O"
    r"|[a-z-]*-(backend|dtype|parser|mode|format|policy)|dtype|quantization|q|runner"
    r"|model(-tag)?|tokenizer|served-model-name|([a-z]+-)?revision|generation-config"
)
_NUMBER = re.compile(r"(?i)-?[\d.]+[kmgt]?|true|false|auto")
_FLAG = re.compile(r"(--[A-Za-z][\w.+-]*|-[A-Za-z]{1,4}(?:\.[\w.+-]+)?|-O\d)(?:=(.*))?", re.DOTALL)
_VLLM_HIDES = ("api-key", "hf-token", "watermark-config")
_SECRET_NAME = r"(?:keys?|token|secret|password|passwd|credentials?|authorization)"
_ENDS_AS_A_SECRET = re.compile(rf"(?i)(^|[_.-]){_SECRET_NAME}(_id)?$")
_SHORTEST_GUESS = 8  # a shorter value of an unknown flag would also match ordinary words
# Each one's first group stays.
_LOOKS_SECRET = [
    re.compile(r"(://)[^/\s]+(?=@)"),
    re.compile(r"(://[^?\s]+\?)[^\s'\"]+"),
    re.compile(r"(\bBearer )\S+"),
    re.compile(r"()\bhf_[A-Za-z0-9]{20,}"),
    re.compile(rf"(?i)(--[\w.-]*{_SECRET_NAME}[ =])(?!-)\S+"),
    re.compile(rf"(?i)([_'\"-]{_SECRET_NAME}['\"]?(?:: |=)\[?['\"])[^'\"]+"),
]


def _name(flag: str) -> str:
    return flag.lstrip("-").replace("_", "-")


def _is_secret(name: str) -> bool:
    """vLLM also takes a flag by the start of its name."""
    root = name.partition(".")[0]
    is_vllms = len(root) > 2 and any(whole.startswith(root) for whole in _VLLM_HIDES)
    return is_vllms or bool(_ENDS_AS_A_SECRET.search(name))


def _is_harmless(name: str, value: str) -> bool:
    is_number = "." not in name and _NUMBER.fullmatch(value)
    return not _is_secret(name) and bool(_HARMLESS.fullmatch(name.partition(".")[0]) or is_number)


def _words(flags: Sequence[str]) -> Iterator[tuple[str, str, str | None]]:
    """For each: its flag's name, the part that is no value, and the value."""
    name = "model"  # a word before any flag
    for word in flags:
        if found := _FLAG.fullmatch(word):
            name = _name(found[1])
            yield name, found[1] + "=" * (found[2] is not None), found[2]
        elif name == "model" and (found := VARIABLE.fullmatch(word)):
            yield found[1], f"{found[1]}=", found[2]
        else:
            yield name, "", word


class Secrets:
    def __init__(self, flags: Sequence[str], environ: Mapping[str, str]):
        self._values: set[str] = set()
        for name, _, value in _words(flags):
            self._learn(name, value)
        for variable, value in environ.items():
            if _ENDS_AS_A_SECRET.search(variable):
                self._learn(variable, value)

    def learn(self, parsed: Mapping[str, Any]) -> None:
        """From flags as vLLM has read them, which may have come from a file."""
        for field, value in parsed.items():
            self._learn(_name(field), value)

    def _learn(self, name: str, value: Any) -> None:
        if isinstance(value, dict):
            for field, part in value.items():
                self._learn(f"{name}.{field}", part)
        elif isinstance(value, list):
            for part in value:
                self._learn(name, part)
        elif value is not None and not isinstance(value, bool):
            text = str(value).strip()
            if text.startswith("{"):
                with contextlib.suppress(ValueError):
                    self._learn(name, json.loads(text))
            is_long = len(text) >= _SHORTEST_GUESS
            if (_is_secret(name) and (is_long or "." not in name or not text.isdigit())) or (
                is_long and not _is_harmless(name, text)
            ):
                self._values |= {text, repr(text)[1:-1], json.dumps(text)[1:-1]} - {""}

    def hide(self, text: str) -> str:
        for value in sorted(self._values, key=len, reverse=True):
            edge = r"(?<![^\W_])", r"(?![^\W_])"  # a short one may be a part of other words
            pattern = re.escape(value).join(edge if len(value) < _SHORTEST_GUESS else ("", ""))
            text = re.sub(pattern, HIDDEN, text)
        for secret in _LOOKS_SECRET:
            text = secret.sub(rf"\1{HIDDEN}", text)
        return text

    def shown(self, flags: Sequence[str]) -> list[str]:
        return [
            start + (self.hide(value) if _is_harmless(name, value) else HIDDEN) if value else start
            for name, start, value in _words(flags)
        ]
