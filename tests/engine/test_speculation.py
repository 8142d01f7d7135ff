"""Speculation on one checkpoint, with real greedy verification, beside stock's speculation."""

import re
from importlib.metadata import version
from importlib.util import find_spec

import pytest

from support import engines
from support.driving import mtp
from support.engines import BROKEN, HALF, NGRAM, REPLAY, UNCACHED, UNCOMPILED, as_close_as, unasked
from support.scoring import make_model

pytestmark = engines.MARKS

SCENARIOS = [
    *("small_and_large_batches", "arrivals", "across_blocks", "hits_on_a_snapshot"),
    *("prompts_among_decodes", "hits_on_a_prompts_checkpoint", "long_prompts_in_chunks"),
    *("one_token_chunks", "preemption", "reused_slots", "blocks_of_a_request"),
]
# Stock gets these wrong, or has been said to. So they are held to its error in another scenario.
UNLIKE_STOCK = ["streaming_input", "a_tail_as_long_as_a_speculative_step"]
CONTROLS = ["hits_on_a_snapshot_without_the_fold", "one_token_chunks_without_the_fold"]

STOCK, EAGER = {"GDN_DECODE_DISABLE": "1"}, {"enforce_eager": True}
ANY_GPU = {"GDN_DECODE_DEFERRED_WRITES": "1"}
# name -> (LLM's options, environment)
OURS = {
    "mtp": (mtp() | unasked(3), {"VLLM_GPU_SYNC_CHECK": "error"}),
    "mtp, half reads": (mtp() | REPLAY, HALF),
    "7 drafts, uncached": (
        mtp(7) | REPLAY | UNCACHED | {"num_gpu_blocks_override": 60},
        {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"},
    ),
    "ngram, synchronous": (NGRAM | REPLAY | {"async_scheduling": False}, {}),
    "ngram, half reads, no lean step": (NGRAM | REPLAY, HALF | {"GDN_DECODE_LEAN_STEP": "0"}),
    "next": (NGRAM | unasked() | UNCOMPILED, {}),
    "next, eager": (NGRAM | REPLAY | EAGER, {}),
}
OTHERS = {
    "stock": (mtp(), STOCK),
    "stock next": (NGRAM | EAGER, STOCK),
    "broken compiler": (mtp(8) | REPLAY, {}),  # no release's own replay takes so many
}
HAS_OWN_REPLAY = bool(find_spec("vllm")) and not version("vllm").startswith("0.35")


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    models = [
        make_model(tmp_path_factory.mktemp("model"), qwen3_next, embeddings=0.7)
        for qwen3_next in (False, True)
    ]
    jobs = {
        name: engines.Job(
            *(models["next" in name], options, ANY_GPU | variables),
            SCENARIOS + UNLIKE_STOCK * (name in OURS) + CONTROLS * (name == "mtp"),
            BROKEN * (name == "broken compiler"),
        )
        for name, (options, variables) in (OURS | OTHERS).items()
    }
    if HAS_OWN_REPLAY:
        planted = {"setup": "faults.half_port().start()", "scenarios": ["hits_on_a_snapshot"]}
        jobs["half port"] = jobs["mtp"]._replace(**planted)
    return engines.Reports(jobs, tmp_path_factory.mktemp("engines"))


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("name", OURS)
def test_tokens_are_as_close_to_fp32_as_stock_speculations(reports, name, scenario):
    stock = "stock next" if "next" in name else "stock"
    assert as_close_as(reports.errors(name, scenario), reports.errors(stock, scenario))


@pytest.mark.parametrize("scenario", UNLIKE_STOCK)
@pytest.mark.parametrize("name", OURS)
def test_so_are_resumed_sessions_and_tails_that_look_like_drafts(reports, name, scenario):
    stock = reports.errors("stock next" if "next" in name else "stock", "arrivals")
    assert as_close_as(reports.errors(name, scenario), stock)


@pytest.mark.skipif(not HAS_OWN_REPLAY, reason="only from 0.36 can vLLM fold our rings")
def test_that_comparison_notices_the_half_port(reports):
    spoilt, stock = (reports.errors(name, "hits_on_a_snapshot") for name in ("half port", "stock"))
    assert not as_close_as(spoilt, stock)


@pytest.mark.parametrize("control", CONTROLS)
def test_that_comparison_notices_a_missing_fold(reports, control):
    stock = reports.errors("stock", control.removesuffix("_without_the_fold"))
    assert not as_close_as(reports.errors("mtp", control), stock)


@pytest.mark.parametrize("name", OURS)
def test_ours_ran_and_nothing_of_it_compiled_while_serving(reports, name):
    report = reports(name)
    kernels = str(report["kernels"])
    assert "gdn_decode_verify" in kernels and ("prefill_scan" in kernels) != ("no lean" in name)
    assert not re.search("post_conv_mtp|gdn_decode_tokens|fused_sigmoid_gating", kernels)
    assert not re.findall("WARNING.*gdn-decode.*", report["log"])
    assert bool(re.search("half reads  +on", report["log"])) == ("half reads" in name)
    # In eager mode vLLM warms nothing up, so there the prefill compiles at its first step.
    assert not report["speculation_compiled" if "eager" in name else "compiled_while_serving"]


@pytest.mark.parametrize("name", OURS)
def test_the_scenarios_did_what_they_are_for(reports, name):
    report = reports(name)
    scenarios = report["scenarios"]
    print("steps by tokens accepted:", report["tokens_at_once"])
    assert min(report["tokens_at_once"][1:5]) > 20
    assert scenarios["preemption"]["count"] > 0
    assert report["full_graphs"] == ("eager" not in name)
    assert report["asynchronous"] == ("synchronous" not in name)
    assert scenarios["prompts_among_decodes"]["count"] > 0 or "7 drafts" in name
    if "uncached" not in name:
        assert scenarios["across_blocks"]["count"] > 20
        assert scenarios["hits_on_a_snapshot"]["count"] >= 12  # of 18


def test_a_request_holds_one_slot_in_each_cache_group(reports):
    """With MTP, six GDN layers make two groups, and attention takes one block."""
    for name, slots in (("stock", 4), ("mtp", 1), ("7 drafts, uncached", 1)):
        assert reports(name)["scenarios"]["blocks_of_a_request"]["count"] == 2 * slots + 1


def test_if_our_kernels_cannot_run_stocks_refusal_stands(reports):
    report = reports.found["broken compiler"]
    assert "scenarios" not in report
    assert re.search("does not support --use-replayssm with .*ptxas failed", report["log"])
