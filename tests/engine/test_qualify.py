"""The `qualify` command on the installed vLLM, with its own small model."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import engines
from support.envs import ROOT, our_path, run

pytestmark = engines.MARKS

FLAGS = {
    "default": [],
    "LoRA and sleep": ["--enable-lora", "--enable-sleep-mode"],
    "two ranks": [
        *("--tensor-parallel-size=2", "--distributed-executor-backend=mp", "--enforce-eager"),
        *("--worker-cls=support.one_gpu.SharingWorker", "--disable-custom-all-reduce"),
    ],
}
GLOO_ALONE = {"VLLM_DISABLE_PYNCCL": "1", "VLLM_ALLREDUCE_USE_SYMM_MEM": "0"}
GLOO_ALONE |= {"VLLM_ALLREDUCE_USE_FLASHINFER": "0"}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    table, ours = tmp_path_factory.mktemp("stored") / "tuning.json", os.environ
    given = {n: x for n, x in ours.items() if n.startswith("VLLM_")}
    given |= GLOO_ALONE | {"PYTHONPATH": f"{our_path()}:{ROOT}/tests"}

    def qualify(flags):
        command = sys.executable, ROOT / "apply_kernel.py", "qualify", "--json", "--", *flags
        print(report := run(*command, **given, GDN_DECODE_TUNING=str(table)).stdout)
        return json.loads(report)

    with ThreadPoolExecutor() as pool:
        return {name: pool.submit(qualify, flags) for name, flags in FLAGS.items()}


def same_in(engine):
    return {name for name, found in engine["scenarios"].items() if found["state"] == "same"}


def test_it_passes_with_an_image_and_a_reload_and_with_drafts(reports):
    plain, drafts = reports["default"].result()["engines"]
    assert same_in(plain) & same_in(drafts) >= {"images", "reloaded_weights", "preemption"}
    assert plain["features"]["deferred writes"] == "passed"
    assert drafts["features"]["speculation with replay"] == "passed"


def test_it_passes_with_lora_and_after_a_sleep(reports):
    (engine,) = reports["LoRA and sleep"].result()["engines"]
    assert same_in(engine) >= {"lora", "sleep_and_wake"}
    assert engine["features"]["deferred writes"] == "passed"


def test_two_tensor_parallel_ranks_pass(reports):
    (engine,) = reports["two ranks"].result()["engines"]
    assert engine["passed"] and same_in(engine) == engine["scenarios"].keys()
    assert engine["features"]["lean step"] == engine["features"]["repeated steps"] == "passed"
    assert engine["features"]["deferred writes"] == "unused"  # by default, beside another worker
