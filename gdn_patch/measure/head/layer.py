"""One rank's share of a head, and seeded calls of it."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from gdn_decode import ScreenedHead
from gdn_decode.head.call import MOST_COLUMNS, MOST_K, MOST_ROWS
from gdn_decode.head.schedules import MOST_TOKENS, Shape

from ...hosts.vllm import names
from ..model import Choice, short_name

# Near the shares of a trained head's rows that survive for the best 20: docs/performance.md
USUAL_SHARE, HIGH_SHARE = 0.0035, 0.0095

_MOST_INTERPRETED = 1 << 22  # weights. More on a CPU serve only to compile for them.


@dataclass(frozen=True)
class Layer:
    vocabulary: int = 248320
    C: int = 2560
    dtype: torch.dtype = torch.bfloat16

    row_size = 1

    @property
    def shape(self) -> Shape:
        return Shape(self.vocabulary, self.C)

    @property
    def columns(self) -> dict[str, object]:
        return {"vocabulary": self.vocabulary, "C": self.C, "weights": short_name(self.dtype)}

    def __str__(self) -> str:
        return f"a head of {self.vocabulary} by {self.C}, {short_name(self.dtype)}"


def chosen_layers(choice: Choice) -> list[Layer]:
    """Empty unless a model is named whose head the kernel reads."""
    vocabulary, C = map(choice.checkpoint.sizes.get, names.HEAD_SIZES)
    if type(vocabulary) is not int or type(C) is not int or choice.dtype == torch.float32:
        return []
    fits = MOST_K <= (rows := vocabulary // choice.tp) <= MOST_ROWS and 0 < C <= MOST_COLUMNS
    return [Layer(rows, C, choice.dtype)] * fits


class _Unfilled(ScreenedHead):
    def refresh(self) -> None:
        pass


@functools.lru_cache(1)  # it takes gigabytes
def head_and_tokens(layer: Layer, device: str, close: float = 0) -> tuple[ScreenedHead, Tensor]:
    """Each token has this share of all rows as its own best, too close for a screen to part."""
    weight = torch.empty(*layer.shape, dtype=layer.dtype, device=device)
    generator = torch.Generator(device).manual_seed(0)
    x = weight.new_empty(MOST_TOKENS, layer.C).normal_(generator=generator)
    if not weight.is_cuda and weight.numel() > _MOST_INTERPRETED:
        return _Unfilled(weight, most_tokens=MOST_TOKENS), x
    weight.normal_(std=layer.C**-0.5, generator=generator)
    rows = torch.randperm(len(weight), generator=generator, device=device)
    own = rows[: MOST_TOKENS * (count := round(close * len(weight)))].view(MOST_TOKENS, count)
    weight[own] = weight[own] / 64 + x[:, None] * layer.C**-0.5
    return ScreenedHead(weight, most_tokens=MOST_TOKENS), x
