"""One rank's share of a full attention layer, and seeded batches for it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch

from gdn_decode.attention.call import MAX_HEAD_SIZE
from gdn_decode.attention.reference import FP8
from gdn_decode.attention.schedules import Shape

from ...errors import PatchError
from ...hosts.vllm.names import ATTENTION_SIZES
from .. import checkpoint
from ..model import Choice, short_name
from ..timing import Arguments

_LONGEST = 32768  # that a host's table has room for, at least


@dataclass(frozen=True)
class Layer:
    HQ: int = 16
    H: int = 4
    D: int = 256
    dtype: torch.dtype = torch.bfloat16
    fp8: bool = False  # the cache and the queries
    block: int = 576
    window: int = 0
    sinks: bool = False

    row_size = 1

    @property
    def shape(self) -> Shape:
        return Shape(self.HQ, self.H, self.D, FP8 if self.fp8 else self.dtype, self.window)

    @property
    def columns(self) -> dict[str, object]:
        cache = "fp8" if self.fp8 else short_name(self.dtype)
        window = f", window {self.window}" if self.window else ""
        return {"HQ": self.HQ, "H": self.H, "D": self.D, "cache": cache + window}

    def bytes_for(self, lengths: Sequence[int]) -> int:
        keys = sum(min(length, self.window or length) for length in lengths)
        return 2 * keys * self.H * self.D * self.shape.cache_dtype.itemsize

    def __str__(self) -> str:
        return "({HQ}, {H}) of {D}, {cache}".format_map(self.columns)


def chosen_layers(choice: Choice) -> list[Layer]:
    """Empty unless a model is named whose attention the kernel covers."""
    found, config, tp = choice.checkpoint, choice.checkpoint.sizes, choice.tp
    HQ, H, D = map(config.get, ATTENTION_SIZES)
    is_fp8 = choice.fp8_cache or found.cache_dtype == checkpoint.FP8
    if not (type(HQ) is type(H) is type(D) is int) or min(HQ, H, D) < 1:
        return []
    if D > MAX_HEAD_SIZE or HQ % H or not (is_fp8 or found.cache_dtype == found.dtype):
        return []
    if HQ % tp or max(H, tp) % min(H, tp):
        raise PatchError(f"--tp {tp} does not fit the {HQ},{H} attention heads of {choice.model}.")
    layer = Layer(HQ // tp, max(H // tp, 1), D, choice.dtype, is_fp8)
    if "linear_num_key_heads" not in config:  # only a state makes vLLM's blocks large
        layer = replace(layer, block=16, sinks=found.model_type == "gpt_oss")
    window = config.get("sliding_window")
    slides = "sliding_attention" in (config.get("layer_types") or ()) and type(window) is int
    return [layer, replace(layer, window=window)] if slides and window else [layer]


class Inputs:
    def __init__(self, layer: Layer, device: str, seed: int = 0):
        self.layer, self.device = layer, device
        self.generator = torch.Generator(device).manual_seed(seed)

    def _normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(
            shape, generator=self.generator, device=self.device, dtype=self.layer.dtype
        )

    def batch(self, queries: Sequence[int], lengths: Sequence[int], shared: int = 0) -> Arguments:
        """As vLLM passes it: a head's K and V side by side, in shuffled blocks. Block 0 is idle.

        All requests begin with the same blocks: those that `shared` keys fill.
        """
        layer, B, stored = self.layer, len(lengths), self.layer.shape.cache_dtype
        counts = [-(-length // layer.block) for length in lengths]
        width, common = max([*counts, _LONGEST // layer.block]), shared // layer.block
        counts[1:] = [count - common for count in counts[1:]]
        pool = self._normal(1 + sum(counts), layer.block, layer.H, 2 * layer.D).to(stored)
        order = 1 + torch.randperm(sum(counts), generator=self.generator, device=self.device)
        table = order.new_zeros(B, width, dtype=torch.int32)
        columns = torch.arange(table.shape[1], device=self.device)
        table[columns < table.new_tensor(counts)[:, None]] = order.int()
        table[1:] = table[1:].roll(common, 1)
        table[1:, :common] = table[:1, :common]
        q = self._normal(sum(queries), layer.HQ, layer.D)
        scales = {"q_scale": 0.5, "k_scale": 2.0, "v_scale": 3.0} if layer.fp8 else {}
        return {
            "q": q.to(stored),
            "k_cache": pool[..., : layer.D],
            "v_cache": pool[..., layer.D :],
            "block_table": table,
            "seq_lens": table.new_tensor(lengths),
            "cu_seqlens_q": table.new_tensor([0, *accumulate(queries)]),
            "max_query_len": max(queries, default=1),
            "window": layer.window or None,
            "sinks": self._normal(layer.HQ) if layer.sinks else None,
            "out": torch.full_like(q, torch.nan),
        } | {name: torch.tensor(value, device=self.device) for name, value in scales.items()}
