"""`qualify`'s verdicts and processes. tests/contract and tests/engine run its engines."""

import math
import os
import signal
import threading
from pathlib import Path

import pytest

from gdn_patch import display
from gdn_patch.errors import PatchError
from gdn_patch.hosts.vllm import VLLM
from gdn_patch.install import locate
from gdn_patch.qualify import command, judging, runs
from gdn_patch.qualify.runs import Run

NAMES = ["arrivals", "preemption", "seeded_sampling", "reloaded_weights"]
USED = ["lean step", "deferred writes"]


def run_with(ended=NAMES, errors=(0.01, 0.02), scores=None, counts=None, used=USED, **more):
    found = {"errors": [*errors], "answers": [], "used": used, "withdrawn": []}
    scenarios = {name: found | {"count": (counts or {}).get(name, 6)} for name in ended}
    scores = {name: [0.02, 0.02] for name in NAMES} | (scores or {})
    return Run(NAMES, {"GPU": "x"}, 2**-7, scenarios, scores, **more)


@pytest.mark.parametrize(
    ("ours", "stock", "name", "state"),
    [
        ({}, {}, "arrivals", "same"),
        ({}, {"scores": {"arrivals": [0.04] * 9}}, "arrivals", "differs"),
        ({}, {"scores": {"arrivals": [0.0] * 999 + [0.2]}}, "arrivals", "differs"),
        ({}, {"scores": {"arrivals": [0.0, math.nan]}}, "arrivals", "differs"),
        ({}, {"scores": {"arrivals": []}}, "arrivals", "differs"),
        ({}, {"errors": [0.5]}, "arrivals", "untested"),
        ({"counts": {"preemption": 0}}, {}, "preemption", "untested"),
        ({"counts": {"seeded_sampling": 5}}, {}, "seeded_sampling", "differs"),
        ({"ended": NAMES[:1], "stage": "preemption"}, {}, "preemption", "differs"),
        ({}, {"ended": NAMES[:1]}, "preemption", "untested"),
        ({}, {"ended": NAMES[:3]}, "reloaded_weights", "skipped"),
    ],
)
def test_each_outcome(ours, stock, name, state):
    assert judging.outcomes(run_with(**ours), run_with(**stock))[name].state == state


SPOILT = run_with(scores={"arrivals": [1.0]})


@pytest.mark.parametrize(
    ("engines", "verdicts"),
    [
        ([run_with(), run_with()], ["passed", "passed"]),
        ([run_with(counts={"preemption": 0}), run_with()], ["untested", "untested"]),
        ([run_with(), SPOILT, run_with(used=USED[:1]), run_with()], ["passed", "failed"]),
        ([run_with(), SPOILT, run_with(used=USED[:1]), SPOILT], ["failed", "untested"]),
        ([Run(), run_with(), run_with(used=USED[:1]), run_with()], ["passed", "failed"]),
    ],
    ids=["pass", "no preemption", "reviewed tier", "checked tier", "no start"],
)
def test_a_mismatch_is_laid_to_its_tier(monkeypatch, capsys, engines, verdicts):
    monkeypatch.setattr(runs, "run_engine", lambda *_: engines.pop(0))
    found = command.try_engine([], {}, print)
    assert [found["features"][name] for name in USED] == verdicts and not engines
    assert found["passed"] == (verdicts == ["passed"] * 2)
    report = {"host": "vLLM", "model": None, "stored": "x", "passed": found["passed"]}
    display.qualified(report | {"engines": [found | {"flags": []}]})
    assert ("Not passed" in capsys.readouterr().out) != found["passed"]


@pytest.mark.parametrize(
    ("code", "cause"),
    [("print(sys.argv, os.environ['HF_TOKEN'])", "it died"), ("time.sleep(60)", "it froze")],
)
def test_an_engine_that_dies_or_freezes_is_an_error_with_a_log_and_no_secret(
    monkeypatch, code, cause
):
    monkeypatch.setattr(runs, "_START", f"import os, sys, time; {code}")
    monkeypatch.setattr(runs, "SECONDS_FOR_A_STAGE", 20 if "died" in cause else 0.2)
    with pytest.raises(PatchError, match=f"The stock engine failed at `start`: {cause}") as error:
        command.try_engine(["model"], os.environ | {"HF_TOKEN": "hf_verysecret"}, print)
    log = Path(str(error.value).split("kept as ")[1].split(". Check")[0])
    assert "verysecret" not in log.read_text() and ("job.json" in log.read_text()) == (
        "died" in cause
    )
    log.unlink()


@pytest.mark.download
def test_a_release_without_a_start_up_block_is_refused_at_once(make_env):
    environment = locate.servers(VLLM, str(make_env("0.27.1").python))
    with pytest.raises(PatchError, match=r"which vLLM 0\.27\.1 does not get"):
        command.qualify(environment, None, [], print)


@pytest.mark.download
def test_ctrl_c_does_not_wait_for_an_engine(make_env, monkeypatch, tmp_path):
    may_end, has_ended = threading.Event(), threading.Event()

    def engine(*_):
        may_end.wait(0.3)  # Python misses a signal that comes just as a thread begins to wait
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        may_end.wait(20)
        has_ended.set()

    monkeypatch.setenv("GDN_DECODE_TUNING", str(tmp_path / "tuning.json"))
    monkeypatch.setattr(command, "try_engine", engine)
    with pytest.raises(KeyboardInterrupt):
        command.qualify(locate.servers(VLLM, str(make_env("0.36.0").python)), "model", [], print)
    assert not has_ended.is_set()
    may_end.set()
