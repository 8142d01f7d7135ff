"""The installed vLLM as an unreviewed one, scored by transformers in fp32."""

import re
from importlib.metadata import version
from importlib.util import find_spec

import pytest

from gdn_patch.server.checks import RESERVE_BYTES
from support import engines
from support.engines import NGRAM, as_close_as
from support.moe_model import make_models
from support.scoring import make_model

IS_0_36 = bool(find_spec("vllm")) and version("vllm").startswith("0.36")
pytestmark = [*engines.MARKS, pytest.mark.skipif(not IS_0_36, reason="it edits 0.36's code")]

SCENARIOS = [
    *("small_and_large_batches", "arrivals", "prefix_hits", "hits_on_a_prompts_checkpoint"),
    *("long_prompts_in_chunks", "one_token_chunks", "preemption", "reused_slots"),
]
STOCK, HELD_OUT = {"GDN_DECODE_DISABLE": "1"}, "unseen.hold_out()"
ASKED = {"GDN_DECODE_ATTENTION": "1", "GDN_DECODE_MOE": "1", "VLLM_GPU_SYNC_CHECK": "error"}
FP8_CACHE = {"kv_cache_dtype": "fp8", "attention_config": {"flash_attn_version": 3}}
LARGE = {"num_gpu_blocks_override": None, "kv_cache_memory_bytes": 1 << 30}
REORDERED = f"{HELD_OUT}; unseen.reorder_experts()"
CORE = {"fused step", "fused norm", "lean step"}
# name -> (the stock engine that it is held to, what must have matched)
OURS = {
    "held out": ("stock", CORE | {"paged attention"}),
    "edited": ("stock", CORE | {"packed decode"}),
    "drafts": ("stock", {"speculative and mixed batches", "lean step"}),
    "FP8 cache": ("stock FP8 cache", {"paged attention"}),
    "experts": ("stock experts", {"experts"}),
    "FP8 experts": ("stock FP8 experts", {"experts"}),
}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    model = make_model(tmp_path_factory.mktemp("model"))
    bf16, fp8 = make_models(tmp_path_factory.mktemp("models"))
    plain = engines.Job(model, {}, ASKED, SCENARIOS, HELD_OUT)
    experts = engines.Job(bf16, LARGE, ASKED, SCENARIOS[:2], HELD_OUT, unquantised=bf16)
    jobs = {
        "held out": plain._replace(options={"gdn_prefill_backend": None}),
        "edited": plain._replace(setup="unseen.edit_harmlessly()"),
        "drafts": plain._replace(options=NGRAM, variables={"VLLM_GDN_DECODE_KERNEL": "triton"}),
        "FP8 cache": plain._replace(options=FP8_CACHE, scenarios=SCENARIOS[:2]),
        "experts": experts,
        "FP8 experts": experts._replace(model=fp8),
        "reordered": experts._replace(setup=REORDERED),
    }
    for name, (stock, _) in OURS.items():
        jobs.setdefault(stock, jobs[name]._replace(variables=STOCK, setup=""))
    return engines.Reports(jobs, tmp_path_factory.mktemp("engines"))


@pytest.mark.parametrize("name", OURS)
def test_tokens_are_as_close_to_fp32_as_stocks(reports, name):
    for scenario in reports.jobs[name].scenarios:
        ours, stock = (reports.errors(each, scenario) for each in (name, OURS[name][0]))
        assert as_close_as(ours, stock), scenario


@pytest.mark.parametrize("name", OURS)
def test_the_checked_tier_matched_within_its_memory_and_then_ran(reports, name):
    report = reports(name)
    print("worst differences:", report["differences"], "bytes:", report["bytes_compared"])
    assert set(report["matched"]) >= OURS[name][1] and not report["replay"]
    assert not re.findall("WARNING.*gdn-decode (runs without|leaves)", report["log"])
    assert "gdn_decode_prefill_scan" in str(report["kernels"])
    assert 0 < report["bytes_compared"] < RESERVE_BYTES


def test_reordered_experts_are_withdrawn_before_any_graph_holds_ours(reports):
    report = reports("reordered")
    assert len(re.findall("WARNING.*runs without experts: it differs", report["log"])) == 1
    assert "gdn_decode_moe" not in str(report["kernels"])
    assert as_close_as(*(reports.errors(x, "arrivals") for x in ("reordered", "stock experts")))
