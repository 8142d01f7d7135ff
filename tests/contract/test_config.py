"""From vLLM's real config to each feature's verdict, as `status MODEL` gives it."""

import os
import re
from unittest import mock

import pytest
import torch
import transformers
import vllm

import gdn_patch
from gdn_decode.head.schedules import Shape
from gdn_decode.schedule import H100, INTERPRETER, Gpu
from gdn_patch import verdicts
from gdn_patch.errors import PatchError
from gdn_patch.server.core import head
from gdn_patch.server.vllm import forecast as forecasting
from gdn_patch.server.vllm import workers
from support import tiny
from support.driving import mtp
from support.paths import ROOT
from support.tiny import PIECEWISE, RELEASE

HOPPER = Gpu("cuda", 90, 32, "NVIDIA H200")
AS_VLLM_SERVE = dict.fromkeys(("attention_backend", "gdn_prefill_backend", "compilation_config"))
FOUR_B = {"hidden_size": 2560, "num_attention_heads": 16, "num_key_value_heads": 4}
FOUR_B |= {"linear_num_value_heads": 32, "mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1}
FOUR_B |= {"intermediate_size": 9216}
NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}


def saved(config, folder):
    config.architectures = [
        type(config).__name__.replace("Text", "").replace("Config", "ForCausalLM")
    ]
    config.dtype = "bfloat16"
    config.save_pretrained(folder)
    return str(folder)


def forecast(gpu=INTERPRETER, *model, **options):
    return forecasting.verdicts_for(tiny.config(*model, **options), gpu)


def as_served(model, gpu=HOPPER, **options):
    options = {"max_num_seqs": 256, "max_num_batched_tokens": 8192, **options}
    with mock.patch.dict(tiny.OPTIONS):
        for name in AS_VLLM_SERVE:
            del tiny.OPTIONS[name]
        return forecast(gpu, model, **options)


def test_deferred_writes_are_the_default_only_where_nothing_speaks_against_them():
    gdn_patch.patch()
    for options, is_on, reason in [
        ({}, True, "faster from"),
        (mtp(), True, "drafts are verified"),
        ({"use_replayssm": True, "block_size": 64}, True, "you passed --use"),
        ({"use_replayssm": False}, False, "you passed --no-use"),
        ({"block_size": 576, "num_gpu_blocks_override": 9}, True, "faster from"),
        ({"prefix_match_unit": 16}, True, "faster from"),
        ({"kv_events_config": {"enable_kv_cache_events": True}}, True, "faster from"),
        ({"kv_offloading_size": 1}, True, "faster from"),
        ({"kv_offloading_size": 1, "enable_prefix_caching": False}, False, "could read"),
        ({"kv_offloading_size": 1} | mtp(), False, "with drafts, OffloadingConnector"),
        ({"kv_transfer_config": vllm.config.KVTransferConfig(**NIXL)}, False, "NixlConnector"),
        ({"replayssm_buffer_len": 64}, False, "vLLM would refuse"),
        ({"pipeline_parallel_size": 2}, False, "pipeline"),
        ({"worker_cls": "my.Worker"}, False, "own workers"),
        ({"runner": "pooling"}, False, "generate"),
    ]:
        found = forecast(**options)["deferred writes"]
        assert (found.is_on, reason in found.why) == (is_on, True), (options, found)


def test_qwen3_next_passes_the_configs_check_of_the_flag_until_unpatch(tmp_path):
    model = saved(transformers.Qwen3NextConfig(), tmp_path)
    gdn_patch.patch()
    assert forecast(INTERPRETER, model, use_replayssm=True)["deferred writes"].is_on
    gdn_patch.unpatch()
    with pytest.raises(ValueError, match="not supported for architecture"):
        tiny.config(model, use_replayssm=True)


def test_larger_graphs_leave_a_users_choice_and_other_models_alone(tmp_path):
    def largest(*model, compilation=None, **options):
        options["compilation_config"] = compilation or {}
        config = tiny.config(*model, **PIECEWISE | options)
        return config.compilation_config.max_prefill_cudagraph_capture_tokens

    gdn_patch.patch()
    assert (largest(), largest(max_num_batched_tokens=8192)) == (640, 2048)
    assert largest(saved(transformers.OlmoHybridConfig(), tmp_path)) == 8
    assert largest(compilation={"max_prefill_cudagraph_capture_tokens": 64}) == 64
    assert largest(compilation={"max_decode_cudagraph_capture_requests": 2}) == 8
    assert largest(compilation={"cudagraph_mode": "FULL"}) == largest(worker_cls="my.Worker") == 8


