"""For tests of the core: a layer that is nothing but its view, and a patched process."""

import contextlib
from unittest import mock

import torch
from packaging.version import Version

from gdn_decode import reference
from gdn_patch.features import FEATURES, HALF_READS
from gdn_patch.hosts.vllm import VLLM
from gdn_patch.server import patching, routing
from gdn_patch.server.core.layer_core import LayerCore
from gdn_patch.server.core.views import Activations, Decodes, LayerFacts, Prompts, Rows, Step
from gdn_patch.server.states import STATES
from support.numerics import DEVICE, FP32, Inputs, Layer, slots

LAYER = Layer(1, 1, 16, 16, dtype=FP32)
FACTS = LayerFacts(shape=LAYER.shape, hidden_size=64, dtype=FP32)


@contextlib.contextmanager
def as_patched(version):
    STATES.host, STATES.row = VLLM, VLLM.row_for(Version(version).release)
    STATES.running = {feature.name for feature in FEATURES if feature is not HALF_READS}
    routing.ours_runs.cache_clear()
    try:
        yield
    finally:
        patching.restore_all()
        STATES.clear()


def step_of(lengths, live, has_state):
    """Rows of one token that have a state lead, and are its decodes."""
    first = sum(length == 1 and old for length, old in zip(lengths, has_state, strict=True))
    starts = slots(0, *torch.tensor(lengths).cumsum(0).tolist())
    live, has_state = slots(*live), slots(*has_state) > 0
    rows, tokens = len(lengths) - first, sum(lengths) - first
    prompts = Prompts(rows, tokens, live[first:], starts[first:], has_state[first:])
    return Step(Decodes(first, live[:first], None) if first else None, prompts if rows else None)


class PlainLayer:
    """Its host is the reference. It notes the rows that it gets back."""

    facts, host_replays, why_norm_stays, in_a_graph = FACTS, False, "it has none", False

    def __init__(self, count=5, ring_length=4):
        self.inputs = Inputs(LAYER, DEVICE)
        self.x = self.inputs.with_conv(1, count - 1, 4)
        rings = (count, 1, ring_length, 16), (count, 1, ring_length, 16), (count, 1, ring_length)
        self.d, self.k, self.g = (torch.full(shape, torch.nan, device=DEVICE) for shape in rings)
        self.start, self.count = torch.zeros(2, count, dtype=torch.int32, device=DEVICE)
        self.core, self.handed_back = LayerCore(self), []
        self.skip_norm, self.note_prefilled = mock.Mock(), mock.Mock()
        self.may_bypass = mock.Mock(return_value=True)

    def recurrence(self):
        return {name: self.x[name] for name in ("A_log", "dt_bias", "scale", "state")}

    def conv(self):
        return {name: self.x[name] for name in ("conv_state", "conv_weight")}

    def rings(self):
        return {"d_cache": self.d, "k_cache": self.k, "g_cache": self.g}

    def trackers(self):
        return {"ring_start": self.start, "ring_count": self.count}

    def norm(self, x):
        return {"z": torch.ones_like(x.out), "norm_weight": x.out.new_ones(16)}

    def norm_is_in_a_graph(self):
        return self.in_a_graph

    def convolve_drafts(self, qkv):
        return qkv

    def activations(self, tokens):
        x = self.inputs.token(tokens)
        return Activations(x["mixed_qkv"], x["a"], x["b"], x["out"][:, 0])

    def run(self, step, x):
        self.step = step
        self.core.run(step, x)

    def run_stock(self, rows, x):
        self.handed_back.append(rows)
        parts = self.step.decodes, self.step.prompts
        decodes, prompts = (
            None if rows is other else part
            for other, part in zip((Rows.PROMPTS, Rows.DECODES), parts, strict=True)
        )
        pools = self.recurrence() | self.conv()
        if prompts:
            tables = {"cu_seqlens": prompts.starts, "has_initial_state": prompts.has_state}
            reference.prefill_step(*x[:3], out=x.out, indices=prompts.slots, **tables, **pools)
        if decodes:
            x = x.at(slice(decodes.rows))
            reference.decode_step(*x[:3], out=x.out, indices=decodes.slots, **pools)
