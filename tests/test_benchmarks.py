"""The parts of benchmarks/ that need no GPU."""

import contextlib
import json
import re
import subprocess
import sys
from unittest import mock

import pytest
import transformers

from benchmarks import engine, engine_run, generate, headline, plot, step_time
from gdn_patch.compare.load import Figures
from gdn_patch.compare.server import Server
from support.envs import ROOT
from support.tables import TINY_MODEL

# Stands in for an engine: half reads double its speed, and replay adds 1.
ENGINE = """
import json, os, sys
job, patched = json.loads(sys.argv[1]), os.environ["GDN_DECODE_DISABLE"] == "0"
speed = 100 * (1 + int(os.environ["GDN_DECODE_HALF_READS"])) + job["llm"].get("use_replayssm", 0)
ran = ["gdn_decode_packed_kernel" if patched and job["model"] != "other" else "stock_kernel"]
cell = {"tokens_per_s": speed, "graph_us": None, "gdn_kernels": {}, "ran": ran}
json.dump({"batches": {"1": cell}, "samples": []}, open(sys.argv[2], "w"))
"""


@pytest.fixture
def compare(tmp_path, monkeypatch):
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "benchmarks/engine_run.py").write_text(ENGINE)
    monkeypatch.setattr(engine, "HERE", tmp_path / "benchmarks")

    def main(*arguments, status=0):
        (tmp_path / "apply_kernel.py").write_text(f"raise SystemExit({status})")
        monkeypatch.setattr(sys, "argv", ["engine.py", "--no-accuracy", *map(str, arguments)])
        engine.main()

    return main


def test_each_engine_gets_its_own_settings(compare, tmp_path, capfd):
    compare("/models/qwen", "--replay", "--json", tmp_path / "out.json")
    found = json.loads((tmp_path / "out.json").read_text())
    cells = [found[name]["batches"]["1"] for name in engine.ENGINES]
    assert [cell["tokens_per_s"] for cell in cells] == [100, 100, 101, 101, 201]
    assert [cell["ran"] != ["stock_kernel"] for cell in cells] == [False, True, False, True, True]
    assert found["model"] == "qwen" and "201" in capfd.readouterr().out


def test_stock_is_never_compared_with_itself(compare):
    with pytest.raises(SystemExit, match="run `apply` first"):
        compare("qwen", status=1)
    with pytest.raises(SystemExit, match="None of gdn-decode's kernels"):
        compare("other")


@pytest.mark.parametrize(
    "kernel", ["gdn_decode_replay_kernel", "fused_sigmoid_gating_delta_rule_update_kernel"]
)
def test_graph_time_is_the_mean_of_a_cycle_from_the_middle(kernel):
    events = []
    for step in range(32):
        took = 900 if step < 4 else 170 if step % 16 == 0 else 10  # a ramp, and the flushes
        call = {"args": {"correlation": step}, "ts": 1000 * step}
        events += [
            call | {"name": "cudaGraphLaunch"},
            call | {"name": kernel, "cat": "kernel", "dur": took},
            {"name": "head", "cat": "kernel", "args": {"correlation": -1}}
            | {"ts": 1000 * step + 950, "dur": 7},
        ]
    found = engine_run.typical_graph(events)
    assert found == {"graph_us": 20, "step_us": 27, "gdn_kernels": {kernel: 20}}


def test_a_step_is_timed_off_and_on_in_a_patched_engine(tmp_path, monkeypatch, capfd):
    (tmp_path / "engine_run.py").write_text(
        "import json, os, sys\n"
        "seen = [os.environ.get(f'GDN_DECODE_{name}') for name in ('DISABLE', 'MOE')]\n"
        "json.dump([*seen, json.loads(sys.argv[1])['batches']], open(sys.argv[2], 'w'))\n"
    )
    monkeypatch.setattr(step_time, "HERE", tmp_path)
    monkeypatch.setattr(step_time.locate, "this_process", lambda host: None)
    monkeypatch.setattr(step_time.lending, "with_us", lambda *_: contextlib.nullcontext({}))
    monkeypatch.setattr(sys, "argv", ["", "GDN_DECODE_MOE", "qwen", "--batches", "1", "4"])
    step_time.main()
    found = json.loads(capfd.readouterr().out)
    assert found == {"off": ["0", "0", [1, 4]], "on": ["0", None, [1, 4]]}


