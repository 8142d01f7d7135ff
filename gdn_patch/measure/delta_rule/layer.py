"""One rank's share of a Gated DeltaNet layer, from a model's config or from head counts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from gdn_decode.delta_rule.layout import MAX_HEAD_SIZE
from gdn_decode.delta_rule.schedule import Shape

from ...errors import PatchError
from ...hosts.vllm.names import GDN_SIZES
from ..checkpoint import REMEDY
from ..model import DTYPES, Choice, short_name


@dataclass(frozen=True)
class Layer:
    H: int = 16
    HV: int = 32
    K: int = 128
    V: int = 128
    state_dtype: torch.dtype = torch.float32
    dtype: torch.dtype = torch.bfloat16
    hidden: int = 2048  # the width of the projections on either side
    channels_first: bool = False  # in the conv's history

    @property
    def shape(self) -> Shape:
        return Shape(self.H, self.HV, self.K, self.V, self.state_dtype)

    @property
    def row_size(self) -> int:
        return self.HV

    @property
    def columns(self) -> dict[str, object]:
        return {"H": self.H, "HV": self.HV, "state": short_name(self.state_dtype)}

    @property
    def qkv_width(self) -> int:
        return 2 * self.H * self.K + self.HV * self.V

    @property
    def state_bytes(self) -> int:
        return self.HV * self.V * self.K * self.state_dtype.itemsize

    def __str__(self) -> str:
        sizes = "" if self.K == self.V == 128 else f", K={self.K}, V={self.V}"
        inputs = "" if self.dtype == torch.bfloat16 else f", {short_name(self.dtype)} inputs"
        return f"({self.H}, {self.HV}){sizes}, {short_name(self.state_dtype)} state{inputs}"


def _from_config(choice: Choice) -> Layer:
    model, config, tp = choice.model, choice.checkpoint.sizes, choice.tp
    if not any(name.startswith("linear_") and name in config for name in GDN_SIZES):
        raise PatchError(f"{model} has no Gated DeltaNet layers. {REMEDY}")
    for name in GDN_SIZES:
        if type(config.get(name)) is not int or config[name] < 1:
            raise PatchError(f"The config of {model} needs a positive integer {name}. {REMEDY}")
    H, HV, K, V, hidden = (config[name] for name in GDN_SIZES)
    if HV % H or max(K, V) > MAX_HEAD_SIZE:
        raise PatchError(
            f"{model} has {H},{HV} heads of {K} by {V}. The kernels need heads of at most "
            f"{MAX_HEAD_SIZE}, and a whole number of value heads for each key head."
        )
    if H % tp:
        raise PatchError(f"--tp {tp} does not divide the {H} key heads of {model}. Use a divisor.")
    state_dtype = getattr(torch, choice.checkpoint.state_dtype)
    return Layer(H // tp, HV // tp, K, V, state_dtype, choice.dtype, hidden)


def _from_heads(text: str, tp: int) -> Layer:
    parts = [int(part) if part.strip().isdecimal() else 0 for part in text.split(",")]
    if len(parts) != 2 or 0 in parts or parts[1] % parts[0] or parts[0] % tp:
        raise PatchError(
            f"--heads {text}: expected KEY,VALUE head counts, the second a multiple of the "
            "first, and both of --tp, such as 16,32."
        )
    return Layer(parts[0] // tp, parts[1] // tp)


def with_states(layers: Sequence[Layer], states: Sequence[str]) -> list[Layer]:
    changed = [replace(layer, state_dtype=DTYPES[state]) for state in states for layer in layers]
    return list({layer.shape: layer for layer in changed or layers}.values())


def chosen_layers(choice: Choice) -> list[Layer]:
    from_heads = [_from_heads(text, choice.tp) for text in choice.heads]
    return with_states([_from_config(choice)] if choice.model else from_heads, choice.states)
