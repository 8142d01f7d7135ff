"""Whatever a scheduler does, every reader of a slot finds its true state.

The kernels are their references, so that runs can be long.
"""

import random
from collections import Counter
from unittest import mock

import numpy
import pytest
import torch

import gdn_decode
from gdn_decode import reference
from gdn_patch.measure.accuracy import in_float64
from gdn_patch.server.core import fold_planner
from gdn_patch.server.core.fold_planner import Batch, Cache, FoldPlanner
from gdn_patch.server.core.ring_store import RingStore
from gdn_patch.server.core.rings import Rings
from gdn_patch.server.states import STATES
from support.numerics import DEVICE, slots
from support.plain_layer import PlainLayer, step_of

ROWS, COLUMNS, BLOCK, FEWEST = 4, 40, 8, 2


class Runner:
    """Each row of its table has slots of its own, a new one for each block."""

    def __init__(self, seed, may_cancel_steps=False, are_apart=False):
        self.layer = layer = PlainLayer(count := 1 + ROWS * COLUMNS)
        self.pools = {name: layer.x[name].fill_(torch.nan) for name in ("state", "conv_state")}
        self.exact = in_float64(self.pools)
        self.table = slots(*range(1, count)).view(ROWS, COLUMNS)
        layer.core.rings = rings = Rings(half_reads=False, fewest_rows=FEWEST)
        if are_apart:
            rings.store = RingStore(ROWS, torch.device(DEVICE))
            rings.store.reset(ROWS)
            layer.d, layer.k, layer.g = (pool[:ROWS] for pool in layer.rings().values())
        self.planner = FoldPlanner(rings, [layer], ROWS, torch.device(DEVICE), may_cancel_steps)
        self.planner.cache = Cache(lambda rows, columns: self.table[rows, columns][None], BLOCK)
        rings.allocate_tables(ROWS, torch.device(DEVICE))
        self.random, self.seen = random.Random(seed), Counter()
        self.computed, self.early = numpy.zeros(ROWS, int), may_cancel_steps
        for row in range(ROWS):
            self.add(row)

    def add(self, row):
        self.planner.remove(str(row))
        self.planner.add(str(row), row)
        if store := self.planner.rings.store:
            store.add(str(row), row)

    def live_slot(self, row):
        return int(self.table[row, max(self.computed[row] - 1, 0) // BLOCK])

    def read(self, row, reader):
        slot = self.live_slot(row)
        found, exact = self.pools["state"][slot].double(), self.exact["state"][slot]
        torch.testing.assert_close(found, exact, rtol=0, atol=1e-4)
        self.seen[reader] += 1

    def step(self, lengths=None):
        chosen = self.random.sample(range(ROWS), self.random.choice([1, 2, 3, 4, 4, 4, 4, 4]))
        chosen = sorted(chosen) if self.random.random() < 0.5 else chosen
        lengths = lengths or {row: self.random.choice([1] * 15 + [3]) for row in chosen}
        rows = sorted(lengths, key=lambda row: lengths[row] > 1 or not self.computed[row])
        counts, before = numpy.array([lengths[row] for row in rows]), self.computed[rows]
        is_prompt = numpy.array([self.random.random() < 0.03 for _ in rows])
        self.planner.before_moves(batch := Batch(numpy.array(rows), before, counts, is_prompt))
        sources = [self.live_slot(row) for row in rows]
        self.computed[rows] += counts
        live = [self.live_slot(row) for row in rows]
        for pool in (*self.pools.values(), *self.exact.values()):  # the host moves no rings
            pool[live] = pool[sources]

        step = step_of(counts.tolist(), live, (before > 0).tolist())
        x = self.layer.activations(int(counts.sum()))
        given = dict(zip(("mixed_qkv", "a", "b", "out"), x, strict=True))
        tables = {"cu_seqlens": slots(0, *counts.cumsum()), "has_initial_state": slots(*before) > 0}
        exact = in_float64(self.layer.x | given) | self.exact | tables | {"indices": slots(*live)}
        self.planner.before_step(batch, step)
        self.layer.run(step, x)
        self.planner.after_step()
        expected = reference.prefill_step(**exact)
        torch.testing.assert_close(x.out.double(), expected, rtol=0, atol=1e-4)
        is_deferred = step.decodes and step.decodes.rows >= FEWEST
        self.seen["deferred" if is_deferred else "plain", bool(step.prompts)] += 1

        for row, in_its_prompt in zip(rows, is_prompt, strict=True):
            if self.computed[row] % BLOCK == 0 or in_its_prompt:
                self.read(row, "prefix cache")
            elif self.early and self.computed[row] % BLOCK == BLOCK - 1:
                self.read(row, "cancelled step")
            elif (luck := self.random.random()) < 0.04:
                self.add(row)
                self.read(row, "streaming input")
            elif luck < 0.06:  # it ends, and another takes its row and its slots
                self.planner.remove(str(row))
                self.computed[row] = 0
                self.add(row)


@pytest.fixture(autouse=True)
def by_the_references(patched, monkeypatch):
    def fold(_, layers, *rows):
        pools = [[x.x["state"], x.d, x.k, x.g] for x in layers]
        reference.fold(pools, *rows[:4], ring_indices=rows[4])

    monkeypatch.setattr(gdn_decode, "deferred_step", reference.deferred_step)
    monkeypatch.setattr(Rings, "fold", fold)
    STATES.running.clear()  # so the host takes all other rows


@pytest.mark.parametrize(
    ("may_cancel_steps", "are_apart"), [(False, False), (True, False), (False, True)]
)
def test_no_token_is_lost(may_cancel_steps, are_apart):
    runner = Runner(int(may_cancel_steps), may_cancel_steps, are_apart)
    for _ in range(200):
        runner.step()
    assert len(runner.seen) == 6 + may_cancel_steps and min(runner.seen.values()) > 1


def test_while_the_same_rows_decode_nothing_is_copied_to_the_gpu(monkeypatch):
    runner = Runner(0)
    monkeypatch.setattr(runner.random, "random", lambda: 1)  # no request ends
    monkeypatch.setattr(fold_planner, "staged", staged := mock.Mock(wraps=fold_planner.staged))
    for _ in range(BLOCK - 1):
        runner.step(dict.fromkeys(range(ROWS), 1))
    assert runner.seen["deferred", False] == BLOCK - 2 > 1 == staged.call_count


def test_without_the_folds_some_would_be(monkeypatch):
    monkeypatch.setattr(Rings, "fold", mock.Mock())
    runner = Runner(0)
    with pytest.raises(AssertionError, match="not close"):
        [runner.step() for _ in range(20)]


def test_a_store_gives_no_ring_twice():
    (store := RingStore(4, torch.device(DEVICE))).reset(2)
    store.add("a", 3), store.add("b", 0), store.remove("a"), store.add("c", 1)
    assert store.by_request[0] != store.by_request[1]
    with pytest.raises(RuntimeError, match="no ring left"):
        store.add("d", 2)
