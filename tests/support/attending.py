"""Small batches for paged attention, and their comparison with float64."""

import torch

from gdn_decode import paged_attention, reference
from gdn_patch.measure.attention.layer import Inputs, Layer
from gdn_patch.measure.ops.attention import RECORD
from support.numerics import DEVICE, FP16, assert_close

SMALL = Layer(4, 1, 64, FP16, block=16)


def batch(queries, lengths, layer=SMALL, **changes):
    return Inputs(layer, DEVICE).batch(queries, lengths) | changes


def right(x, layer=SMALL):
    """The output, once it has been compared with float64."""
    exact = reference.paged_attention(**x | {"out": x["out"].double()})
    out = paged_attention(**x)
    assert out is x["out"]
    assert_close(out, exact, 1, RECORD.product_error(layer) + 2e-6)
    return out


def places(x, row, start, end):
    keys, size = torch.arange(start, end, device=DEVICE), x["k_cache"].shape[1]
    return x["block_table"][row, keys // size].long(), keys % size


def reversed_with_gaps(x):
    """Each tensor has its axes reversed in memory."""
    for name, tensor in x.items():
        if torch.is_tensor(tensor):
            axes = [*reversed(range(tensor.ndim))]
            x[name] = tensor.new_empty(*tensor.shape[::-1], 2)[..., 0].permute(axes).copy_(tensor)
    return x
