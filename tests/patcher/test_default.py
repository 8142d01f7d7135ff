"""When deferred writes go on, and what the user is told. tests/engine has the real engine."""

import logging
import os
import re
import sys
from types import SimpleNamespace as Bag
from unittest import mock

import pytest
import torch

import gdn_decode
from gdn_decode import tuning
from gdn_decode.rings.deferred.schedules import FULL_READS
from gdn_decode.schedule import H100, Gpu
from gdn_patch import PatchError, board
from gdn_patch.board import BOARD
from gdn_patch.hosts import vllm
from gdn_patch.measure.delta_rule.layer import Layer
from gdn_patch.server import fallback
from gdn_patch.server.vllm import choice, features, graphs, metrics, report, workers
from scripts.host_sources import fetch
from support import stub_worker
from support.envs import ROOT
from support.stub_worker import ROW, config

pytestmark = pytest.mark.download

OURS, STOCK, VLLMS_REPLAY = (True, True), (False, False), (True, False)
SWITCH, NEXT = "GDN_DECODE_DEFERRED_WRITES", Bag(model_type="qwen3_next")
HOPPER, OTHER = Gpu("cuda", 90, 32, H100), Gpu("cuda", 90, 32, "NVIDIA H20")


@pytest.fixture
def worker(env, monkeypatch):
    with stub_worker.among_stubs(env, monkeypatch):
        yield stub_worker.Worker()


def verdict(worker, name="deferred writes", gpu=None):
    gpu = gpu or gdn_decode.launch.gpu_of(worker.state.device)
    return features.verdicts(worker.layer, worker.loaded, gpu)[name]


# (the config's changes, variables, what runs, the reason)
SET_UPS = [
    ({}, {}, OURS, "faster from batch 1"),
    ({"drafts": 2}, {}, OURS, "drafts are verified"),
    ({"scheduler__policy": "priority"}, {}, OURS, "faster"),
    ({"wish": "yes"}, {SWITCH: "0"}, OURS, "you passed --use"),
    ({"wish": "yes", "parallel__nnodes": 2}, {}, OURS, "you passed --use"),
    ({"wish": "unknown"}, {SWITCH: "1"}, OURS, "is 1"),
    ({"wish": "yes", "parallel__pipeline_parallel_size": 2}, {}, VLLMS_REPLAY, "can drop tokens"),
    ({"wish": "no"}, {SWITCH: "1"}, STOCK, "you passed --no-use"),
    ({}, {SWITCH: "0"}, STOCK, "is 0"),
    ({"wish": "unknown"}, {}, STOCK, "a plugin cannot tell"),
    ({"connector": True}, {SWITCH: "1"}, STOCK, "vLLM would refuse: no KV"),
    ({"mamba__enable_stochastic_rounding": True}, {}, STOCK, "vLLM would refuse"),
    ({"cache__replayssm_buffer_len": 33}, {}, STOCK, "vLLM would refuse"),
    ({"cache__replayssm_buffer_len": 1}, {}, STOCK, "2 or more"),
    ({"parallel__nnodes": 2}, {}, STOCK, "one node"),
    ({"parallel__data_parallel_size": 2}, {}, STOCK, "one node"),
    ({"parallel__distributed_executor_backend": "ray"}, {}, STOCK, "one node"),
    ({"parallel__worker_cls": "my.Worker"}, {}, STOCK, "own workers"),
    ({"scheduler__scheduler_cls": "my.Scheduler"}, {}, STOCK, "own workers and scheduler"),
    ({"parallel__pipeline_parallel_size": 2}, {}, STOCK, "pipeline"),
    ({"model__runner_type": "pooling"}, {}, STOCK, "generate"),
    ({"model__hf_text_config": Bag(model_type="other")}, {}, STOCK, "model type other"),
    ({"cache__num_gpu_blocks_override": 9}, {}, STOCK, "size of a cache block"),
    ({"cache__prefix_match_unit": 48}, {}, STOCK, "size of a cache block"),
    ({}, {"VLLM_BATCH_INVARIANT": "1"}, STOCK, "same kernels"),
    ({}, {"VLLM_ROCM_USE_AITER": "1"}, STOCK, "AITER"),
    ({"drafts": 2}, {"VLLM_GDN_DECODE_KERNEL": "cuda"}, STOCK, "chooses one of vLLM's"),
    ({"drafts": 2, "speculative__method": "eagle"}, {}, STOCK, "only the methods"),
    ({"model__max_model_len": 8000}, {SWITCH: "1"}, STOCK, "might not hold"),
    ({"scheduler__max_num_seqs": 64}, {}, STOCK, "might not hold"),
]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter counts as a measured GPU")
def test_they_go_on_only_where_all_conditions_hold(worker):
    for changes, variables, expected, reason in SET_UPS:
        with mock.patch.dict(os.environ, variables):
            fallback.forget()
            assert worker.load(config(**changes)) == expected, (changes, variables)
            found = verdict(worker)
            assert found.is_on == (expected == OURS) and reason in found.why
            assert bool(BOARD.warnings) == found.warns == (expected == VLLMS_REPLAY)


