"""Small random models in the installed vLLM, scored by transformers in fp32."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest

from support.envs import ROOT, our_path
from support.scoring import errors_of

MARKS = [
    pytest.mark.gpu,
    pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM 0.35 or newer installed"),
    pytest.mark.xdist_group("engine"),
]

REPLAY, UNCACHED = {"use_replayssm": True}, {"enable_prefix_caching": False}
NGRAM = {
    "speculative_config": {
        **{"method": "ngram", "num_speculative_tokens": 3},
        **{"prompt_lookup_min": 1, "prompt_lookup_max": 2},
    }
}
UNCOMPILED = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
HALF = {"GDN_DECODE_HALF_READS": "1", "VLLM_GPU_SYNC_CHECK": "error"}
SMALL = {
    **{"max_model_len": 512, "max_num_seqs": 24, "max_num_batched_tokens": 1024},
    **{"gpu_memory_utilization": 0.03, "kv_cache_memory_bytes": 1 << 28},
    **{"num_gpu_blocks_override": 100, "skip_tokenizer_init": True},
    **{"gdn_prefill_backend": "triton", "moe_backend": "triton"},  # others compile for minutes
}


BROKEN = "gdn_decode.launch.Launcher.compile = mock.Mock(side_effect=OSError('ptxas failed'))"


def unasked(layers_in_a_block=2):
    """The same 100 blocks, given in bytes."""
    return {
        "num_gpu_blocks_override": None,
        "kv_cache_memory_bytes": 100 * layers_in_a_block * 192 * 2048,
    }


class Job(NamedTuple):
    model: Path
    options: dict  # of `LLM`
    variables: dict
    scenarios: list
    setup: str = ""  # code that runs first, among the names of engine_scenarios.py
    unquantised: Path | None = None  # the same model, for transformers

    def run(self, result):
        job = {"model": str(self.model), "options": SMALL | self.options}
        job |= {"scenarios": self.scenarios, "setup": self.setup}
        done = subprocess.run(
            [sys.executable, ROOT / "tests/support/engine_scenarios.py", json.dumps(job), result],
            env=os.environ
            | {"PYTHONPATH": f"{our_path()}:{ROOT}/tests", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
            | {"VLLM_TRITON_FORCE_FIRST_CONFIG": "1"}  # autotuning the prefill would take minutes
            | {"GDN_DECODE_CALIBRATE": "0"}  # engines that share the GPU could not be timed
            | self.variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        result.with_suffix(".log").write_text(done.stdout)
        return {"log": done.stdout} | (json.loads(result.read_text()) if result.exists() else {})


def _failure_in(log):
    """A kernel's failed assertion stands far above the errors that follow from it."""
    return "\n".join([*re.findall(r".*Assertion .* failed.*", log)[:1], log[-4000:]])


class Reports:
    """Runs all the jobs at once."""

    def __init__(self, jobs, folder):
        self.jobs = jobs
        with ThreadPoolExecutor(len(jobs)) as pool:
            found = pool.map(lambda name: jobs[name].run(folder / f"{name}.json"), jobs)
            self.found = dict(zip(jobs, found, strict=True))

    def __call__(self, name):
        assert "scenarios" in self.found[name], _failure_in(self.found[name]["log"])
        return self.found[name]

    def errors(self, name, scenario):
        """Each token's, in log-probability."""
        job, report = self.jobs[name], self(name)
        assert scenario in report["scenarios"], _failure_in(report["log"])
        requests = report["scenarios"][scenario]["requests"]
        if "speculative_config" in job.options:
            # vLLM prefills placeholder drafts into one-token prompts.
            requests = [r for r in requests if len(r["prompt"]) > 1]
        return errors_of(requests, job.unquantised or job.model, "cuda")


def as_close_as(ours, stock):
    print("mean and most:", *(f"{x.mean():.4f} {x.max():.4f};" for x in (ours, stock)))
    return bool(ours.mean() <= 1.4 * stock.mean() and ours.max() <= 2.5 * stock.max())
