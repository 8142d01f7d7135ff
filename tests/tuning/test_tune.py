"""`tune` around real kernels. Without a GPU, the times are made up."""

import contextlib
import json
import math
import signal
import subprocess
import sys
import time
from concurrent.futures import Future
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gdn_decode import tuning
from gdn_decode.delta_rule.schedule import Schedule
from gdn_decode.launch import gpu_of
from gdn_decode.prefill.schedules import Schedule as PrefillSchedule
from gdn_decode.rings.schedule import Schedule as RingSchedule
from gdn_decode.schedule import Gpu, Variant
from gdn_decode.tuning import VARIANTS
from gdn_patch import display
from gdn_patch.errors import PatchError
from gdn_patch.hosts.vllm import VLLM
from gdn_patch.measure import ops
from gdn_patch.measure.delta_rule.layer import Layer
from gdn_patch.measure.delta_rule.record import DeltaRuleOperation
from gdn_patch.measure.peers import installed_stock
from gdn_patch.tune import choose, search, store, timings, validate
from gdn_patch.tune.choose import Timing
from support import example_op, records
from support.envs import ROOT, neutral_environ, our_path, run
from support.numerics import DEVICE
from support.tables import SLOW, table

SCRIPT = ROOT / "apply_kernel.py"
LAYER, GPU = Layer(1, 1, 32, 32), gpu_of(torch.device(DEVICE))
SIZES, PACKED = (1, 1, 32, 32), ops.records(["packed"])[0]
SMALL, LARGE, OTHER = Schedule(16, 1, 4), Schedule(32, 1, 4), Schedule(16, 1, 2)


def made_up(operation, variant, layer, batch, schedules, *_):
    """OTHER is the best at batch 1 alone, and the host at batch 64 alone."""
    times = {SMALL: 3 + 1.2 * batch, LARGE: 5 + batch, OTHER: 2 + 2 * batch}
    peers = {"stock": 60 if batch == 64 else 999}
    return [Timing({s: times.get(s, 99.0 * batch) for s in schedules}, peers)]


@pytest.fixture
def tune(path, monkeypatch):
    def compiled(*_):
        job = Future()
        job.set_result(None)
        return job

    def run_all(*names, submit=compiled, layers=None):
        layers = layers or {record: [LAYER] for record in ops.records(names)}
        monkeypatch.setattr(search, "compilers", lambda _: contextlib.nullcontext(submit))
        stock = SimpleNamespace(host=VLLM, version="0.35.0")
        with search.searches(layers, stock, DEVICE) as todo:
            return [work() for work in todo]

    for record in ops.records():
        monkeypatch.setattr(type(record), "candidates", lambda *_: [OTHER, SMALL, LARGE])
    monkeypatch.setattr(timings, "room", lambda: 1 << 30)
    monkeypatch.setattr(timings, "time_schedules", made_up)
    monkeypatch.setattr(Variant, "defaults", lambda *_: tuning.Ranges())
    monkeypatch.setattr(DeltaRuleOperation, "tuned_batches", lambda *_: [2**n for n in range(10)])
    store.save(table(GPU.name, SIZES))
    return run_all


def stored(kernel):
    return VARIANTS[kernel].schedules(LAYER.shape, GPU).values


def test_the_winners_of_one_family_are_stored_and_the_host_keeps_its_win(tune, capsys):
    (result,) = tune("packed")
    assert VARIANTS["packed"].schedules(LAYER.shape, GPU) == ((11, SMALL), (math.inf, LARGE))
    runs = VARIANTS["packed"].ours_runs(LAYER.shape, GPU, "vllm")
    assert runs == ((32, True), (127, False), (math.inf, True))
    assert result.rows[0] == search.Row("packed", 1, 99, 4.2, 999, True) and not result.dropped
    assert stored("replay") == [SLOW]

    results = json.loads(json.dumps([result], default=vars))
    display.tuned({"machine": {}, "stock": "vLLM", "table": "T", "results": results}, "vLLM")
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["packed", "1", "99.00", "4.20", "23.57x", "999.00", "ours"] in lines
    assert ["packed", "64", "6336.00", "69.00", "91.83x", "60.00", "peer"] in lines


