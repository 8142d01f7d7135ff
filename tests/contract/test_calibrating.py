"""Calibration in a real vLLM: when it runs, for what, and who learns of it."""

import json
import multiprocessing
import os
import re
from unittest import mock

import pytest
import transformers
from test_config import FOUR_B, HOPPER, as_served, saved
from vllm import distributed, envs
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.v1.engine import core_client

import gdn_patch
from gdn_decode import tuning
from gdn_decode.schedule import INTERPRETER, Gpu
from gdn_patch.calibration import results, supervisor
from gdn_patch.calibration.results import Outcome
from gdn_patch.server.states import STATES
from gdn_patch.server.vllm import calibration, facts
from support import tiny
from support.driving import mtp

RTX = Gpu("cuda", 89, 32, "RTX 4090")
UNTIMED = RTX._replace(name=INTERPRETER.name)  # the engine's kernels go by its figures


@pytest.fixture
def measure(tmp_path, monkeypatch):
    """Ours wins, but for the outcomes given by operation."""

    def run(needs, *_, **outcomes):
        for need in needs:
            variants = [tuning.VARIANTS[key.kernel] for key in need.keys]
            won = {need.rival or "any": tuning.Comparison("0", tuning.always(True))}
            entry = tuning.Entry(tuning.always(SCHEDULES[variants[0].schedule_type]), won)
            keys = [need.keys[0]._replace(kernel=each.name) for each in variants[0].group]
            timed = {
                "outcome": Outcome.TIMED,
                "entries": tuning.as_json(dict.fromkeys(keys, entry)),
            }
            yield (
                need,
                {"outcome": outcomes[need.operation]} if need.operation in outcomes else timed,
            )

    def with_outcomes(**outcomes):
        supervisor.run = mock.Mock(side_effect=lambda *given: run(*given, **outcomes))
        return supervisor.run

    monkeypatch.setenv(tuning.VARIABLE, str(tmp_path / "tuning.json"))
    (tmp_path / "tuning.json").write_bytes(tuning.encode({}))
    monkeypatch.setattr(supervisor, "LOCK", f"\0gdn-decode test {os.getpid()}")
    return with_outcomes


SCHEDULES = {
    kind: kind(*fields)
    for name, fields in {
        "packed": (16, 1, 4),
        "prefill": (32, 4, 1),
        "verify": (4, 32, 1),
        "attention": (16, 64, 4, 1, 8),
        "projections": (16, 4, 32, 1),
        "batched projections": (64, 64, 4, 1, 4),
        "head": (64, 4, 3),
    }.items()
    for kind in [tuning.VARIANTS[name].schedule_type]
}


def planned(model, gpu, **options):
    STATES.calibration = None
    found = as_served(model, gpu, **options)
    needs = STATES.calibration.needs if STATES.calibration else []
    return found, [f"{need}/{need.chosen}".rstrip("/") for need in needs]


def test_status_says_what_will_be_measured_most_valuable_first(tmp_path, measure):
    gdn_patch.patch()
    dense = saved(transformers.Qwen3_5TextConfig(**FOUR_B), tmp_path / "dense")
    found, needs = planned(dense, RTX)
    assert needs[:8] == [
        *("packed", "step", "step, norm", "deferred", "projections", "head"),
        *("prefill/flashinfer", "attention/vLLM's FlashAttention 2"),
    ]
    assert "batched projections" in needs[8:]
    assert "runs at the next start" in found["calibration"].why
    assert {found[name].state for name in ("lean step", "deferred writes")} == {"undecided"}
    assert "verify/cuda" in (needs := planned(dense, RTX, **mtp())[1]) and "deferred" not in needs
    assert "deferred" not in planned(dense, RTX, use_replayssm=False)[1]
    sparse = saved(transformers.Qwen3_5MoeTextConfig(), tmp_path / "sparse")
    assert "experts/auto" in planned(sparse, RTX)[1]

    tuning.CALIBRATED.clear()
    found, needs = planned(dense, HOPPER)
    assert not needs and "calibration" not in found
    os.environ["GDN_DECODE_CALIBRATE"] = "1"
    assert planned(dense, HOPPER)[0]["deferred writes"].state == "undecided"
    os.environ["GDN_DECODE_CALIBRATE"] = "0"
    gdn_patch.patch()
    tuning.CALIBRATED.clear()
    found, _ = planned(dense, RTX)
    assert found["calibration"].why.endswith("is 0") and found["lean step"].state == "off"


def test_it_runs_once_before_the_weights_and_a_fault_costs_only_its_features(log, measure):
    def load_weights(*given, load=DefaultModelLoader.load_weights):
        assert child.call_count == 1
        return load(*given)

    child, needs = measure(prefill=Outcome.WRONG, deferred=Outcome.NOISY), calibration._needs
    calibration._needs = lambda engine, _: needs(engine, UNTIMED)
    DefaultModelLoader.load_weights = load_weights
    os.environ["GDN_DECODE_LEAN_STEP"], os.environ["GDN_DECODE_ATTENTION"] = "1", "0"
    engine = tiny.Engine()
    engine.add(engine.prompt(9), 3)
    engine.run()
    assert engine.worst_error() < tiny.RIGHT and child.call_count == 1
    states = dict(re.findall(r"\| ([a-z ]+?) +(on|off) ", log()))
    assert [states[n] for n in ("fused step", "lean step", "deferred writes")] == [
        "on",
        "off",
        "off",
    ]
    assert len(re.findall("WARNING.*", log())) == 1 and "goes on at the next start" in log()
    assert STATES.fallbacks == {"lean step"}


def test_ranks_without_a_disk_share_one_calibration(tmp_path, measure):
    def work(rank):
        with set_current_vllm_config(config):
            distributed.init_distributed_environment(2, rank, f"file://{tmp_path}/x", 0, "gloo")
        child = measure(**{("packed", "step")[rank]: Outcome.CRASHED})
        course = calibration._course(config, needs)
        calibration._run_once_for_all(course, config)
        found = [child.call_count, results.encode(course.found).decode()]
        (tmp_path / f"{rank}.json").write_text(json.dumps(found))
        distributed.get_world_group().barrier()

    os.environ["GDN_DECODE_ATTENTION"] = "0"
    gdn_patch.patch()
    results.save, config = mock.Mock(side_effect=OSError("read-only")), tiny.config()
    needs = [*calibration._needs(facts.of_engine(config), RTX)]
    ranks = [multiprocessing.get_context("fork").Process(target=work, args=[n]) for n in (0, 1)]
    for rank in ranks:
        rank.start()
    assert [rank.join(60) or rank.exitcode for rank in ranks] == [0, 0]
    calls, found = zip(
        *(json.loads((tmp_path / f"{n}.json").read_text()) for n in (0, 1)), strict=True
    )
    assert sum(calls) == 1 and found[0] == found[1] and "crashed" in found[0]


@pytest.mark.parametrize(("given", "timeout", "seconds"), [(None, 800, 80), ("300", 300, 30)])
def test_it_stays_inside_the_time_that_vllm_waits(given, timeout, seconds):
    name = "VLLM_ENGINE_READY_TIMEOUT_S"
    os.environ.update({name: given} if given else {})
    gdn_patch.patch()
    assert getattr(envs, name) == timeout and (given or getattr(core_client, name) == timeout)
    assert calibration._seconds(tiny.config()) == seconds
    assert calibration._seconds(tiny.config(distributed_timeout_seconds=100)) == 10
