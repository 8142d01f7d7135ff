"""Times `verify_tokens` beside the installed SGLang's replay speculation, and vLLM's kernel.

SGLang runs as in its server: a launch for each layer, then one commit for all of them.
"""

import json
from collections.abc import Callable
from typing import Any

import torch
from sglang.kernels.ops.attention.linear import gdn_replayssm_spec_decode as sglang

from gdn_patch.measure import timing
from gdn_patch.measure.delta_rule.inputs import Inputs
from gdn_patch.measure.delta_rule.layer import Layer
from gdn_patch.measure.ops import verify
from gdn_patch.measure.peers import installed_stock

LAYER = Layer(16, 32)
SGLANG_CYCLES = {16: 3, 32: 9}  # steps from fold to fold, by the length of its ring


def sglang_step(batch: int, layers: int, length: int) -> Callable[[], None]:
    (H, HV, K, V, _), inputs = LAYER.shape, Inputs(LAYER, "cuda")
    x = verify.arguments(inputs, [verify.TOKENS] * batch)
    q, k, v = x["mixed_qkv"].split([H * K, H * K, HV * V], dim=1)
    token = [part.unflatten(1, (-1, K)).contiguous() for part in (q, k, v)]
    token += [x[name].contiguous() for name in ("a", "b")] + [x["A_log"], x["dt_bias"].float()]
    state = inputs.normal(layers, batch + 1, HV, V, K, dtype=torch.float32)
    d, keys, low_d, low_keys = (
        0.05 * inputs.normal(layers, batch + 1, heads, length, K) for heads in (HV, H) * 2
    )
    g = state.new_full((layers, batch + 1, HV, length), -0.05)
    phase = torch.arange(batch + 1, dtype=torch.int32, device="cuda") % SGLANG_CYCLES[length]
    rings: dict[str, Any] = {
        "write_pos": verify.ACCEPTED * phase,
        "cache_base": torch.zeros_like(phase),
        "is_flush": torch.zeros_like(phase, dtype=torch.int8),
        "replay_indices": (slots := x["indices"]),
        "null_block_id": -1,
    }
    sizes = {"max_cache_len": length, "max_spec_len": verify.TOKENS}
    accepted = torch.full_like(slots, verify.ACCEPTED)

    def step() -> None:
        for pools in zip(state, d, keys, g, low_d, low_keys, strict=True):
            rows = None, x["out"], x["cu_seqlens"], slots
            sglang.gdn_replayssm_spec_decode(
                *token, *pools, *rows, **rings, **sizes, launch_mode="verify"
            )
        committed = rings | {"state_batch_indices": slots}
        sglang.commit_gdn_replayssm_spec(num_accepted=accepted, **committed, **sizes)
        sglang.commit_gdn_replayssm_circular(
            **{"checkpoint_state": state, "d_cache": d, "k_cache": keys, "g_cache": g},
            **{"d_residual_cache": low_d, "k_residual_cache": low_keys, "accept_lens": accepted},
            **committed,
        )

    return step


def measure(batch: int) -> dict[str, float]:
    workload = verify.workload(LAYER, batch, installed_stock())
    theirs = {f"sglang, ring {n}": sglang_step(batch, workload.layers, n) for n in SGLANG_CYCLES}
    cycle = verify.CYCLE * max(SGLANG_CYCLES.values())
    times = timing.graph_microseconds(
        workload._replace(runs={**workload.runs, **theirs}, cycle=cycle)
    )
    return {name: round(time, 2) for name, time in times.items()}


if __name__ == "__main__":
    microseconds = {batch: measure(batch) for batch in (1, 8, 32, 128, 256)}
    print(json.dumps({"format": 1, "gpu": torch.cuda.get_device_name(), "us": microseconds}))