def test_the_docs_quote_the_block_of_a_default_server(tmp_path):
    gdn_patch.patch()
    found = as_served(saved(transformers.Qwen3_5TextConfig(**FOUR_B), tmp_path))
    assert found["screened head"].why.endswith("if the cache gets 11.8 GiB")
    shape = Shape(248320, FOUR_B["hidden_size"])
    found["screened head"] = head.verdict(shape, HOPPER, head.wins(shape, HOPPER, False))
    quoted = re.findall(r"^gdn-decode \| (.*)", (ROOT / "docs/deploying.md").read_text(), re.M)
    assert quoted == verdicts.lines(found)


@pytest.mark.parametrize("gpu", [HOPPER._replace(name=H100), HOPPER], ids=["H100", "H200"])
def test_a_measured_gpu_gets_every_feature(tmp_path, gpu):
    gdn_patch.patch()
    dense = saved(transformers.Qwen3_5TextConfig(**FOUR_B), tmp_path / "dense")
    for options, off in (({}, {"half reads"}), (mtp(), {"half reads", "fused step"})):
        found = as_served(dense, gpu, **options)
        to_calibrate = {"projections"} if gpu.name == H100 else set()
        assert found.pop("screened head").state == "undecided"  # until the cache's size is known
        assert {name for name in found if not found[name].is_on} == off | to_calibrate, found
    sparse = saved(transformers.Qwen3_5MoeTextConfig(), tmp_path / "sparse")
    assert "takes steps of up to" in as_served(sparse, gpu)["experts"].why


def test_attention_and_experts_name_what_they_would_stand_behind(tmp_path):
    os.environ["GDN_DECODE_CALIBRATE"] = "0"
    gdn_patch.patch()
    model = saved(transformers.Qwen3_5MoeTextConfig(), tmp_path)
    for name, options, reason in [
        ("paged attention", {"attention_backend": "TRITON_ATTN"}, "vLLM's Triton kernel"),
        ("paged attention", {"attention_backend": "FLASHINFER"}, "only the backends"),
        ("paged attention", {"kv_cache_dtype": "fp8"}, f"Attention {3 + (RELEASE != '0.35')}"),
        ("experts", {"moe_backend": "flashinfer_cutlass"}, "you chose the flashinfer_cutlass"),
        ("experts", {"enable_expert_parallel": True}, "parallelism"),
        ("experts", {"enable_return_routed_experts": True}, "recorded routing"),
        ("experts", {"cpu_offload_gb": 1}, "offloaded"),
        ("paged attention", {"kv_cache_dtype": "fp8_e5m2"}, "plain cache"),
    ]:
        assert reason in as_served(model, **options)[name].why, options
    other = as_served(model, HOPPER._replace(name="NVIDIA H20"))
    assert all("no figures" in other[name].why for name in ("paged attention", "experts"))
    os.environ["GDN_DECODE_MOE"] = "1"
    assert as_served(model, moe_backend="flashinfer_cutlass")["experts"].state == "undecided"


def test_a_model_without_gdn_layers_gets_what_the_user_asks_for(tmp_path):
    gdn_patch.patch()
    model = saved(transformers.Qwen3MoeConfig(), tmp_path)
    with pytest.raises(PatchError, match="does nothing"):
        as_served(model)
    os.environ["GDN_DECODE_MOE"] = "1"
    ((name, verdict),) = as_served(model).items()
    assert name == "experts" and "takes steps of up to 16 tokens" in verdict.why


def test_the_guess_at_the_cache_is_a_low_one():
    def gibibytes(free, is_extensible):
        torch.cuda.mem_get_info = lambda _: (free << 30, 80 << 30)
        config = tiny.config(kv_cache_memory_bytes=None, gpu_memory_utilization=0.75)
        config.cache_config.enable_extensible_kv_cache = is_extensible
        memory = workers.expected_memory(config, torch.nn.Linear(1, 1), None, 64)
        return round(memory.cache / (1 << 30))

    torch.cuda.memory_reserved = lambda _: 10 << 30
    assert (gibibytes(20, False), gibibytes(20, True)) == (60 - 10 - 6, 20 - 6)
