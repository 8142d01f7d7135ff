"""The `check` command: the kernels against the reference in float64."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from gdn_decode.launch import INTERPRETED
from gdn_decode.schedule import Variant

from ..errors import PatchError
from .accuracy import Outcome
from .record import AnyLayer, Operation


class Result(NamedTuple):
    kernel: str
    layer: AnyLayer
    batch: int
    outcome: Outcome


def _result(
    operation: Operation, variant: Variant, layer: AnyLayer, batch: int, device: str
) -> Result:
    try:
        outcome = operation.check(variant, layer, batch, batch, device)
    except torch.OutOfMemoryError as error:
        raise PatchError(
            "The GPU ran out of memory. Stop the server, or pick another GPU with "
            "CUDA_VISIBLE_DEVICES."
        ) from error
    return Result(variant.name, layer, batch, outcome._replace(first_rows=()))


def cases(operations: Sequence[Operation], device: str) -> list[Callable[[], Result]]:
    batches = (2,) if INTERPRETED else (1, 67)  # on a GPU, both ends of each shape's schedules
    return [
        partial(_result, operation, variant, layer, min(batch, operation.most_rows), device)
        for operation in operations
        for variant in operation.variants
        for layer in (operation.layers.small if INTERPRETED else operation.layers.checked)
        for batch in batches
        if operation.applies(variant, layer)
    ]
