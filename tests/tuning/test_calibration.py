"""A start's calibration: its children, its file, and what it leaves to stock."""

import errno
import json
import logging
import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from gdn_decode import tuning
from gdn_decode.launch import gpu_of
from gdn_decode.tuning import VARIANTS, Comparison, Entry, always
from gdn_patch.calibration import results, supervisor
from gdn_patch.calibration.course import Course
from gdn_patch.calibration.needs import Turn, unless_known
from gdn_patch.calibration.results import Outcome
from gdn_patch.install import changes
from gdn_patch.measure.delta_rule.layer import Layer
from gdn_patch.tune import store
from support import planted
from support.envs import our_path, run
from support.numerics import DEVICE
from support.tables import SLOW, TINY_MODEL, table

LAYER, GPU = Layer(1, 2, 16, 32), gpu_of(torch.device(DEVICE))
MODEL, LOG = {"sizes": TINY_MODEL, "dtype": "bfloat16"}, logging.getLogger("ours")
KERNELS = {"packed": "packed", "step": "step", "tokens": "tokens, single"}
WINS = Entry(always(SLOW), {"vllm": Comparison("0", always(True))})

# A child without torch. PLAN has a line of Python for some operations; the others win.
SCRIPTED = """
import json, os, subprocess, sys, time
def note(**what): print("MARK" + json.dumps(what), flush=True)
with open(os.environ["CHILDREN"], "a") as file: print(os.getpid(), file=file)
plan, entries = json.loads(os.environ["PLAN"])
exec(plan.get("start", ""))
for need in json.loads(sys.argv[2])["needs"]:
    note(has_begun=True)
    result = {"outcome": "timed", "entries": entries[need["operation"]]}
    exec(plan.get(need["operation"], ""))
    note(result=result)
""".replace("MARK", supervisor._MARK)


def course(host="vLLM 0.36.0", names=KERNELS):
    each = (
        unless_known(name, [VARIANTS[KERNELS[name]]], LAYER.shape, GPU, "vllm", Turn.BASE)
        for name in names
    )
    return Course([need for found in each for need in found], host, MODEL, 1)


def outcomes(done):
    return [getattr(done.result(need), "outcome", None) for need in done.needs]


def takers(done):
    return [done.table()[need.keys[0]].hosts["vllm"].ours_runs.at(1) for need in done.needs]


@pytest.fixture
def start(path, monkeypatch, caplog):
    def run_one(seconds=60, of=course, **plan):
        keys = {n: VARIANTS[kernel].key(LAYER.shape, GPU) for n, kernel in KERNELS.items()}
        groups = {
            n: [k._replace(kernel=v.name) for v in VARIANTS[k.kernel].group]
            for n, k in keys.items()
        }
        entries = {n: tuning.as_json(dict.fromkeys(keys, WINS)) for n, keys in groups.items()}
        monkeypatch.setenv("PLAN", json.dumps([plan, entries]))
        (done := of()).run(0, False, seconds, LOG)
        return done

    (children := path.parent.parent / "children").touch()
    run_one.children = lambda: children.read_text().split()
    monkeypatch.setenv("CHILDREN", str(children))
    monkeypatch.setattr(supervisor, "LOCK", f"\0gdn-decode test {os.getpid()}")
    monkeypatch.setattr(supervisor, "_START", SCRIPTED)
    store.save({})
    caplog.set_level(logging.INFO)
    return run_one


def test_real_children_meet_a_wrong_kernel_and_a_crash_and_go_on(start, monkeypatch):
    line = "from support import planted; planted.plant({'packed': 'crash', 'step': 'wrong'})"
    real = planted.in_children(f"{line}; planted.without_a_gpu()")
    monkeypatch.setattr(supervisor, "_START", real)
    assert outcomes(done := start()) == [Outcome.CRASHED, Outcome.WRONG, Outcome.TIMED]
    assert takers(done) == [False, False, True]
    assert [done.result(need).is_unsafe for need in done.needs] == [True, True, False]


def test_a_later_start_only_reads_until_the_host_or_triton_changes(start, monkeypatch, caplog):
    assert takers(start()) == takers(start()) == [True] * 3 and len(start.children()) == 1
    assert len(caplog.messages) == 4 and "3/3" in caplog.messages[-1]
    start(of=lambda: course("vLLM 0.37.0"))
    monkeypatch.setattr("triton.__version__", "9")
    start()
    assert len(start.children()) == 3 and len(results.load()) == 9


def test_a_hang_costs_one_kernel_and_leaves_no_process(start, monkeypatch):
    monkeypatch.setattr(supervisor, "SECONDS_FOR_A_CHECK", 0.1)
    helper = "print(subprocess.Popen(['sleep', '99']).pid, file=open(os.environ['CHILDREN'], 'a'))"
    done = start(step=f"{helper}; note(is_checking=True); time.sleep(99)")
    assert outcomes(done) == [Outcome.TIMED, Outcome.HUNG, Outcome.TIMED]
    states = (Path(f"/proc/{child}/stat") for child in start.children())
    assert all(not stat.exists() or " Z " in stat.read_text() for stat in states)


