"""Rings beside the cache, fine prefix hits, offloading, and each way to draft, beside stock."""

import re
from importlib.metadata import version

import pytest

from support import engines
from support.drafters import drafting_by
from support.driving import mtp
from support.engines import HALF, as_close_as
from support.scoring import make_model

pytestmark = engines.MARKS

USUAL = ["arrivals", "across_blocks", "hits_on_a_snapshot", "agents", "preemption"]
MORE = [*USUAL, "reused_slots", "one_token_chunks", "streaming_input", "hits_within_a_block"]
CHAINS = ["arrivals", "agents", "whole_chains_of_drafts"]
FINE = {"prefix_match_unit": 16, "enable_mamba_shared_prefix_checkpoint": True}
ANY_GPU = {"GDN_DECODE_DEFERRED_WRITES": "1", "VLLM_GPU_SYNC_CHECK": "error"}
FROM_4 = "deferring.fewest_rows = lambda *_: 4"
APART = f"leave_room(1000); {FROM_4}"
METHODS = {"suffix": 15, "ngram_gpu": 9, "draft_model": 8, "eagle3": 8, "dflash": 15}
CONTROLS = {"apart": "hits_within_a_block", "mtp, apart": "hits_within_a_block"}
CONTROLS |= {"offloading": "hits_on_offloaded_states"}
# name -> LLM's options, environment, scenarios, set-up
OURS = {
    "apart": (FINE, ANY_GPU, MORE, APART),
    "mtp, apart": (FINE | mtp(), ANY_GPU, MORE, APART),
    "mtp, apart, half reads": (FINE | mtp(), ANY_GPU | HALF, MORE, APART),
    "offloading": (
        {"kv_offloading_size": 0.5},
        {"GDN_DECODE_DEFERRED_WRITES": "1"},
        [*USUAL, "hits_on_offloaded_states"],
        FROM_4,
    ),
}
CASES = [(name, scenario) for name in OURS for scenario in OURS[name][2]]
CASES += [(method, scenario) for method in METHODS for scenario in CHAINS]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    model = make_model(tmp_path_factory.mktemp("model"), embeddings=0.7)
    folder = tmp_path_factory.mktemp("engines")
    jobs = {"stock": engines.Job(model, FINE, {"GDN_DECODE_DISABLE": "1"}, MORE)}
    for name, (options, variables, scenarios, setup) in OURS.items():
        control = [f"{CONTROLS[name]}_without_the_fold"] if name in CONTROLS else []
        jobs[name] = engines.Job(model, options, variables, scenarios + control, setup)
    for method, drafts in METHODS.items():
        options = drafting_by(method, drafts, model, folder)
        jobs[method] = engines.Job(model, options, {"GDN_DECODE_DEFERRED_WRITES": "1"}, CHAINS)
    return engines.Reports(jobs, folder)


def stocks_errors(reports, scenario):
    return reports.errors("stock", scenario if scenario in MORE else "across_blocks")


@pytest.mark.parametrize(("name", "scenario"), CASES)
def test_tokens_are_as_close_to_fp32_as_stocks(reports, name, scenario):
    assert as_close_as(reports.errors(name, scenario), stocks_errors(reports, scenario))
    count = reports(name)["scenarios"][scenario]["count"]
    assert count != 0 or scenario == "across_blocks"  # which counts only with drafts


@pytest.mark.parametrize(("name", "scenario"), CONTROLS.items())
def test_that_comparison_notices_a_missing_fold(reports, name, scenario):
    if name == "offloading" and version("vllm").startswith("0.35"):
        pytest.skip("it copies only after the fold that precedes the prompt's next chunk")
    spoilt = reports.errors(name, f"{scenario}_without_the_fold")
    assert not as_close_as(spoilt, stocks_errors(reports, scenario))


@pytest.mark.parametrize("name", [*OURS, *METHODS])
def test_writes_were_deferred_in_blocks_of_stocks_size(reports, name):
    report = reports(name)
    assert re.search("gdn_decode_(verify|deferred)_kernel", str(report["kernels"]))
    assert report["rings_apart"] == ("apart" in name)
    assert report["block"] == reports("stock")["block"]
    assert not re.findall("WARNING.*gdn-decode.*", report["log"])
    assert not report["compiled_while_serving"]
    assert "skipped" in report["cache_calls"] or name in METHODS
    assert name != "suffix" or sum(report["tokens_at_once"][9:]) > 2
