"""Whatever the indices and lengths on the device say, no kernel leaves its tensors."""

import random

import pytest
import torch

from gdn_decode import RingFolder, paged_attention
from gdn_patch.measure.attention import layer as attention
from support.interpreter import watched_memory
from support.numerics import DEVICE, FP16, ON_GPU, Inputs, Layer, same_bits
from support.records import RECORDS

pytestmark = [
    pytest.mark.skipif(ON_GPU, reason="the interpreter shows addresses; see test_sanitizer.py"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy's, about stale scratch
]

WRAPS = [2**31 - 1, -(2**31), 2**31 + 9, 2**32, 2**32 + 2, 500 - 2**32, 2**63 - 1, -(2**63)]


def hostile(tensor, draw):
    """With int64 values that a careless cast would take for small ones."""
    values = [draw.choice([x, -1, x + 40, 10**5, *WRAPS]) for x in tensor.flatten().tolist()]
    values[draw.randrange(len(values))] = draw.choice(tensor.flatten().tolist())
    return torch.tensor(values).view(tensor.shape)


def tables_of(record):
    x = record.arguments(record.variants[0], record.layers.small[0], 1, "cpu")
    integers = [n for n, t in x.items() if getattr(t, "dtype", None) in (torch.int32, torch.int64)]
    return [name for name in integers if name != "workspace"]


@pytest.mark.parametrize(
    ("record", "name"),
    [pytest.param(r, name, id=f"{r.name} {name}") for r in RECORDS for name in tables_of(r)],
)
def test_any_numbers_in_one_table(record, name):
    draw = random.Random(name)
    for attempt in range(3):
        variant = record.variants[-(attempt == 2)]
        x = record.arguments(variant, record.layers.small[0], 3, DEVICE)
        if "block_table" in x:  # a length is cut to it, and the interpreter is slow
            x["block_table"] = x["block_table"][:, :3].clone()
        with watched_memory():
            record.function(**x | {name: hostile(x[name], draw)})


def test_any_numbers_in_a_fold():
    x, draw = Inputs(Layer(1, 1, 16, 16), DEVICE).verify([1] * 8), random.Random(0)
    folder = RingFolder([[x[name] for name in ("state", "d_cache", "k_cache", "g_cache")]])
    slots, numbers = x["indices"][None], torch.tensor([1, *WRAPS[1:-1], 1])
    with watched_memory():
        folder.fold(slots, slots, numbers.roll(3), numbers)
        folder.fold(hostile(slots, draw), hostile(slots, draw), numbers, numbers)


def attention_batch(queries, lengths):
    return attention.Inputs(attention.Layer(4, 1, 64, FP16, block=16), DEVICE).batch(
        queries, lengths
    )


@pytest.mark.parametrize(
    ("tokens", "lengths"),
    [(1, [200] * 5), (9, [200] * 5), (1, [16] * 300 + [800])],  # that last one gets no program
)
def test_requests_that_overlap_stay_inside_the_scratch(tokens, lengths):
    x = attention_batch([tokens] + [0] * (len(lengths) - 1), lengths)
    x["cu_seqlens_q"][2::2] = 0
    before = x["k_cache"].clone()
    with watched_memory():
        paged_attention(**x, workspace=torch.full([10**6], 1e9))
        paged_attention(**x)
    assert same_bits(x["k_cache"], before)


def test_the_watch_notices_a_kernel_that_strays(monkeypatch):
    from gdn_decode.attention import work

    monkeypatch.setattr(work, "within", lambda x, *_: x)
    x = attention_batch([1], [20])
    x["cu_seqlens_q"][1] = 9
    with watched_memory(), pytest.raises(Exception, match="outside"):
        paged_attention(**x)