def test_it_keeps_to_its_time_and_goes_on_at_the_next_start(start):
    before = time.monotonic()
    done = start(seconds=2, step="time.sleep(99)")
    assert time.monotonic() - before < 6 and takers(done) == [True, False, False]
    assert outcomes(done) == [Outcome.TIMED, Outcome.UNFINISHED, None]
    assert takers(start(packed="os.abort()")) == [True] * 3


@pytest.mark.parametrize(
    ("plan", "children"),
    [
        ({"tokens": "result = {'outcome': 'had noisy timings'}"}, 3),
        ({"tokens": "os.abort()"}, 3),
        ({"start": "sys.exit('no context')"}, 3),
        ({"tokens": "result = {'outcome': 'failed its check'}"}, 1),
    ],
    ids=["noise", "crash", "no start", "wrong"],
)
def test_what_may_pass_is_tried_at_three_starts(start, plan, children):
    assert not any(takers(start(**plan))[-1] for _ in range(4))
    assert len(start.children()) == children


@pytest.mark.parametrize("trouble", ["full", "no folder", "newer"])
def test_a_result_that_cannot_be_kept_still_counts(start, monkeypatch, caplog, path, trouble):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if trouble == "full":
        monkeypatch.setattr(changes, "replace_file", refuse)
    elif trouble == "no folder":
        monkeypatch.setattr(results, "path", lambda: Path("/dev/null/calibrations.json"))
    else:
        results.path().write_text('{"format": 2}')
    assert takers(start()) == [True] * 3
    (warning,) = (record for record in caplog.records if record.levelno > logging.INFO)
    assert "writable" in warning.getMessage()
    assert trouble != "newer" or results.path().read_text() == '{"format": 2}'


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1, "results": [{"outcome": 1}]}'])
def test_a_damaged_file_is_measured_again(start, text):
    results.path().write_text(text)
    assert takers(start()) == [True] * 3 and len(results.load()) == 3


def test_format_1_opens_however_it_was_saved(path):
    text = """{"format": 1, "results": [{"conditions": {"triton": "3.6.0"}, "outcome": "timed",
    "tries": 1, "detail": "", "entries": [{"gpu": "L4", "H": 1, "HV": 1, "K": 16, "V": 16,
    "state": "float32", "kernel": "prefill", "ladder": [[null, {"rows": 32, "warps": 4,
    "stages": 1}]], "hosts": {"vllm": {"version": "0.36.0", "ours_runs": [[null, true]]}}}]}]}"""
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        results.path().write_bytes(text.replace("\n", "\r\n").encode(encoding))
        ((entry,),) = (result.table.values() for result in results.load().values())
        assert entry.ladder == ((math.inf, (32, 4, 1)),)


def test_servers_that_start_at_once_take_turns_and_share_what_they_find(start, tmp_path):
    busy = str(tmp_path / "busy")
    alone = f"os.mkdir({busy!r}); time.sleep(0.3); os.rmdir({busy!r})"
    hosts = ["vLLM 0.35.0", "vLLM 0.36.0", "vLLM 0.36.0"]
    with ThreadPoolExecutor() as pool:
        done = pool.map(lambda host: start(of=lambda: course(host), start=alone), hosts)
    assert all(takers(each) == [True] * 3 for each in done)
    assert len(start.children()) == 2 and len(results.load()) == 6


def test_the_wait_for_another_server_ends(start):
    with supervisor.our_turn(0, print):
        assert takers(start(seconds=0.2)) == [False] * 3 and not start.children()


def test_a_full_tune_wins(start, monkeypatch):
    monkeypatch.setattr(tuning, "CALIBRATED", start().table())
    store.save(table(GPU.name, (1, 2, 16, 32), packed=always(False)))
    assert VARIANTS["packed"].ours_runs(LAYER.shape, GPU, "vllm") == always(False)
    assert [need.operation for need in course().needs] == ["step", "tokens"]


@pytest.mark.download
def test_a_child_runs_the_code_that_was_applied(env):
    env.cli("apply")
    code = f"""
from {env.private.name}.gdn_patch.calibration import supervisor
says = "calibrate.note(error=[calibrate.__file__, calibrate.tuning.__file__])"
supervisor._START = supervisor._START.replace("calibrate.main(sys.argv[2])", says)
with supervisor._started({{}}) as next_note:
    print(*next(filter(None, iter(next_note, None)))["error"])
"""
    with_torch = f"{our_path()}:{Path(torch.__file__).parents[1]}"
    files = run(env.python, "-c", code, PYTHONPATH=with_torch).stdout.split()
    assert len(files) == 2 and all(Path(file).is_relative_to(env.private) for file in files)
