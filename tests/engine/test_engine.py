"""A small random Qwen3.5 in the installed vLLM 0.35, scored by transformers in fp32."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
import torch

from support.envs import ROOT, our_path

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM 0.35 installed"),
    pytest.mark.xdist_group("engine"),
]

FALLBACK = "stock_takes_every_other_step"
SCENARIOS = [
    *("small_and_large_batches", "arrivals", "prefix_hits"),
    *("hits_on_a_prompts_checkpoint", "long_prompts_in_chunks", FALLBACK),
    *("one_token_chunks", "preemption", "aborts"),
]
REPLAY, UNCACHED = {"use_replayssm": True}, {"enable_prefix_caching": False}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
HALF = {"GDN_DECODE_HALF_READS": "1", "VLLM_GPU_SYNC_CHECK": "error"}
# name -> (LLM's options, environment, the kernels of ours that must run)
ENGINES = {
    "stock": ({}, {"GDN_DECODE_DISABLE": "1"}, []),
    "broken compiler": ({}, {}, []),
    "default": ({}, {}, ["step", "scan"]),
    "default backend": ({"gdn_prefill_backend": None}, {}, ["step", "scan"]),
    "no lean step": ({}, {"GDN_DECODE_LEAN_STEP": "0"}, ["step", "tokens"]),
    "uncached": (UNCACHED, {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}, ["step", "scan"]),
    "speculation": (
        {"speculative_config": NGRAM | {"prompt_lookup_max": 2}},
        {"VLLM_GDN_DECODE_KERNEL": "triton"},
        ["tokens", "scan"],
    ),
    "replay": (REPLAY, {}, ["replay", "scan"]),
    "half reads": (REPLAY, HALF, ["replay", "scan"]),
    "half reads, uncached": (REPLAY | UNCACHED, HALF, ["replay", "scan"]),
}
CONTROL = "one_token_chunks_without_the_flush"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its decays are slow, so that a spoilt state shows in the logits."""
    from transformers import AutoModelForCausalLM, Qwen3_5TextConfig

    config = Qwen3_5TextConfig(
        **{"vocab_size": 256, "hidden_size": 512, "intermediate_size": 512},
        **{"num_hidden_layers": 8, "num_attention_heads": 4, "num_key_value_heads": 2},
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "mamba_ssm_dtype": "float32"},
        tie_word_embeddings=False,
    )
    torch.manual_seed(0)
    built = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, weight in built.named_parameters():
        if "embed_tokens" in name or "conv1d" in name:
            weight.normal_(std=0.5)
        elif weight.ndim == 2:
            gain = 2 if "lm_head" in name else 0.3 if weight.shape[0] == 512 else 0.7
            weight.normal_(std=gain * weight.shape[1] ** -0.5)
        elif "A_log" in name:
            weight.zero_()
        elif "dt_bias" in name:
            weight.uniform_(-7, -3)
    folder = tmp_path_factory.mktemp("model")
    built.bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def reports(model, tmp_path_factory):
    def run(name):
        options, variables, _ = ENGINES[name]
        small = {
            **{"max_model_len": 512, "max_num_seqs": 24, "max_num_batched_tokens": 1024},
            **{"gpu_memory_utilization": 0.03, "kv_cache_memory_bytes": 1 << 28},
            **{"num_gpu_blocks_override": 100, "skip_tokenizer_init": True},
            "gdn_prefill_backend": "triton",
        }
        scenarios = SCENARIOS + [CONTROL] * (name == "half reads, uncached")
        job = {"model": str(model), "options": small | options, "scenarios": scenarios}
        job["broken"] = name == "broken compiler"
        result = tmp_path_factory.mktemp("engine") / "result.json"
        done = subprocess.run(
            [sys.executable, ROOT / "tests/support/engine_scenarios.py", json.dumps(job), result],
            env=os.environ
            | {"PYTHONPATH": our_path(), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
            | {"VLLM_TRITON_FORCE_FIRST_CONFIG": "1"}  # autotuning the prefill would take minutes
            | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        return {"log": done.stdout} | (json.loads(result.read_text()) if result.exists() else {})

    with ThreadPoolExecutor(len(ENGINES)) as pool:
        found = dict(zip(ENGINES, pool.map(run, ENGINES), strict=True))

    def report(name):
        assert "scenarios" in found[name], found[name]["log"][-4000:]
        return found[name]

    return report


@pytest.fixture(scope="module")
def errors(model, reports):
    """(engine, scenario) -> each token's error in log-probability"""
    from transformers import AutoModelForCausalLM

    exact = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).cuda()

    @torch.inference_mode()
    def score(name, scenario):
        requests = reports(name)["scenarios"][scenario]["requests"]
        if name == "speculation":  # vLLM 0.35 prefills placeholder drafts into one-token prompts
            requests = [r for r in requests if len(r["prompt"]) > 1]
        texts = [torch.tensor(r["prompt"] + r["tokens"]) for r in requests]
        ids = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True).cuda()
        logprobs = exact(ids[:, :-1], use_cache=False).logits.log_softmax(-1)
        chosen = logprobs.gather(2, ids[:, 1:, None])[..., 0].cpu()
        return torch.cat(
            [
                (
                    row[len(r["prompt"]) - 1 :][: len(r["tokens"])] - torch.tensor(r["logprobs"])
                ).abs()
                for row, r in zip(chosen, requests, strict=True)
            ]
        )

    return score


def as_close_as(ours, stock):
    print("mean and most:", *(f"{x.mean():.4f} {x.max():.4f};" for x in (ours, stock)))
    return bool(ours.mean() <= 1.4 * stock.mean() and ours.max() <= 2.5 * stock.max())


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
        assert report["most_tokens_at_once"] > 1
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