@pytest.mark.parametrize("together", [[], ["--together"]])
def test_the_headline_gives_the_best_flags_to_one_stock_server(monkeypatch, capfd, together):
    def measure(server, load, seed):
        is_best = "--use-replayssm" in server.command
        assert is_best == ("VLLM_V1_OUTPUT_PROC_CHUNK_SIZE" in server.environ)
        is_ours = server.environ["GDN_DECODE_DISABLE"] == "0"
        return Figures(100 + 50 * is_best + 200 * is_ours + ("fp8" in str(server.command)), 9, 1, 1)

    monkeypatch.setattr(headline.rounds, "measure", measure)
    for name in ("warm_up", "wait_until_up"):
        monkeypatch.setattr(headline.rounds, name, mock.Mock())
    monkeypatch.setattr(Server, "started", contextlib.nullcontext)
    lines = {"patched": ["gdn-decode replaced: all"]}
    monkeypatch.setattr(Server, "our_lines", lambda server: lines.get(server.name, []))
    monkeypatch.setattr(headline, "find_spec", bool)
    monkeypatch.setattr(headline.locate, "this_process", mock.Mock())
    ours = contextlib.nullcontext({"GDN_DECODE_DISABLE": "0"})
    reading = headline.setups.Reading({}, "", 9, 99999, *[list(headline.QWENS_SAMPLING)] * 2)
    monkeypatch.setattr(headline.command.lending, "with_us", lambda *_: ours)
    monkeypatch.setattr(headline.setups, "read", lambda *_: [reading] * 3)
    monkeypatch.setattr(headline.setups, "stock_refuses_replay", lambda *_: False)
    monkeypatch.setattr(
        sys, "argv", ["headline.py", "qwen", "--users=1,64", "--commit=abc", *together]
    )
    headline.main()
    plain, mtp = (
        "100 | 150 | 300 | 3.00x | 2.00x | 9 → 9",
        "100 | 151 | 300 | 3.00x | 1.99x | 9 → 9",
    )
    assert headline.table([json.loads(capfd.readouterr().out)]).splitlines()[2:] == [
        *(f"| qwen | {load} | {plain} |" for load in ("1 user", "64 users", "8 agents")),
        *(f"| qwen | {load}, MTP | {mtp} |" for load in ("1 user", "8 agents")),
    ]


def test_generate_times_each_recurrence_in_its_turn(monkeypatch):
    ran = []

    def counted(name, stock):
        return lambda *arguments, **named: (ran.append(name), stock(*arguments, **named))[1]

    monkeypatch.setattr(generate, "recurrences", lambda f: {n: counted(n, f) for n in "ab"})
    model = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**TINY_MODEL)).eval()
    speeds = generate.tokens_per_second(model, tokens=2, repeats=2)
    assert "".join(ran) == "aaaaabbbbb" * 2 and min(speeds.values()) > 0


def test_a_report_becomes_a_table_and_a_plot(tmp_path, monkeypatch):
    cell = {"H": 16, "HV": 32, "state": "fp32", "batch": 2}
    cells = [
        cell | {"kernel": "packed", "us": {"ours": 2, "stock": 5, "other": 3}},
        cell | {"kernel": "packed", "batch": 512, "us": {}},  # no memory
        cell | {"kernel": "replay", "us": {"ours": 4, "half": 2, "stock": 5, "packed": 6}},
    ]
    table, image, report = (tmp_path / name for name in ("t.csv", "p.png", "r.json"))
    report.write_text(json.dumps({"machine": {"device": "L4"}, "stock": "vLLM 1", "cells": cells}))
    monkeypatch.setattr(plot.revisions, "head", lambda: "abc")
    monkeypatch.setattr(sys, "argv", ["plot.py", str(table), str(image), f"--report={report}"])
    plot.main()
    header, *rows = table.read_text().splitlines()
    assert (ROOT / "benchmarks/results/decode.csv").read_text().startswith(header)
    assert [row.rstrip(",") for row in rows] == [
        "abc,L4,vLLM 1,packed,Qwen3.5-4B,,1.50",
        "abc,L4,vLLM 1,replay,Qwen3.5-4B,,1.25",
        "abc,L4,vLLM 1,half reads,Qwen3.5-4B,,3.00",
    ]
    assert image.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("script", [headline, plot])
def test_a_script_that_notes_its_commit_starts_as_its_docstring_says(script):
    (command,) = re.findall(r"python (-m \S+|\S+)", script.__doc__)
    subprocess.run([sys.executable, *command.split(), "--help"], cwd=ROOT, check=True)
