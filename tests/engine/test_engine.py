"""A small random Qwen3.5 in the installed vLLM, scored by transformers in fp32."""

import re
from importlib.util import find_spec
from typing import NamedTuple

import pytest

from support import engines
from support.engines import BROKEN, HALF, NGRAM, REPLAY, UNCACHED, UNCOMPILED, as_close_as, unasked
from support.scoring import make_model

pytestmark = engines.MARKS

FALLBACK = "stock_takes_every_other_step"
SCENARIOS = [
    *("small_and_large_batches", "arrivals", "prefix_hits", "hits_on_a_snapshot"),
    *("hits_on_a_prompts_checkpoint", "long_prompts_in_chunks", FALLBACK),
    *("one_token_chunks", "preemption", "reused_slots", "streaming_input", "a_large_step"),
]
CONTROLS = ["one_token_chunks", "streaming_input", "hits_on_a_snapshot"]
STOCK, ANY_GPU = {"GDN_DECODE_DISABLE": "1"}, {"GDN_DECODE_DEFERRED_WRITES": "1"}
# With so few heads, they would gain only from batch 32.
FROM_1, FROM_4 = (f"deferring.fewest_rows = lambda *_: {rows}" for rows in (1, 4))


class Engine(NamedTuple):
    options: dict  # of `LLM`
    variables: dict
    kernels: str  # of ours, which must run
    setup: str = ""
    warnings: int = 0


ENGINES = {
    "stock": Engine({}, STOCK, ""),
    "stock next": Engine({"enforce_eager": True}, STOCK, ""),
    "broken compiler": Engine(unasked(), ANY_GPU, "", BROKEN, warnings=2),
    "default": Engine(unasked(), {"GDN_DECODE_STRICT": "1"}, "deferred step scan", FROM_4),
    "default backend": Engine(
        unasked() | {"gdn_prefill_backend": None}, ANY_GPU, "deferred scan", FROM_4
    ),
    "turned off": Engine(unasked() | {"use_replayssm": False}, ANY_GPU, "step scan"),
    "no lean step": Engine(REPLAY, {"GDN_DECODE_LEAN_STEP": "0"}, "deferred step tokens", FROM_4),
    "uncached": Engine(
        REPLAY | UNCACHED, {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}, "deferred step scan", FROM_4
    ),
    "speculation": Engine(NGRAM, {"VLLM_GDN_DECODE_KERNEL": "triton"}, "tokens scan"),
    "every batch": Engine(REPLAY, {}, "deferred scan", FROM_1),
    "half reads, priority": Engine(
        REPLAY | {"scheduling_policy": "priority"}, HALF, "deferred step scan", FROM_4
    ),
    "next": Engine(unasked() | UNCOMPILED, ANY_GPU, "deferred scan", FROM_4),
    "vLLM's replay": Engine(REPLAY, {}, "scan", "deferring._why_unserved = repr", warnings=2),
}
if not find_spec("flashinfer"):
    del ENGINES["default backend"]
OURS = [name for name in ENGINES if "stock" not in name]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    models = [make_model(tmp_path_factory.mktemp("model"), kind) for kind in (False, True)]
    jobs = {}
    for name, engine in ENGINES.items():
        scenarios = SCENARIOS + [f"{s}_unfolded" for s in CONTROLS if name == "every batch"]
        job = models["next" in name], engine.options, engine.variables, scenarios, engine.setup
        jobs[name] = engines.Job(*job)
    unlimited = "graph_sizes._make_builders = lambda stock, *x, **named: stock(*x, **named)"
    jobs["unlimited"] = jobs["default"]._replace(scenarios=["a_large_step"], setup=unlimited)
    return engines.Reports(jobs, tmp_path_factory.mktemp("engines"))


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("name", OURS)
def test_tokens_are_as_close_to_fp32_as_stocks(reports, name, scenario):
    if name == "vLLM's replay" and scenario in ("one_token_chunks", "streaming_input"):
        pytest.skip("vLLM's own plan drops those tokens")
    if (name, scenario) == ("speculation", "streaming_input"):
        pytest.skip("vLLM forgets there how many drafts it had accepted")
    stock = "stock next" if name == "next" else "stock"
    assert as_close_as(reports.errors(name, scenario), reports.errors(stock, scenario))


