import itertools
import json
import os
import subprocess
import sys

import pytest
import triton

from support.envs import environ_without_interpreter
from support.records import VARIANTS
from support.shortlists import ARCHES, MODELS

# Their tiles fit, but ptxas spills a few words at its register limit. Even so, they were fastest.
WON_WITH_A_SPILL = {  # bytes
    "gdn_decode_replay_kernel Schedule(rows=16, tiles=1, warps=1,": 32,
    "gdn_decode_attention_prompts_kernel Schedule(rows=128, keys=64, warps=8,": 56,
    "gdn_decode_prefixes_attend_kernel Schedule(rows=64, keys=32, warps=4,": 248,  # between tiles
    "gdn_decode_prefixes_attend_kernel Schedule(rows=128, keys=32, warps=8,": 104,
}
PREFILL = "gdn_decode_prefill"  # its products take nearly all registers, so a few words spill
# Two numbers a thread: more would scatter the conv's taps, and leave the merge too few threads.
NARROW = ("gdn_decode_deferred_conv", "gdn_decode_attention_merge")
NARROW += ("gdn_decode_prefixes_find", "gdn_decode_prefixes_arrange")  # they read only tables
# These follow a kernel of ours, which writes none of that.
READS_EARLY = "gdn_decode_moe_down", "gdn_decode_prefixes_join"
# The projection behind these needs the L1 cache that their shared memory takes.
KEEP_NEXT_OUT = "gdn_decode_deferred_kernel", "gdn_decode_verify_kernel"
MOST_SHARED = {"cuda 12": 99 << 10, "cuda 8": 99 << 10, "hip": 48 << 10}
MOST_SHARED |= {"cuda 90": 227 << 10, "cuda 100": 227 << 10}
ON_THE_OLDEST_TRITON = pytest.mark.skipif(
    not triton.__version__.startswith("3.6."), reason="CI runs it on Triton 3.6"
)
IS_THOROUGH = bool(os.environ.get("ALL_SHORTLISTS"))
ON_REQUEST = pytest.mark.skipif(not IS_THOROUGH, reason="too slow for CI: set ALL_SHORTLISTS=1")

pytestmark = pytest.mark.xdist_group("compiler")


@pytest.fixture(scope="module")
def compiler():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-m", "support.compile_for"]
    with subprocess.Popen(command, env=environ_without_interpreter(), **pipes) as process:
        yield process


@pytest.mark.parametrize(
    ("target", "kind"),
    [
        ("cuda 90", "first"),
        pytest.param("cuda 90", "odd", marks=ON_THE_OLDEST_TRITON),
        pytest.param("cuda 90", "last", marks=ON_REQUEST),
        pytest.param("hip gfx942", "odd", marks=ON_REQUEST),
        # To save time, each of these pairs shares the layers.
        *[("cuda 121", "first"), ("cuda 120", "last")],
        *[("cuda 86", "last"), ("cuda 100", "first")],
        *[("hip gfx942", "last"), ("hip gfx950", "first")],
    ],
)
def test_every_schedule_compiles_to_sound_code(compiler, target, kind):
    print("compile_all", target, kind, file=compiler.stdin, flush=True)
    kernels = json.loads(compiler.stdout.readline())
    assert kind == "odd" or {kernel["variant"] for kernel in kernels} == VARIANTS.keys()
    assert kernels and all(target.split()[1] in kernel["built_for"] for kernel in kernels)
    for kernel in kernels:
        assert kernel["waits"], kernel
        assert kernel["wide_loads"] or kernel["name"].startswith(NARROW), kernel
        assert all(kernel["shared"] <= n for t, n in MOST_SHARED.items() if t in target), kernel
        spills = (n for name, n in WON_WITH_A_SPILL.items() if kernel["name"].startswith(name))
        allowed = next(spills, 0) if target == "cuda 90" else 0
        allowed = 48 if kernel["name"].startswith(PREFILL) else allowed
        assert kind == "odd" or kernel["spilled"] <= allowed, kernel
        assert not kernel["serialised"], kernel
        assert not (kernel["lets_next_in"] and kernel["name"].startswith(KEEP_NEXT_OUT)), kernel
        # While the previous kernel runs: no writes ever, and no reads without the promise.
        assert not kernel["acts_early"], kernel
        may_read = kernel["promised"] or kernel["name"].startswith(READS_EARLY)
        assert may_read or not kernel["loads_early"], kernel


# ALL_SHORTLISTS=1 takes every target with every model, in about 20 minutes.
SHORTLISTS = ["80 0.8B step prefill deferred", "89 35B-A3B packed moe"]
if IS_THOROUGH:
    SHORTLISTS = [f"{arch} {model}" for arch, model in itertools.product(ARCHES, MODELS)]


@pytest.mark.parametrize("work", SHORTLISTS)
def test_two_of_each_shortlist_compile_and_fit(compiler, work):
    print("count_fitting", work, file=compiler.stdin, flush=True)
    counts = dict(json.loads(compiler.stdout.readline()))
    assert set(counts.values()) == {2}, counts