@pytest.mark.parametrize("drafts", [0, 2])
def test_a_failed_trial_or_one_workers_no_leaves_the_start_as_it_was(worker, monkeypatch, drafts):
    os.environ[SWITCH] = "1"
    monkeypatch.setattr(workers, "all_agree", vote := mock.Mock(return_value=False))
    assert worker.load(config(drafts=drafts)) == STOCK and "another worker" in verdict(worker).why
    fallback.forget()
    monkeypatch.setattr(gdn_decode.RingFolder, "fold", mock.Mock(side_effect=OSError("no ptxas")))
    assert worker.load(config(drafts=drafts)) == STOCK and "no ptxas" in verdict(worker).why
    assert [call.args[0] for call in vote.call_args_list] == [True, False]
    assert BOARD.fallbacks == {"deferred writes"} and len(BOARD.warnings) == 1


def test_a_flag_that_stock_refuses_is_refused_where_we_cannot_serve(worker, monkeypatch):
    monkeypatch.setattr(gdn_decode.RingFolder, "fold", mock.Mock(side_effect=OSError("no ptxas")))
    assert worker.load(config("yes")) == VLLMS_REPLAY and "no ptxas" in BOARD.warnings[0]
    worker.loaded.accepted.remove(vllm.NEXT_REPLAY.name)
    for changes, said in [
        ({"drafts": 2}, "speculative decoding.*no ptxas"),
        ({"drafts": 2, "speculative__method": "draft_model"}, "only the methods mtp and ngram"),
        ({"drafts": 2, "mamba__backend": "flashinfer"}, "^requires --mamba-backend triton"),
        ({"model__hf_text_config": NEXT}, "for Qwen3-Next.*without --use-replayssm"),
    ]:
        with pytest.raises(ValueError, match=said):
            worker.load(config("yes", **changes))


def of_the_4b(worker, **changes):
    """Its layer, as the forecast has it."""
    worker.load(found := config("no", **{"scheduler__max_num_seqs": 256} | changes))
    vars(found.compilation_config).update(
        {"_gdn_decode_wish": "unsaid", graphs._WHY_NOT: None},
        max_prefill_cudagraph_capture_tokens=2048,
    )
    heads = {"get_num_attention_heads": lambda _: 16, "get_num_kv_heads": lambda _: 4}
    vars(found.model_config).update(heads, get_head_size=lambda: 256, dtype=torch.bfloat16)
    vars(worker.layer).update(num_k_heads=16, num_v_heads=32, head_k_dim=128, head_v_dim=128)
    return worker.layer


def test_only_a_measured_or_tuned_gpu_gets_them_unasked(worker, monkeypatch):
    for drafts in (2, 0):
        layer = of_the_4b(worker, drafts=drafts)
        found = [choice.verdict(layer, worker.loaded, gpu).state for gpu in (HOPPER, OTHER, None)]
        assert found == ["on", "off", "undecided"]

    def tuned(gpu, *ours_runs):
        hosts = {"vllm": tuning.Comparison("0.35.0", tuning.Ranges(ours_runs))}
        key = FULL_READS.key(Layer(16, 32).shape, gpu := OTHER._replace(name=gpu))
        monkeypatch.setitem(tuning.users(), key, tuning.Entry(None, hosts))
        return choice.verdict(layer, worker.loaded, gpu)

    assert "from batch 8;" in tuned("A", (8 * 32 - 1, False), (torch.inf, True)).why
    assert "above --max-num-seqs" in tuned("B", (256 * 32, False), (torch.inf, True)).why
    assert tuned("C", (32, True), (torch.inf, False)).why == board.UNMEASURED


