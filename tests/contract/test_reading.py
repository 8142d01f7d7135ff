"""Flags and checkpoints, as vLLM reads them. Our own reader must agree."""

import json
from pathlib import Path

import pytest
import transformers

from gdn_patch import vllm_config
from gdn_patch.compare.setups import Reading
from gdn_patch.hosts.vllm import VLLM
from gdn_patch.measure import checkpoint
from support import tiny

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
SCHEME = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}
CACHE_ONLY = {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": SCHEME}
NVFP4 = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16}
MODELOPT = {"producer": {"name": "modelopt"}, "quantization": NVFP4 | {"exclude_modules": []}}


def saved(folder, kind, architecture, **changes):
    config = getattr(transformers, kind)(architectures=[architecture], dtype="bfloat16", **changes)
    config.save_pretrained(folder)
    return str(folder)


def sparse(folder, **changes):
    return saved(folder, "Qwen3_5MoeTextConfig", "Qwen3_5MoeForCausalLM", **changes)


def test_both_readers_agree(tmp_path):
    models = {
        sparse(tmp_path / "a", mamba_ssm_dtype="float32"): {"state_dtype": "float32"},
        sparse(tmp_path / "b", quantization_config=FP8): {"weights": "block FP8"},
        sparse(tmp_path / "c", quantization_config=CACHE_ONLY): {"cache_dtype": checkpoint.FP8},
        sparse(tmp_path / "d") + "/config.json": {"weights": "otherwise quantised"},
        saved(tmp_path / "e", "Qwen3MoeConfig", "Qwen3MoeForCausalLM"): {"weights": "plain"},
    }
    (tmp_path / "d/hf_quant_config.json").write_text(json.dumps(MODELOPT))
    assert "num_local_experts" in (tmp_path / "e/config.json").read_text()
    for model, expected in models.items():
        found, warning = checkpoint.read(model, VLLM)
        assert not warning and found == checkpoint.by_its_files(model, VLLM)
        assert found._asdict().items() >= expected.items() and found.sizes["num_experts"] > 100


def test_ours_stands_in_with_a_warning_where_vllm_cannot_read_a_model(tmp_path):
    config = json.loads(Path(sparse(tmp_path), "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "of_tomorrow"}))
    found, warning = checkpoint.read(str(tmp_path), VLLM)
    assert "vLLM cannot read" in warning and found.sizes["linear_num_key_heads"] == 16


def test_compare_gets_flags_from_a_config_file_and_the_models_limits(tmp_path):
    (file := tmp_path / "flags.yaml").write_text("api-key: abc\nuse_replayssm: true\nseed: 5")
    flags = ["--config", str(file), "--max_model_len=200", "-sc.method", "mtp", "--seed", "6"]
    vllm_config.answer(result := tmp_path / "result", vllm_config.describe, tiny.MODEL, *flags)
    found = Reading(**json.loads(result.read_text()))
    assert {name: value for name, value in found.flags.items() if "model" not in name} == {
        **{"api_key": ["abc"], "use_replayssm": True, "seed": 6},
        "speculative_config": {"method": "mtp"},
    }
    assert (found.context, found.vocabulary) == (200, tiny.config().model_config.get_vocab_size())
    assert {"tools", "top_k"} <= {*found.chat_fields} and "tools" not in found.completion_fields


def test_a_model_that_does_not_exist_is_an_error():
    with pytest.raises(OSError, match="Cannot find"):  # the Hub is offline here
        vllm_config.check(["no/such-model"])
