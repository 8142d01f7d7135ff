"""vLLM's default cache takes all the memory that the warm-up leaves. Nothing else may run here."""

import re

import pytest

from support import engines
from support.driving import mtp
from support.scoring import make_model

pytestmark = engines.MARKS

DEFAULT_CACHE = dict.fromkeys(
    ("gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override")
)
BUSY = {"max_num_seqs": 800, "max_num_batched_tokens": 8192, "max_model_len": 1024}
BUSY |= {"logprobs_mode": "processed_logprobs"}  # with which the sampler's own peak is small
STATE_BYTES = 32 * 128 * 128 * 4


def model_in(folder, vocabulary):
    """vLLM 0.36 sizes its cache by steps on unwritten memory, whose logits may be NaN. Unless the
    vocabulary fills a block of its sampler, that can then pick a token which does not exist.
    """
    heads = {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "num_hidden_layers": 4}
    return make_model(folder, vocab_size=vocabulary, **heads)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    model = model_in(tmp_path_factory.mktemp("model"), 1024)
    job = engines.Job(model, DEFAULT_CACHE | BUSY, {"GDN_DECODE_HEAD": "1"}, ["many_short_prompts"])
    return engines.Reports({"default": job}, tmp_path_factory.mktemp("engines"))("default")


def test_a_step_that_goes_back_to_vllm_fits_and_compiles_nothing(report):
    kept_free, ours, handed_back = report["scenarios"]["many_short_prompts"]["count"]
    print("bytes:", kept_free, ours, handed_back)
    # The engine has survived. vLLM's prefill may hold two copies of each prompt's state.
    assert kept_free >= 2 * BUSY["max_num_seqs"] * STATE_BYTES
    assert 2 * ours < handed_back
    assert not re.findall(
        r"during inference.*(chunk_|conv|_states|gdn_|attention).*", report["log"]
    )


def test_the_heads_copies_fit_beside_a_cache_that_vllm_measured(report):
    assert re.search("screened head +on +it samples", report["log"]) and not report["head_compiled"]


def test_rings_beside_a_cache_that_vllm_measured_serve_drafts(tmp_path_factory):
    """Its warm-up runs more requests than its first, small cache has states for."""
    model = model_in(tmp_path_factory.mktemp("model"), 8192)  # a block of the drafts' sampler
    options = DEFAULT_CACHE | {"max_num_seqs": 256} | mtp()
    variables, scenarios = {"GDN_DECODE_DEFERRED_WRITES": "1"}, ["small_and_large_batches"]
    job = engines.Job(model, options, variables, scenarios, "leave_room(1000)")
    reports = engines.Reports({"mtp": job}, tmp_path_factory.mktemp("engines"))
    assert reports("mtp")["rings_apart"] and "verify_kernel" in str(reports("mtp")["kernels"])
    assert not re.findall("WARNING.*gdn-decode.*", reports("mtp")["log"])
    assert reports.errors("mtp", scenarios[0]).mean() < 0.03  # stock's is about 0.012
