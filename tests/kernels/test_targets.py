import json
import os
import subprocess
import sys

import pytest

from support.envs import ROOT, our_path
from support.records import VARIANTS

# Its tile fits, but ptxas spills a few words to stay at 168 registers. Even so, it was the fastest.
WON_WITH_A_SPILL = "gdn_decode_replay_kernel Schedule(rows=16, tiles=1, warps=1,"


@pytest.mark.parametrize(
    ("target", "kinds"),
    [
        *[("cuda 90", "real"), ("cuda 90", "odd")],  # CI runs the second on Triton 3.6 too
        *[(f"cuda {arch}", "real") for arch in (80, 100, 121)],
        ("hip gfx942", "real odd"),
    ],
)
def test_every_schedule_compiles_to_sound_code(target, kinds):
    environ = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": f"{our_path()}:{ROOT}/tests"}
    command = [sys.executable, "-m", "support.compile_for", *target.split(), *kinds.split()]
    lines = subprocess.check_output(command, env=environ, text=True).splitlines()
    kernels = list(map(json.loads, lines))
    assert kinds == "odd" or {kernel["variant"] for kernel in kernels} == VARIANTS.keys()
    assert kernels
    for kernel in kernels:
        assert kernel["wide_loads"] and kernel["waits"], kernel
        allowed = 32 if target == "cuda 90" and kernel["name"].startswith(WON_WITH_A_SPILL) else 0
        assert kernel["kind"] == "odd" or kernel["spilled"] <= allowed, kernel
        # While the previous kernel runs: no writes ever, and no reads without the promise.
        assert not kernel["acts_early"], kernel
        assert kernel["promised"] or not kernel["loads_early"], kernel
