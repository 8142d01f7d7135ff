"""The model that the user names."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from ..errors import PatchError
from ..hosts.table import Host
from .checkpoint import REMEDY, Checkpoint, read

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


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
    known: Checkpoint | None = None  # the model, as a server has read it

    def __post_init__(self) -> None:
        if self.model and self.heads:
            raise PatchError("Give a model or --heads, not both.")
        if self.tp > 1 and not (self.model or self.heads):
            raise PatchError(f"--tp needs a model to divide. {REMEDY}")

    @cached_property
    def _read(self) -> tuple[Checkpoint, str | None]:
        if self.known:
            return self.known, None
        return read(self.model, self.host) if self.model else (Checkpoint(), None)

    @property
    def checkpoint(self) -> Checkpoint:
        return self._read[0]

    @property
    def warning(self) -> str | None:
        return self._read[1]

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.checkpoint.dtype)
