"""`qualify`'s engines, and what a pass turns on. Each engine is a fork, with a few scenarios."""

import json
import multiprocessing
import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

import gdn_patch
from gdn_patch.hosts.vllm import VLLM
from gdn_patch.install import locate
from gdn_patch.qualify import command, engine, models, runs, scenarios
from gdn_patch.server.states import STATES
from gdn_patch.server.vllm import layer
from support import tiny
from support.unseen import edit_harmlessly, plant

pytestmark = pytest.mark.skipif(tiny.RELEASE != "0.36", reason="one release shows it")

SIZED = ("max_model_len", "max_num_seqs", "max_num_batched_tokens")
FLAGS = [
    *("--kv-cache-memory-bytes=2M", "--no-enable-extensible-kv-cache", "--replayssm-buffer-len=6"),
    *("--attention-backend=TRITON_ATTN", "--gdn-prefill-backend=triton"),
    *(
        f"--{name}-config={json.dumps(tiny.OPTIONS[f'{name}_config'])}"
        for name in ("compilation", "kernel")
    ),
    "--skip-tokenizer-init",
]
SWAP = """        for layer in self.vllm_config.compilation_config.static_forward_context.values():
            if isinstance(pools := getattr(layer, "kv_cache", None), tuple | list):
                kept = [pool.clone() for pool in pools[:2]]
                for pool in pools:
                    pool.zero_()
                for pool, copy in zip(pools, kept):
                    pool.copy_(copy)
"""


def four_at_once(driver):
    for tokens in (4, 7, 7, 7):
        driver.add(driver.prompt(5), tokens, frequency_penalty=2)
    driver.run()


def in_a_fork(command_line, environ, others, tell):
    def work():
        os.environ.update(environ)
        gdn_patch.patch()
        engine.main(job)

    run = runs.Run()
    with tempfile.TemporaryDirectory() as folder:
        job, notes = Path(folder, "job"), Path(folder, "notes")
        given = {"command_line": command_line, "others": others, "notes": str(notes)}
        job.write_text(json.dumps(given))
        (child := multiprocessing.get_context("fork").Process(target=work)).start()
        child.join()
        for line in notes.read_text().splitlines():
            run.take(json.loads(line))
    return run


def qualify(tmp_path, *more, model=tiny.MODEL, only=None):
    os.environ["GDN_DECODE_TUNING"] = str(tmp_path / "tuning.json")
    engine.SIZES.update({name: tiny.OPTIONS[name] for name in SIZED})
    runs.run_engine = in_a_fork
    only = only or {"four_at_once": scenarios.Scenario(four_at_once)}
    with (
        mock.patch.dict(scenarios.SCENARIOS, only, clear=True),
        mock.patch.object(command, "ThreadPool", InThisThread),
    ):
        return command.qualify(locate.this_process(VLLM), str(model), [*FLAGS, *more], print)


class InThisThread:
    """A thread cannot fork."""

    imap = staticmethod(map)

    def __init__(self, _):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass


def having(report, verdict):
    return {name for name, found in report["engines"][0]["features"].items() if found == verdict}


def test_a_pass_turns_the_reviewed_tier_on_for_those_flags(tmp_path, log):
    edit_harmlessly()
    report = qualify(tmp_path)
    assert report["passed"], report
    assert having(report, "passed") >= {"deferred writes", "quiet allocation", "lean step"}
    assert having(report, "unused") >= {"speculation with replay", "experts", "half reads"}

    assert "deferred writes" in gdn_patch.patch() and "deferred writes" not in STATES.running
    started = engine.start([str(tiny.MODEL), *FLAGS, "--seed=3", "--served-model-name=mine"])
    assert layer.rings_of(layer.host.layers_in(started.vllm_config)[0])
    assert "passed `qualify`: " in log()

    flags = engine.vllm_config.parsed([str(tiny.MODEL), *FLAGS, "--scheduling-policy=priority"])
    engine.vllm_config.engine_config(flags)
    assert "deferred writes" not in STATES.running
    assert STATES.refused["deferred writes"].endswith("it differs in --scheduling-policy")


def test_a_new_reader_of_stale_slots_fails_the_reviewed_tier_alone(tmp_path):
    """It swaps each slot out and in again, and knows of no rings."""
    line = "        if cudagraph_mode == CUDAGraphMode.FULL:\n"
    plant("model state", line, SWAP + line)
    report = qualify(tmp_path)
    assert not report["passed"] and "deferred writes" in having(report, "failed"), report
    assert {"fused step", "lean step"} <= having(report, "passed")
    assert {"deferred writes", "lean step"} & {*gdn_patch.patch()} == {"lean step"}
    assert STATES.refused["deferred writes"] == "it failed `qualify` on this install"


def test_two_tensor_parallel_workers_pass(tmp_path):
    edit_harmlessly()
    VocabParallelEmbedding.use_fused_embedding = property(lambda _: False, lambda *_: None)
    torch.compiler.set_stance("force_eager")
    os.environ.update(VLLM_DISABLE_PYNCCL="1", VLLM_ALLREDUCE_USE_SYMM_MEM="0")
    heads = ("num_attention_heads", "num_key_value_heads", "linear_num_key_heads")
    # With so large a state, the workers lengthen the blocks.
    sizes = tiny.SIZES | dict.fromkeys(heads, 2) | {"linear_value_head_dim": 128}
    model = models.for_text(tmp_path, 0.7, torch.float16, **sizes)
    on_the_cpu = "--no-async-scheduling", "--disable-custom-all-reduce"

    def with_the_workers_blocks(driver):
        assert driver.block == driver.config.cache_config.block_size > 64
        four_at_once(driver)

    only = {"four_at_once": scenarios.Scenario(with_the_workers_blocks)}
    report = qualify(tmp_path, "--tensor-parallel-size=2", *on_the_cpu, model=model, only=only)
    assert report["passed"], str(report)
    assert having(report, "passed") >= {"deferred writes", "fused norm", "lean step"}