def test_the_docs_quote_the_block_of_a_default_server(worker):
    found = features.verdicts(of_the_4b(worker), worker.loaded, HOPPER)
    quoted = re.findall(r"^gdn-decode \| (.*)", (ROOT / "docs/deploying.md").read_text(), re.M)
    assert quoted == board.lines(found)


def test_half_reads_that_cannot_run_are_a_warning(worker):
    worker.load(config("no"))
    assert not verdict(worker, "half reads").warns
    worker.loaded.accepted.append("half reads")
    assert verdict(worker, "half reads") == ("off", mock.ANY, "", True)


@pytest.mark.parametrize("strict", ["0", "1"])
def test_a_worker_reports_after_warming_up(worker, monkeypatch, tmp_path, caplog, strict):
    def warm_up(_):
        fallback.say_once(vllm.VLLM, "a detail")
        fallback.or_stock(vllm.VLLM, vllm.LEAN_STEP, lambda: 1 / 0, bool)()

    os.environ.update({"GDN_DECODE_STRICT": strict, metrics.FOLDER: str(tmp_path)})
    os.environ.update({SWITCH: "1", "GDN_DECODE_LEAN_STEP": "1"})
    name = ROW.modules["worker"]
    owner = type("Worker", (Bag,), {vllm.WARM_UP: warm_up, "__module__": name})
    monkeypatch.setitem(sys.modules, name, Bag(__name__=name, Worker=owner))
    caplog.set_level(logging.INFO)
    report.layer_init(worker.loaded, print)(None)
    worker.load(found := config())
    start = getattr(owner(vllm_config=found, device=worker.state.device, rank=0), vllm.WARM_UP)
    if strict == "1":
        with pytest.raises(PatchError, match=r"ZeroDivisionError.*unset GDN_DECODE_STRICT"):
            start()
    else:
        start()
    assert re.search(r"lean step +off +ZeroDivisionError", caplog.text)
    assert re.search(r"deferred writes +on ", caplog.text) and "a detail" not in caplog.text

    fallback.or_stock(vllm.VLLM, vllm.QKV_IN_PLACE, lambda: 1 / 0, bool)()  # never fails a request
    (published,) = (file.read_text() for file in tmp_path.glob("*.json"))
    assert '"fallbacks": 2' in published and '["qkv in place", "off"' in published


def test_the_guess_at_the_cache_is_a_low_one(monkeypatch):
    def gibibytes(free=70, **changes):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free << 30, 80 << 30))
        found = config(
            **{"cache__kv_cache_memory_bytes": None, "model__get_hidden_size": lambda: 2048},
            **{"cache__resolved_gpu_memory_utilization": 0.75},
            **{"scheduler__max_num_batched_tokens": 8192},
            **{"cache__enable_extensible_kv_cache": False} | changes,
        )
        return workers.expected_cache_bytes(found, torch.nn.Linear(1, 1), None) / (1 << 30)

    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 10 << 30)
    assert gibibytes() == 60 - 10 - 7
    assert gibibytes(free=20, cache__enable_extensible_kv_cache=True) == 20 - 7


def test_no_process_but_a_worker_reads_the_flag():
    package = fetch("vllm", list(vllm.VLLM.tested_releases())[-1]) / "vllm"
    workers_only = ("model_executor/", "models/", "v1/attention/", "v1/worker/")
    names = re.compile(rb"use_replayssm|get_mamba_num_speculative_blocks")
    files = (path for path in package.rglob("*.py") if names.search(path.read_bytes()))
    others = {n for f in files if not (n := str(f.relative_to(package))).startswith(workers_only)}
    assert others == {"config/cache.py", "config/vllm.py", "engine/arg_utils.py"}
