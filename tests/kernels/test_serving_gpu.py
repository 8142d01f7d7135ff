"""What a server needs of every kernel: no surprises after the first call, and sound memory use."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
import triton

import gdn_decode
from gdn_patch.measure.inputs import Inputs, Layer
from support.envs import our_path
from support.numerics import BF16, FP32

pytestmark = pytest.mark.gpu

PER_ROW = ("mixed_qkv", "a", "b", "z", "out", "ssm_state_indices", "indices")
KERNELS = {
    "packed": gdn_decode.fused_recurrent_gated_delta_rule_packed_decode,
    "step": gdn_decode.decode_step,
    "replay": gdn_decode.fused_recurrent_gated_delta_rule_replayssm,
    "tokens": gdn_decode.fused_sigmoid_gating_delta_rule_update,
}


def some_rows(kernel, x, batch):
    if kernel != "tokens":
        return x | {name: x[name][-batch:] for name in PER_ROW if name in x}
    tokens = min(batch * (1 + batch % 2), 512)  # both of its variants
    return x | {"cu_seqlens": x["cu_seqlens"][: batch + 1]} | {n: x[n][:, :tokens] for n in "qkv"}


@pytest.mark.parametrize("state_dtype", [FP32, BF16])
@pytest.mark.parametrize("kernel", KERNELS)
def test_after_one_call_no_batch_compiles_synchronises_or_allocates(
    kernel, state_dtype, monkeypatch
):
    source = Inputs(Layer(2, 10, state_dtype=state_dtype), "cuda")
    x = source.tokens([1] * 512, 1) if kernel == "tokens" else getattr(source, kernel)(512)
    KERNELS[kernel](**some_rows(kernel, x, 2))
    if kernel == "packed":
        x["ssm_state_indices"] = torch.stack([x["ssm_state_indices"]] * 7, dim=1)[:, 0]

    compiles = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **hook: compiles.append(hook)
    )
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for batch in range(1, 513):
            KERNELS[kernel](**some_rows(kernel, x, batch))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not compiles
    returned = 512 if kernel == "tokens" else 0
    assert torch.cuda.memory_stats()["allocation.all.allocated"] - before == returned


SANITIZED = """
import gdn_decode, torch
from gdn_patch.measure.inputs import Inputs, Layer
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
    gdn_decode.fused_recurrent_gated_delta_rule_replayssm(**x, half_reads=layer.allows_half_reads)
torch.cuda.synchronize()
"""


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_finds_nothing(tool):
    options = ["--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=gdn_decode"]
    done = subprocess.run(
        ["compute-sanitizer", *options, sys.executable, "-c", SANITIZED],
        env=os.environ | {"PYTHONPATH": our_path(), "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and " 0 errors" in done.stdout.replace("(", " "), done
