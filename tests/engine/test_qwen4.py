"""Qwen4 has the same layer. It gets the checked tier, by the server's own comparisons."""

import json
import re

import pytest

from gdn_patch.qualify.models import SIZES
from support import engines

pytestmark = engines.MARKS


def test_it_matches_stock_and_gets_no_rings(tmp_path):
    import transformers

    if not hasattr(transformers, "Qwen4ExpTextConfig"):
        pytest.skip("needs a transformers that knows Qwen4")
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    kind = {"architectures": ["Qwen4ExpForCausalLM"], "dtype": "bfloat16"}
    sizes = SIZES | experts | {"vocab_size": 1024, "num_hidden_layers": 4}
    config = transformers.Qwen4ExpTextConfig(**sizes, **kind, output_gate_type="sigmoid").to_dict()
    (tmp_path / "config.json").write_text(json.dumps(config))
    as_in_vllm = {"layer_types": [*["linear_attention"] * 3, "indexed_attention"]}
    options = {"load_format": "dummy", "hf_overrides": as_in_vllm}
    job = engines.Job(tmp_path, options, {}, ["arrivals"])
    report = engines.Reports({"Qwen4": job}, tmp_path)("Qwen4")
    assert set(report["matched"]) >= {"fused step", "lean step"} and not report["replay"]
    assert not re.findall("WARNING.*gdn-decode.*", report["log"])
    assert "gdn_decode_prefill_scan" in str(report["kernels"])
