"""Memory faults and data races, which only compute-sanitizer shows."""

import os
import shutil
import subprocess
import sys

import pytest

from support.envs import ROOT, our_path

pytestmark = pytest.mark.gpu

SANITIZED = """
import gdn_decode, torch
from gdn_patch.measure.ops.attention import RECORD as attention
from gdn_patch.measure.ops.batched import RECORD as batched
from gdn_patch.measure.ops.moe import RECORD as moe
from support.numerics import Inputs, Layer, with_checkpoints
for layer in (Layer(2, 6), Layer(1, 16, 72, 80)):
    source = Inputs(layer, "cuda")
    gdn_decode.fused_recurrent_gated_delta_rule_packed_decode(**source.packed(3))
    gdn_decode.decode_step(**source.step(3))
    gdn_decode.decode_step(**source.step(3) | {"z": None, "norm_weight": None})
    counts = torch.tensor([2, 99, -5], dtype=torch.int32, device="cuda")
    x = source.tokens([3, 1, 2], 3) | {"num_accepted_tokens": counts}
    gdn_decode.fused_sigmoid_gating_delta_rule_update(**x)
    positions = torch.arange(35, dtype=torch.int32, device="cuda") % 16
    x = source.replay(35) | {"write_pos": positions, "is_flush": (positions == 15).char()}
    gdn_decode.fused_recurrent_gated_delta_rule_replayssm(**x, half_reads=layer.K == 128)
    gdn_decode.prefill_step(**with_checkpoints(source.prefill([200, 1, 65]), [128, 0, 3]))
    gdn_decode.prefill_step(**with_checkpoints(source.prefill([530]), [100]))
    x = source.verify([4, 1, 3]) | {"half_reads": layer.K == 128}
    x["ring_count"][1:], x["ring_start"][1:] = counts * 7, counts.flip(0)
    gdn_decode.verify_tokens(**x)
    pools, rows = [x[name] for name in ("state", "d_cache", "k_cache", "g_cache")], x["indices"]
    slots = torch.stack([rows, rows + 3])
    gdn_decode.RingFolder([pools] * 2).fold(slots, slots, counts, counts, half_reads=layer.K == 128)
for layer in (attention.layers.real[0], attention.layers.odd):
    for variant in attention.variants:
        gdn_decode.paged_attention(**(x := attention.arguments(variant, layer, 3, "cuda")))
        x["cu_seqlens_q"][-1], x["seq_lens"][2], x["block_table"][0] = 10**6, 10**6, 10**6
        gdn_decode.paged_attention(**x)
for layer in (moe.layers.checked[0], moe.layers.odd):
    x = moe.arguments(moe.variants[0], layer, 3, "cuda")
    x["x"][1] = torch.nan
    gdn_decode.moe_decode(**x, is_padding=counts < 0)
assert batched.check(batched.variants[0], batched.layers.odd, 19, 19, "cuda").passed
torch.cuda.synchronize()
"""


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_finds_nothing(tool):
    options = ["--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=gdn_decode"]
    done = subprocess.run(
        ["compute-sanitizer", *options, sys.executable, "-c", SANITIZED],
        env=os.environ
        | {"PYTHONPATH": f"{our_path()}:{ROOT}/tests", "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and " 0 errors" in done.stdout.replace("(", " "), done
