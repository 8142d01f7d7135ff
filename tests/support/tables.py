"""Tuning tables and models' configs, for tests."""

from gdn_decode.tuning import Contest, Entry, Key, Schedule, always
from gdn_patch.measure.operations import OPERATIONS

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


def table(gpu, sizes, schedule=SLOW, state="float32", host="vllm", **contests):
    """One schedule for every kernel. `contests` has the rungs of `ours_runs`, by function."""
    found = {}
    for kernel in OPERATIONS:
        H, HV, K, V = sizes
        rungs = contests.get(kernel.partition(",")[0])
        key = Key(gpu, HV if kernel == "recurrent" else H, HV, K, V, state, kernel)
        found[key] = Entry(always(schedule), {host: Contest("0.1", rungs)} if rungs else {})
    return found
