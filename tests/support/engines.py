"""Small random models in the installed vLLM 0.35, scored by transformers in fp32."""

import functools
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from support.envs import ROOT, our_path

MARKS = [
    pytest.mark.gpu,
    pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM 0.35 installed"),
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
    "gdn_prefill_backend": "triton",
}


BROKEN = "gdn_decode.launch.Launcher.compile = mock.Mock(side_effect=OSError('ptxas failed'))"


def unasked(layers_in_a_block=2):
    """The same 100 blocks, without the override that keeps deferred writes from being default."""
    return {
        "num_gpu_blocks_override": None,
        "kv_cache_memory_bytes": 100 * layers_in_a_block * 192 * 2048,
    }


def draw_weights(built, embeddings=0.5):
    """Its decays are slow, so that a spoilt state shows in the logits.

    The larger the embeddings, the more the last token decides the next, and the more drafts fit.
    """
    for name, weight in built.requires_grad_(False).named_parameters():
        if "embed_tokens" in name or "conv1d" in name:
            weight.normal_(std=0.5 if "conv1d" in name else embeddings)
        elif weight.ndim == 2:
            gain = (
                2 if "lm_head" in name else 0.3 if len(weight) == built.config.hidden_size else 0.7
            )
            weight.normal_(std=gain * weight.shape[1] ** -0.5)
        elif "A_log" in name:
            weight.zero_()
        elif "dt_bias" in name:
            weight.uniform_(-7, -3)
    return built


def make_model(folder, qwen3_next=False, embeddings=0.5):
    from transformers import AutoModelForCausalLM, Qwen3_5TextConfig, Qwen3NextConfig

    sizes = {
        **{"vocab_size": 256, "hidden_size": 512, "intermediate_size": 512},
        **{"num_hidden_layers": 8, "num_attention_heads": 4, "num_key_value_heads": 2},
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "tie_word_embeddings": False},
    }
    if qwen3_next:  # every expert is picked, so that no tie between them counts as an error
        experts = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
        config = Qwen3NextConfig(**sizes, **experts, shared_expert_intermediate_size=128)
    else:
        config = Qwen3_5TextConfig(**sizes, mamba_ssm_dtype="float32", mtp_num_hidden_layers=1)
    torch.manual_seed(0)
    built = draw_weights(AutoModelForCausalLM.from_config(config), embeddings)
    weights = built.bfloat16().state_dict()
    built.save_pretrained(folder, state_dict=weights | ({} if qwen3_next else _mtp_head(built)))
    return folder


def _mtp_head(built):
    """It goes by the last token alone."""
    layer = built.model.layers[3].state_dict()
    head = {f"layers.0.{name}": torch.zeros_like(weight) for name, weight in layer.items()}
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        head[f"{name}.weight"] = torch.zeros_like(built.model.norm.weight)
    head["fc.weight"] = torch.eye(512, 1024).bfloat16()
    return {f"mtp.{name}": weight for name, weight in head.items()}


class Job(NamedTuple):
    model: Path
    options: dict  # of `LLM`
    variables: dict
    scenarios: list
    setup: str = ""  # code that runs first, among the modules of gdn_patch.server.vllm
    unquantised: Path | None = None  # the same model, for transformers

    def run(self, result):
        job = {"model": str(self.model), "options": SMALL | self.options}
        job |= {"scenarios": self.scenarios, "setup": self.setup}
        done = subprocess.run(
            [sys.executable, ROOT / "tests/support/engine_scenarios.py", json.dumps(job), result],
            env=os.environ
            | {"PYTHONPATH": our_path(), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
            | {"VLLM_TRITON_FORCE_FIRST_CONFIG": "1"}  # autotuning the prefill would take minutes
            | self.variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        result.with_suffix(".log").write_text(done.stdout)
        return {"log": done.stdout} | (json.loads(result.read_text()) if result.exists() else {})


@functools.cache
def _in_fp32(model):
    from transformers import AutoModelForCausalLM

    options = {"dtype": torch.float32, "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(model, **options).cuda()


class Reports:
    """Runs all the jobs at once."""

    def __init__(self, jobs, folder):
        self.jobs = jobs
        with ThreadPoolExecutor(len(jobs)) as pool:
            found = pool.map(lambda name: jobs[name].run(folder / f"{name}.json"), jobs)
            self.found = dict(zip(jobs, found, strict=True))

    def __call__(self, name):
        assert "scenarios" in self.found[name], self.found[name]["log"][-4000:]
        return self.found[name]

    @torch.inference_mode()
    def errors(self, name, scenario):
        """Each token's, in log-probability."""
        job, report = self.jobs[name], self(name)
        assert scenario in report["scenarios"], report["log"][-4000:]
        requests = report["scenarios"][scenario]["requests"]
        if "speculative_config" in job.options:
            # vLLM 0.35 prefills placeholder drafts into one-token prompts.
            requests = [r for r in requests if len(r["prompt"]) > 1]
        texts = [torch.tensor(r["prompt"] + r["tokens"]) for r in requests]
        ids = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True).cuda()
        logits = _in_fp32(job.unquantised or job.model)(ids[:, :-1], use_cache=False).logits
        logprobs = logits.log_softmax(-1)
        chosen = logprobs.gather(2, ids[:, 1:, None])[..., 0].cpu()
        exact = [
            row[len(r["prompt"]) - 1 :][: len(r["tokens"])]
            for row, r in zip(chosen, requests, strict=True)
        ]
        return (torch.cat(exact) - torch.tensor([x for r in requests for x in r["logprobs"]])).abs()


def as_close_as(ours, stock):
    print("mean and most:", *(f"{x.mean():.4f} {x.max():.4f};" for x in (ours, stock)))
    return bool(ours.mean() <= 1.4 * stock.mean() and ours.max() <= 2.5 * stock.max())
