"""What a calibration makes of its timings, and its candidates on a GPU."""

import math
from concurrent.futures import Future, wait
from types import SimpleNamespace

import pytest
import torch

from gdn_decode import tuning
from gdn_decode.launch import gpu_of
from gdn_decode.schedule import Gpu
from gdn_patch.hosts.vllm import VLLM
from gdn_patch.measure import compile_ahead, ops
from gdn_patch.measure.delta_rule.layer import Layer
from gdn_patch.tune import choose, timings, validate
from gdn_patch.tune.choose import Timing
from gdn_patch.tune.short import NoisyError, ShortSearch
from support.numerics import DEVICE
from support.shortlists import ARCHES, MODELS, shortlists

(PACKED,), LAYER = ops.records(["packed"]), Layer(1, 1)
QUIET = 10, 12, 12, 0.01  # ours, the peer's usual and least time, and the noise


@pytest.fixture
def wins(path, monkeypatch):
    def search(**by_batch):
        def times(operation, variant, layer, batch, schedules, *_):
            given = by_batch.get(f"at_{batch}", QUIET)
            ours, usual, least, noise = given.pop(0) if isinstance(given, list) else given
            return [Timing(dict.fromkeys(schedules, ours), {"a": usual}, {"a": least}, noise)]

        monkeypatch.setattr(timings, "time_schedules", times)
        stock = SimpleNamespace(host=VLLM, version="0")
        short = ShortSearch(PACKED, PACKED.variants[:1], LAYER, DEVICE, stock, 1 << 30, on_check=id)
        short.start_compiling(lambda *_: compiled)
        entries = tuning.from_json(tuning.as_json(short.entries()))  # so the group is whole
        return entries[PACKED.variants[0].key(LAYER.shape, short.gpu)].hosts["vllm"].ours_runs

    (compiled := Future()).set_result(None)
    monkeypatch.setattr(validate, "family_of", lambda *_: "one")
    return search


@pytest.mark.parametrize(
    "timing",
    [(24, 12, 12, 0), (12, 12, 12, 0), (10, 11, 9.9, 0.1), (5, 12, 12, 0.3)],
    ids=["twice as slow", "a draw", "a disturbed peer", "noise"],
)
def test_stock_keeps_all_but_a_clear_win(wins, timing):
    assert wins() == tuning.always(True)
    assert wins(at_16=timing) == ((4, True), (63, False), (math.inf, True))


@pytest.mark.parametrize("bursts", [1, 3])
def test_a_size_is_timed_again_until_it_is_quiet_and_no_further(wins, bursts):
    noisy, slow = [(30, 12, 12, 0.6)] * bursts, (24, 12, 12, 0)
    assert wins(at_1=[*noisy, QUIET, slow]) == tuning.always(True)
    assert not wins(at_1=[*noisy, slow, QUIET]).at(1)


def test_much_noise_gives_no_figures(wins):
    with pytest.raises(NoisyError):
        wins(**dict.fromkeys(("at_1", "at_64"), (5, 12, 12, 0.3)))


def test_a_lone_win_is_given_back_only_among_small_batches():
    won = {1: True, 2: False, 4: True, 8: False, 64: True, 256: False}
    assert choose.without_lone_wins(won, 64) == won | {4: False}
    assert choose.without_lone_wins(won, 0) == won


@pytest.mark.parametrize("arch", ARCHES)
def test_each_shortlist_has_two_that_a_table_can_hold(arch):
    for model in MODELS:
        for record, variant, layer, found in shortlists(Gpu("cuda", arch, 32), model):
            assert len(set(found)) >= 2 and not any(map(variant.fault_in, found)), variant.name
            if arch == 121 and record.name in ("packed", "step", "tokens"):
                assert any(each.rows * each.tiles == layer.V for each in found), variant.name


@pytest.mark.gpu
def test_the_candidates_of_the_small_gpus_are_right_on_this_one():
    gpu = gpu_of(torch.device("cuda"))
    work = {
        (record, variant, layer, variant.runnable(schedule, gpu))
        for arch in (86, 121)
        for record, variant, layer, found in shortlists(Gpu("cuda", arch, 32), "35B-A3B")
        for schedule in found
        if record.applies(variant, layer)
    }
    with compile_ahead.compilers(gpu) as submit:
        wait([submit(*each) for each in work])
    for each in sorted(work, key=lambda each: str(each[2])):
        assert validate.family_of(*each, "cuda")[0] == each[1].family(each[3])
