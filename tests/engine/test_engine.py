"""A small random Qwen3.5 in the installed vLLM 0.35, scored by transformers in fp32."""

import re
from importlib.util import find_spec

import pytest

from support import engines
from support.engines import HALF, NGRAM, REPLAY, UNCACHED, as_close_as

pytestmark = engines.MARKS

FALLBACK = "stock_takes_every_other_step"
SCENARIOS = [
    *("small_and_large_batches", "arrivals", "prefix_hits"),
    *("hits_on_a_prompts_checkpoint", "long_prompts_in_chunks", FALLBACK),
    *("one_token_chunks", "preemption", "aborts"),
]
# name -> (LLM's options, environment, the kernels of ours that must run)
ENGINES = {
    "stock": ({}, {"GDN_DECODE_DISABLE": "1"}, []),
    "broken compiler": ({}, {}, []),
    "default": ({}, {}, ["step", "scan"]),
    "default backend": ({"gdn_prefill_backend": None}, {}, ["step", "scan"]),
    "no lean step": ({}, {"GDN_DECODE_LEAN_STEP": "0"}, ["step", "tokens"]),
    "uncached": (UNCACHED, {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}, ["step", "scan"]),
    "speculation": (NGRAM, {"VLLM_GDN_DECODE_KERNEL": "triton"}, ["tokens", "scan"]),
    "replay": (REPLAY, {}, ["replay", "scan"]),
    "half reads": (REPLAY, HALF, ["replay", "scan"]),
    "half reads, uncached": (REPLAY | UNCACHED, HALF, ["replay", "scan"]),
}
CONTROL = "one_token_chunks_without_the_flush"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return engines.make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def reports(model, tmp_path_factory):
    jobs = {
        name: engines.Job(
            *(model, options, variables, SCENARIOS + [CONTROL] * (name == "half reads, uncached")),
            broken=name == "broken compiler",
        )
        for name, (options, variables, _) in ENGINES.items()
    }
    return engines.Reports(jobs, tmp_path_factory.mktemp("engines"))


@pytest.fixture(scope="module")
def errors(reports):
    return reports.errors


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("name", list(ENGINES)[1:])
def test_tokens_are_as_close_to_fp32_as_stocks(errors, name, scenario):
    if (name, scenario) == ("replay", "one_token_chunks"):
        pytest.skip("without half reads this is vLLM's own plan, which drops those tokens")
    if (name, scenario) == ("default backend", FALLBACK) and not find_spec("flashinfer"):
        pytest.skip("needs FlashInfer")
    assert as_close_as(errors(name, scenario), errors("stock", scenario))


def test_without_our_flush_a_one_token_chunk_would_spoil_its_request(reports, errors):
    report = reports("half reads, uncached")
    if CONTROL in report["scenarios"]:
        spoilt = errors("half reads, uncached", CONTROL)
        assert not as_close_as(spoilt, errors("stock", "one_token_chunks"))
    else:  # NaN logits give a token id outside the vocabulary
        assert SCENARIOS[-1] in report["scenarios"] and "device-side assert" in report["log"]


@pytest.mark.parametrize("name", ENGINES)
def test_ours_ran_and_nothing_of_it_compiled_while_serving(reports, name):
    report, (_, variables, expected) = reports(name), ENGINES[name]
    ours = set(re.findall(r"\bgdn_decode_(?:prefill_)?([a-z]+)_kernel", str(report["kernels"])))
    assert ours >= set(expected) and bool(ours) == bool(expected)
    assert ("scan" in ours) == ("scan" in expected)
    if name != "speculation":  # whose steps with drafts stay vLLM's
        assert any("chunk_" in kernel for kernel in report["kernels"]) != ("scan" in ours)
    warnings = re.findall("WARNING.*gdn-decode.*", report["log"])
    assert len(warnings) == (name == "broken compiler"), warnings
    assert any("gated_delta_rule_" in k and "fused_" in k for k in report["kernels"]) != bool(ours)
    assert ("runs with half reads" in report["log"]) == (variables is HALF)
    assert not report["compiled_while_serving"] and not report["compiled_after_the_trial"]


@pytest.mark.parametrize("name", ENGINES)
def test_the_scenarios_did_what_they_are_for(reports, name):
    report = reports(name)
    assert report["scenarios"]["preemption"]["count"] > 0
    assert ("skipped" in report["cache_calls"]) == (name not in ("stock", "no lean step"))
    if name == "speculation":
        assert sum(report["tokens_at_once"][2:]) > 0
    elif "uncached" not in name:
        assert all(r["cached"] for r in report["scenarios"]["prefix_hits"]["requests"][1:])
    if "step" in ENGINES[name][2]:
        assert "fuses conv, recurrence and norm" in report["log"]
    if "scan" in ENGINES[name][2]:
        assert report["largest_graph"] == 1024 and "raises the prefill graphs" in report["log"]
    elif name != "broken compiler":
        assert report["largest_graph"] == 48
    if name in ("default", "uncached", "replay", "half reads"):
        assert report["scenarios"][FALLBACK]["count"] > 0
    if name in ("default", "default backend", "replay", "half reads"):
        hits = report["scenarios"]["hits_on_a_prompts_checkpoint"]
        first, second, third = sorted(request["cached"] for request in hits["requests"])
        assert hits["count"] > 0 and first == 0 and third == 2 * second > 0