@pytest.mark.parametrize("scenario", CONTROLS)
def test_that_comparison_notices_a_missing_fold(reports, scenario):
    spoilt = reports.errors("every batch", f"{scenario}_unfolded")
    assert not as_close_as(spoilt, reports.errors("stock", scenario))


def test_larger_graphs_take_no_more_scratch_than_stock(reports):
    ours, stock, unlimited = (
        reports(name)["scenarios"]["a_large_step"]["count"]
        for name in ("default", "stock", "unlimited")
    )
    print("bytes of scratch:", ours, stock, unlimited)
    assert ours <= stock
    if "FlashAttention version 3" in reports("stock")["log"]:
        assert unlimited > 2 * stock


@pytest.mark.parametrize("name", ENGINES)
def test_ours_ran_and_nothing_of_it_compiled_while_serving(reports, name):
    report, expected = reports(name), set(ENGINES[name].kernels.split())
    ours = set(re.findall(r"\bgdn_decode_(?:prefill_)?([a-z]+)_kernel", str(report["kernels"])))
    assert ours >= expected and bool(ours) == bool(expected)
    assert ours & {"scan", "deferred"} == expected & {"scan", "deferred"}
    assert report["replay"] == ("deferred" in expected or name == "vLLM's replay")
    if name != "speculation":  # whose steps with drafts stay vLLM's
        assert any("chunk_" in kernel for kernel in report["kernels"]) != ("scan" in ours)
    warnings = re.findall("WARNING.*gdn-decode.*", report["log"])
    assert len(warnings) == ENGINES[name].warnings, warnings
    decodes_as_stock = any("gated_delta_rule_" in k and "fused_" in k for k in report["kernels"])
    assert decodes_as_stock == (not ours or name == "vLLM's replay")
    assert not report["compiled_while_serving"] and not report["compiled_after_the_trial"]


@pytest.mark.parametrize("name", OURS)
def test_the_start_up_block_says_what_ran(reports, name):
    report, expected = reports(name), ENGINES[name].kernels.split()
    on = set(re.findall(r"gdn-decode \| (.*?)  +on ", report["log"]))
    assert ("deferred writes" in on) == ("deferred" in expected)
    assert ("lean step" in on) == ("scan" in expected)
    assert ("half reads" in on) == (ENGINES[name].variables is HALF)
    assert ("larger graphs" in on) == (report["largest_graph"] == 1024)


@pytest.mark.parametrize("name", ENGINES)
def test_the_scenarios_did_what_they_are_for(reports, name):
    report, kernels = reports(name), ENGINES[name].kernels
    scenarios = report["scenarios"]
    assert scenarios["preemption"]["count"] > 0 and scenarios["streaming_input"]["count"] == 18
    assert ("skipped" in report["cache_calls"]) == (name in OURS and name != "no lean step")
    if name == "speculation":
        assert sum(report["tokens_at_once"][2:]) > 0
    elif name != "uncached":
        assert all(r["cached"] for r in scenarios["prefix_hits"]["requests"][1:])
        assert scenarios["hits_on_a_snapshot"]["count"] >= 12  # of 18
    if "step" in kernels:
        assert report["fused_norm"]
    if "scan" in kernels and name != "next":
        assert report["largest_graph"] == 1024
    if name in ("default", "uncached", "every batch", "half reads, priority"):
        assert scenarios[FALLBACK]["count"] > 0
    if name in ("default", "default backend", "every batch", "turned off"):
        hits = scenarios["hits_on_a_prompts_checkpoint"]
        first, second, third = sorted(request["cached"] for request in hits["requests"])
        assert hits["count"] > 0 and first == 0 and third == 2 * second > 0
