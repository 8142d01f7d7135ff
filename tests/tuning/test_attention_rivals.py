"""`tune` for attention, which has two rivals and two kinds of schedule. The times are made up."""

import math
from concurrent.futures import Future
from types import SimpleNamespace

from gdn_decode.attention.schedules import DRAFTS, ONE, PROMPTS, Schedule, variant_for
from gdn_patch.hosts.vllm import VLLM
from gdn_patch.measure.attention import peers
from gdn_patch.measure.attention.layer import Layer
from gdn_patch.measure.ops.attention import RECORD
from gdn_patch.tune import search, timings
from gdn_patch.tune.choose import Timing
from support.numerics import DEVICE

LAYER, STOCK = Layer(1, 1, 16, block=64), SimpleNamespace(host=VLLM, version="0.35.0")
FAST = Schedule(16, 64, 4, 2, programs=16)


def made_up(operation, variant, layer, batch, schedules, *_):
    """From 8 requests on, and for short prompts, FlashAttention wins at one of two lengths."""
    ours = {schedule: 10 if schedule == FAST else 11 for schedule in schedules}
    close = 9 if batch >= 8 or variant is PROMPTS else 12
    return [Timing(ours, {"flash": time, "triton": 20}) for time in (15, close)]


def test_each_rival_keeps_what_it_wins_at_any_length_and_what_was_not_timed(path, monkeypatch):
    (compiled := Future()).set_result(None)
    monkeypatch.setattr(timings, "time_schedules", made_up)
    monkeypatch.setattr(peers, "rivals", lambda *_: {"flash": "FA", "triton": "Triton"})
    monkeypatch.setattr(RECORD, "candidates", lambda variant, *_: [FAST] * (variant is ONE))
    for variant in (ONE, PROMPTS):
        work = search.Search(RECORD, variant.group, LAYER, DEVICE, STOCK, 1 << 30)
        work.start_compiling(lambda *_: compiled)
        assert not work.run(math.inf).dropped

    def runs(variant, rival):
        return variant.ours_runs(LAYER.shape, work.gpu, rival)

    assert DRAFTS.schedules(LAYER.shape, work.gpu).values == [FAST]
    assert runs(ONE, "FA") == runs(DRAFTS, "FA") == ((4, True), (math.inf, False))
    assert runs(ONE, "Triton") == ((512, True), (math.inf, False))
    assert runs(PROMPTS, "FA").values == [False] and runs(PROMPTS, "Triton").at(256)
    assert runs(variant_for(511), "FA").values == [False] and runs(variant_for(512), "FA").at(4)
