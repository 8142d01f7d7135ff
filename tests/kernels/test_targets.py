import json
import os
import subprocess
import sys

import pytest

from support.envs import ROOT, our_path

# Its tile fits, but ptxas spills a few words to stay at 168 registers. Even so, it was the fastest.
WON_WITH_A_SPILL = "gdn_decode_replay_kernel Schedule(rows=16, tiles=1, warps=1,"


@pytest.mark.parametrize(
    ("target", "layers"),
    [
        *[("cuda 90", "fp32"), ("cuda 90", "bf16 odd")],  # the most schedules, so in two parts
        *[(f"cuda {arch}", "fp32 bf16") for arch in (80, 100, 121)],
        ("hip gfx942", "fp32 bf16 odd"),
    ],
)
def test_every_schedule_compiles_to_sound_code(target, layers):
    environ = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": our_path()}
    script = ROOT / "tests/support/compile_for.py"
    command = [sys.executable, script, *target.split(), *layers.split()]
    lines = subprocess.check_output(command, env=environ, text=True).splitlines()
    assert len(lines) >= 8 * len(layers.split())
    for kernel in map(json.loads, lines):
        assert kernel["wide_loads"] and kernel["waits"], kernel
        allowed = 32 if target == "cuda 90" and kernel["name"].startswith(WON_WITH_A_SPILL) else 0
        assert not kernel["qwen"] or kernel["spilled"] <= allowed, kernel
        # While the previous kernel runs: no writes ever, and no reads without the promise.
        assert not kernel["acts_early"], kernel
        assert kernel["promised"] or not kernel["loads_early"], kernel
