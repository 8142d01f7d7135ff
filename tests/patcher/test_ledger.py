"""Whatever a scheduler does, every reader of a slot finds its true state.

The layer and its hooks are real. The kernels are their references, so that runs can be long.
"""

import random
from collections import Counter
from types import SimpleNamespace as Bag
from unittest import mock

import numpy
import pytest
import torch

import gdn_decode
from gdn_decode import reference
from gdn_patch.hosts import vllm
from gdn_patch.measure.accuracy import in_float64
from gdn_patch.server.vllm import choice, folds, ledger
from support import stub_worker, stubs
from support.numerics import DEVICE, slots
from support.stub_worker import BLOCK, config

pytestmark = pytest.mark.download

ROWS, COLUMNS, FEWEST = 4, 40, 2


class Runner(stub_worker.Worker):
    """Each row of its tables has slots of its own, a new one for each block."""

    def start(self, seed, policy):
        def usual_core(layer, qkv, b, a, out):
            metadata, (history, state) = self.context.attn_metadata["0"], layer.kv_cache[:2]
            x = self.x | {"mixed_qkv": qkv, "a": a, "b": b, "out": out} | metadata.rows
            x |= {"state": state, "conv_state": history.mT}
            reference.prefill_step(**x | {"indices": metadata.non_spec_state_indices_tensor})

        self.layer_class._forward_core = stubs.as_vllms(vllm.CORE, usual_core)
        assert self.load(config("yes", scheduler__policy=policy)) == (True, True)
        count, shapes = 1 + ROWS * COLUMNS, self.layer.get_state_shape()
        self.pools = [torch.full((count, *s), torch.nan, device=DEVICE) for s in shapes]
        self.layer.kv_cache = self.pools
        self.exact = in_float64({"state": self.pools[1], "conv_state": self.pools[0].mT})
        self.table = slots(*range(1, count)).view(ROWS, COLUMNS)
        groups = [Bag(layer_names=[])]
        groups += [Bag(layer_names=["0"], block_size=BLOCK)]
        tables = Bag(block_tables=[None, Bag(gpu=self.table)])
        self.state.initialize_kv_cache(Bag(kv_cache_groups=groups), tables)
        self.random, self.seen = random.Random(seed), Counter()
        self.computed, self.early = numpy.zeros(ROWS, int), policy != "fcfs"
        for row in range(ROWS):
            self.add(row)

    def add(self, row):
        self.state.remove_request(str(row))
        self.state.add_request(row, Bag(req_id=str(row)))

    def live_slot(self, row):
        return int(self.table[row, max(self.computed[row] - 1, 0) // BLOCK])

    def read(self, row, reader):
        slot = self.live_slot(row)
        found, exact = self.pools[1][slot].double(), self.exact["state"][slot]
        torch.testing.assert_close(found, exact, rtol=0, atol=1e-4)
        self.seen[reader] += 1

    def step(self, lengths=None):
        chosen = self.random.sample(range(ROWS), self.random.choice([1, 2, 3, 4, 4, 4, 4, 4]))
        chosen = sorted(chosen) if self.random.random() < 0.5 else chosen
        lengths = lengths or {row: self.random.choice([1] * 15 + [3]) for row in chosen}
        rows = sorted(lengths, key=lambda row: lengths[row] > 1 or not self.computed[row])
        counts, before = numpy.array([lengths[row] for row in rows]), self.computed[rows]
        decodes = int(((counts == 1) & (before > 0)).sum())
        batch = Bag(idx_mapping_np=numpy.array(rows), num_scheduled_tokens=counts)
        batch.has_prefill, batch.num_computed_tokens_np = decodes < len(rows), before
        self.state.preprocess_state(batch)
        sources = [self.live_slot(row) for row in rows]
        self.computed[rows] += counts
        live = [self.live_slot(row) for row in rows]
        for pool in (*self.pools[:2], *self.exact.values()):  # vLLM moves no rings
            pool[live] = pool[sources]

        token = self.inputs.token(int(counts.sum()))
        token["out"] = token["out"][:, 0]
        tables = {"cu_seqlens": slots(0, *counts.cumsum()), "has_initial_state": slots(*before) > 0}
        exact = in_float64(self.x | token) | self.exact | tables | {"indices": slots(*live)}
        metadata = Bag(
            **{"num_decodes": decodes, "num_prefills": len(rows) - decodes, "rows": tables},
            **{"num_actual_tokens": int(counts.sum()), "replayssm_align_block_size": BLOCK},
            non_spec_state_indices_tensor=slots(*live),
        )
        self.context = Bag(attn_metadata={"0": metadata})
        self.state.prepare_attn(batch)
        self.layer._forward_core(*(token[name] for name in ("mixed_qkv", "b", "a", "out")))
        self.state.postprocess_state()
        expected = reference.prefill_step(**exact)
        torch.testing.assert_close(token["out"].double(), expected, rtol=0, atol=1e-4)
        self.seen["deferred" if decodes >= FEWEST else "plain", batch.has_prefill] += 1

        for row in rows:
            if self.computed[row] % BLOCK == 0:
                self.read(row, "prefix cache")
            elif self.early and self.computed[row] % BLOCK == BLOCK - 1:
                self.read(row, "cancelled step")
            elif (luck := self.random.random()) < 0.04:
                self.add(row)
                self.read(row, "streaming input")
            elif luck < 0.06:  # it ends, and another takes its row and its slots
                self.state.remove_request(str(row))
                self.computed[row] = 0
                self.add(row)


@pytest.fixture
def runner(env, monkeypatch):
    def fold(layers, *rows, **options):
        reference.fold([layer.kv_cache[1:] for layer in layers], *rows, **options)

    monkeypatch.setattr(gdn_decode, "deferred_step", reference.deferred_step)
    monkeypatch.setattr(folds, "fold", fold)
    monkeypatch.setattr(choice, "fewest_rows", lambda *_: FEWEST)
    with stub_worker.among_stubs(env, monkeypatch):
        yield Runner()


@pytest.mark.parametrize(("seed", "policy"), [(0, "fcfs"), (1, "priority")])
def test_no_token_is_lost(runner, seed, policy):
    runner.start(seed, policy)
    for _ in range(200):
        runner.step()
    assert len(runner.seen) == 6 + (policy == "priority") and min(runner.seen.values()) > 1


def test_while_the_same_rows_decode_nothing_is_copied_to_the_gpu(runner, monkeypatch):
    runner.start(0, "fcfs")
    monkeypatch.setattr(runner.random, "random", lambda: 1)  # no request ends
    monkeypatch.setattr(ledger, "_staged", staged := mock.Mock(wraps=ledger._staged))
    for _ in range(BLOCK - 1):
        runner.step(dict.fromkeys(range(ROWS), 1))
    assert runner.seen["deferred", False] == BLOCK - 2 > 1 == staged.call_count


def test_without_the_folds_some_would_be(runner, monkeypatch):
    monkeypatch.setattr(folds, "fold", lambda *_, **__: None)
    runner.start(0, "fcfs")
    with pytest.raises(AssertionError, match="not close"):
        [runner.step() for _ in range(20)]
