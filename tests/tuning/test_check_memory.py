"""A candidate's comparison with float64 fits in the memory that `tune` asks for."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gdn_patch.measure.delta_rule.layer import Layer
from gdn_patch.tune import timings
from support import records

ROWS_ON_A_GPU = 35


class PeakMemory(TorchDispatchMode):
    """Counts the bytes of the tensors that are made within it."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, _, arguments=(), named=None):
        result = function(*arguments, **named or {})
        for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)):
            if id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


# A slot for each request, a slot for each token, and the largest check: rings over several steps.
@pytest.mark.parametrize("name", ["packed", "tokens", "verify"])
def test_a_check_of_the_4bs_heads_fits(name, monkeypatch):
    (record, variant), layer = records.VARIANTS[name], Layer(16, 32)
    monkeypatch.setattr(record, "function", record.reference)  # the interpreter would take minutes
    with PeakMemory() as memory:
        record.check(variant, layer, ROWS_ON_A_GPU, ROWS_ON_A_GPU, "cpu")
    assert ROWS_ON_A_GPU * layer.state_bytes < memory.peak < timings._LEAST_FREE