def nudge(out, state):
    """By one ulp, which no comparison with float64 can see."""
    state.view(torch.int32)[:, 0, 0, 0] ^= 1


FAULTS = {
    "gave wrong results": lambda out, state: state.mul_(1.001),
    "broke batch invariance": lambda out, state: len(out) > 3 and nudge(out, state),
    "could not run (ZeroDivisionError)": lambda out, state: 1 / 0,
}


def spoil(monkeypatch, fault, *schedules):
    sound = PACKED.function

    def spoilt(**arguments):
        out, state = sound(**arguments)
        if not schedules or PACKED.launchers[0]._held in schedules:
            fault(out, state)
        return out, state

    monkeypatch.setattr(PACKED, "function", spoilt)


@pytest.mark.parametrize("why", FAULTS)
def test_a_faulty_schedule_is_dropped_however_fast(tune, monkeypatch, why):
    spoil(monkeypatch, FAULTS[why], SMALL)
    assert tune("packed")[0].dropped == {why: 1} and stored("packed") == [LARGE]


def test_schedules_that_round_differently_never_share_an_entry(tune, monkeypatch):
    spoil(monkeypatch, nudge, SMALL)
    assert not tune("packed")[0].dropped and len(stored("packed")) == 1


def test_if_all_are_wrong_nothing_is_stored(tune, monkeypatch, path):
    before = path.read_bytes()
    spoil(monkeypatch, FAULTS["gave wrong results"])
    with pytest.raises(PatchError, match="gave wrong results"):
        tune("packed")
    assert path.read_bytes() == before


