"""One launch folds the rings of all of an engine's layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..routing import kernels

FOLDERS = "_gdn_decode_folders"  # on a layer's pool of states, so that they die with it


def fold(layers: Sequence[Any], *rows: Tensor, half_reads: bool) -> None:
    folders, names = vars(layers[0].kv_cache[1]).setdefault(FOLDERS, {}), tuple(map(id, layers))
    if names not in folders:
        pools = [[tensor.detach() for tensor in layer.kv_cache[1:]] for layer in layers]
        folders[names] = kernels.RingFolder(pools)
    folders[names].fold(*rows, half_reads=half_reads)


def try_on_padding(pools: Sequence[Tensor], half_reads: bool) -> None:
    zero = pools[0].new_zeros(1, dtype=torch.int32)
    slots = zero.expand(2, 1)
    kernels.RingFolder([pools, pools]).fold(slots, slots, zero, zero, half_reads=half_reads)
