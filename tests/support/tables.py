"""Tuning tables and models' configs, for tests."""

import torch

from gdn_decode.delta_rule.schedule import DeltaRuleVariant, Schedule, Shape
from gdn_decode.schedule import Gpu
from gdn_decode.tuning import Comparison, Entry, Ranges, always
from gdn_patch.measure import ops

SLOW = Schedule(rows=128, tiles=1, warps=1, lanes=2)

TINY_MODEL = {
    **{"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "initializer_range": 0.3},
    **{"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16},
    **{"linear_num_key_heads": 1, "linear_num_value_heads": 2},
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 32},
}
QWEN_4B = {
    "model_type": "qwen3_5",
    "text_config": {
        **{"dtype": "bfloat16", "mamba_ssm_dtype": "float32", "hidden_size": 2560},
        **{"linear_num_key_heads": 16, "linear_num_value_heads": 32},
        **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    },
}


def table(gpu, sizes, schedule=SLOW, host="vllm", **ours_runs):
    """One schedule for every GDN variant. `ours_runs` has ranges, by operation."""
    found, shape = {}, Shape(*sizes, torch.float32)
    for record in ops.records():
        ranges = ours_runs.get(record.name)
        hosts = {host: Comparison("0.1", Ranges(ranges))} if ranges else {}
        for variant in record.variants:
            if isinstance(variant, DeltaRuleVariant):
                found[variant.key(shape, Gpu("", "", 32, gpu))] = Entry(always(schedule), hosts)
    return found