def test_an_interruption_keeps_what_was_finished_and_what_was_there(tune, monkeypatch):
    def interrupted(operation, *rest):
        if operation.name == "recurrent":
            raise KeyboardInterrupt
        return made_up(operation, *rest)

    monkeypatch.setattr(timings, "time_schedules", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tune("packed", "recurrent")
    store.reload()
    assert stored("packed") == [SMALL, LARGE] and stored("recurrent") == [SLOW]


def test_what_is_not_compiled_in_time_is_left_out(tune, monkeypatch):
    def submit(operation, variant, layer, schedule):
        job = Future()
        if schedule != SMALL:
            job.set_result(None)
        return job

    monkeypatch.setattr(search, "_SECONDS", 0)
    (why,) = tune("packed", submit=submit)[0].dropped
    assert "in time" in why and stored("packed") == [LARGE]


def test_batches_that_do_not_fit_take_the_last_schedule_that_did(tune, monkeypatch):
    monkeypatch.setattr(timings, "time_schedules", lambda *x: made_up(*x) if x[3] < 8 else [])
    assert max(row.batch for row in tune("packed")[0].rows) == 4 and stored("packed") == [SMALL]
    monkeypatch.setattr(timings, "time_schedules", lambda *x: [])
    with pytest.raises(PatchError, match="out of memory"):
        tune("packed")


def test_the_step_fuses_no_further_than_it_was_timed(tune):
    tune("step")
    assert VARIANTS["step"].ours_runs(LAYER.shape, GPU, "vllm") == ((16, True), (math.inf, False))


def test_an_operation_of_another_kind_is_tuned(tune, monkeypatch):
    def times(operation, variant, layer, batch, schedules, *_):
        return [Timing({s: s.block if batch < 8 else 1e6 / s.block for s in schedules}, {})]

    monkeypatch.setattr(timings, "time_schedules", times)
    monkeypatch.setattr(Variant, "defaults", lambda self, *given: self.rule_of_thumb(*given))
    tune(layers={example_op.RECORD: [example_op.Layer(512)]})
    assert example_op.SCALE.schedules(512, GPU) == ((5, (256,)), (math.inf, (1024,)))


@pytest.mark.parametrize("name", ["tokens, single", "replay", "replay, half reads", "recurrent"])
def test_a_sound_candidate_is_accepted(name):
    (record, variant), layer = records.VARIANTS[name], Layer(1, 1, 128, 16)
    schedule = variant.runnable(next(record.candidates(variant, layer, GPU)), GPU)
    assert validate.family_of(record, variant, layer, schedule, DEVICE)[0] == schedule.family


@pytest.mark.parametrize(
    "gpu", [Gpu("cuda", 80, 32), Gpu("cuda", 121, 32), Gpu("hip", "gfx942", 64)], ids=str
)
@pytest.mark.parametrize("record", records.RECORDS, ids=lambda record: record.name)
def test_every_candidate_can_be_stored(gpu, record):
    largest = [Layer(1, 1, 256, 256)] if isinstance(record, DeltaRuleOperation) else []
    for layer in (*record.layers.real, record.layers.odd, *largest):
        for first in (variant for variant in record.variants if not variant.same_bits_as):
            found = [first.runnable(s, gpu) for s in record.candidates(first, layer, gpu)]
            assert found and not any(map(first.group[-1].fault_in, found))
            for schedule in (schedule for schedule in found if not first.fault_in(schedule)):
                entry = tuning.Entry(tuning.always(schedule), {})
                entries = {variant.key(layer.shape, gpu): entry for variant in first.group}
                assert tuning.decode(tuning.encode(entries)) == entries


@given(st.lists(st.tuples(st.floats(1.04, 1.2), *[st.floats(1, 1.1)] * 3), min_size=1, max_size=10))
def test_the_choice_is_near_the_best_at_every_batch_and_never_slower_than_the_host(times):
    members = [SMALL, LARGE, SLOW]
    by_batch = {
        2**n: [Timing(dict(zip(members, ours, strict=True)), {"stock": peer})]
        for n, (peer, *ours) in enumerate(times)
    }
    chosen = choose.schedules(members, by_batch, 6)
    won = {batch: choose.wins(chosen.at(6 * batch), h) for batch, h in by_batch.items()}
    for batch, (timing,) in by_batch.items():
        ours = timing.ours[chosen.at(6 * batch)]
        assert ours <= 1.0101 * min(timing.ours.values())
        assert choose.ours_runs(won, 6).at(6 * batch) == (ours / timing.peer <= 1.01)


@pytest.mark.parametrize(("time", "winner"), [(99.7, SMALL), (99, OTHER)])
def test_another_rounding_needs_more_than_noise(time, winner):
    by_batch = {1: [Timing({SMALL: 100, OTHER: time}, {})]}
    assert choose.winners({SMALL: "default", OTHER: "other"}, [by_batch]) == [winner]


@pytest.mark.parametrize("room", [64 << 20, 384 << 20])
def test_the_batches_fit_the_room(room):
    for record, variant in (pair for pair in records.VARIANTS.values() if pair[0].pools):
        found = record.tuned_batches(variant, Layer(), room)
        least = 2 if record.name == "prefill" else 16  # its rows are whole prompts
        assert found[:2] == [1, 2] and least <= found[-1] <= 2 * room / Layer().state_bytes
        assert record.tuned_batches(variant, Layer(16, 1024), room)[0] == 1


def test_a_full_gpu_is_refused_at_once(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (900 << 20, 80 << 30))
    with pytest.raises(PatchError, match="900 are free"):
        timings.room()


def test_workers_fill_the_cache_and_end_with_their_parent(tmp_path):
    (script := tmp_path / "parent.py").write_text("""
import multiprocessing, os
from gdn_decode.schedule import Gpu
from gdn_decode.delta_rule.schedule import Schedule
from gdn_patch.measure.ops.packed import PLAIN, RECORD
from gdn_patch.measure.delta_rule.layer import Layer
from gdn_patch.measure.compile_ahead import compilers
if __name__ == "__main__":
    with compilers(Gpu("cuda", 80, 32)) as submit:
        submit(RECORD, PLAIN, Layer(1, 1), Schedule(32, 1, 4)).result()
        os._exit(0)
""")
    # Returns only once every process that shares its pipes has ended.
    run(
        sys.executable,
        script,
        TRITON_CACHE_DIR=str(tmp_path),
        TRITON_INTERPRET="0",
        PYTHONPATH=our_path(),
    )
    assert len(list(tmp_path.glob("*/gdn_decode_packed_kernel.cubin"))) == 1


def test_an_autotuners_configs_are_compiled_before_it_runs_past_one_that_fails(tmp_path):
    (script := tmp_path / "autotuned.py").write_text("""
import torch, triton, triton.language as tl
from gdn_decode.schedule import Gpu
from gdn_patch.measure import compile_ahead
@triton.autotune([triton.Config({"N": n}) for n in (16, 17, 32)], [])
@triton.jit
def fill(x, N: tl.constexpr):
    tl.store(x + tl.arange(0, N), 1)
compile_ahead.pretend_to_have(Gpu("cuda", 80, 32))
triton.runtime.Autotuner.run = lambda *_, **__: print("ran")
compile_ahead.compile_autotuned_side_by_side()
fill[(1,)](torch.zeros(32))
""")
    variables = {"TRITON_CACHE_DIR": str(tmp_path), "TRITON_INTERPRET": "0"}
    assert run(sys.executable, script, **variables, PYTHONPATH=our_path()).stdout == "ran\n"
    assert len(list(tmp_path.glob("*/fill.cubin"))) == 2


def bad_table(record, layer):
    bad = Schedule(64, 1, 8, lanes=32), PrefillSchedule(16, 4, 1), RingSchedule(8, 16, 1)
    by_type = {type(schedule): tuning.Entry(tuning.always(schedule), {}) for schedule in bad}
    return {v.key(layer.shape, GPU): by_type[v.schedule_type] for v in record.variants}


@pytest.mark.gpu
@pytest.mark.parametrize("name", [record.name for record in records.DELTA_RULE])
def test_from_a_bad_table_it_comes_within_3_percent_of_the_defaults(path, name):
    layer, stock, room = Layer(hidden=2560), installed_stock(), timings.room()
    if not stock or not any(key.gpu == GPU.name for key in tuning.shipped()):
        pytest.skip("needs vLLM, and a GPU that has defaults")
    (record,) = ops.records([name])
    store.save(bad_table(record, layer))
    with search.searches({record: [layer]}, stock) as todo:
        rows = [row for work in todo for row in work().rows]
    assert max(row.before / row.after for row in rows) > 1.2
    ratios = {}
    for row in rows:
        variant, size = VARIANTS[row.kernel], row.batch * layer.HV
        new, old = (
            find(layer.shape, GPU).at(size) for find in (variant.schedules, variant.defaults)
        )
        if new != old:
            found = timings.time_schedules(
                record, variant, layer, row.batch, [new, old], stock, room
            )
            ratios[row.kernel, row.batch] = fmean(t.ours[new] / t.ours[old] for t in found)
    print(f"{len(ratios)} of {len(rows)} schedules differ: {ratios}")
    assert max(ratios.values(), default=1) <= 1.03


@pytest.mark.gpu
def test_it_works_in_little_memory_and_stops_cleanly(path):
    torch.cuda.empty_cache()
    taken = torch.empty(torch.cuda.mem_get_info()[0] - (2 << 30), dtype=torch.uint8, device="cuda")
    command = [sys.executable, SCRIPT, "tune", "--heads=16,32"]
    environ = neutral_environ() | {tuning.VARIABLE: str(path)}
    with subprocess.Popen(command, env=environ, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not tuning.load()[0]:
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        said = process.communicate()[1]
    del taken
    torch.cuda.empty_cache()
    assert process.returncode == 130 and "Interrupted" in said and "Traceback" not in said, said
    assert {key.kernel for key in tuning.load()[0]} >= {"packed", "packed, prefetch"}
