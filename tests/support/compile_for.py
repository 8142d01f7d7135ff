"""Compile each kernel's schedules for a GPU that is not here: compile_for.py BACKEND ARCH"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from gdn_decode import packed
from gdn_decode.schedule import Gpu
from gdn_patch.measure.inputs import Inputs, Layer

LAYERS = [Layer(), Layer(2, 6, state_dtype=torch.bfloat16), Layer(1, 2, 96, 192, torch.float16)]


def spilled_bytes(kernel):
    if "amdgcn" in kernel.asm:
        return 4 * int(re.search(r"vgpr_spill_count:\s+(\d+)", kernel.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def calls(layer, prefetch):
    x = Inputs(layer, "cpu").packed(2)
    order = ["mixed_qkv", "a", "b", "A_log", "dt_bias", "initial_state", "out", "ssm_state_indices"]
    yield packed.launcher, [x[name] for name in order], (0.1,), (True, 1, prefetch)


def main(backend, arch):
    gpu = Gpu(backend, int(arch) if arch.isdigit() else arch, 64 if backend == "hip" else 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget(*gpu),
        )
    )
    for layer in LAYERS:
        for prefetch in (False, True):
            for launcher, tensors, floats, options in calls(layer, prefetch):
                for launch in launcher.plan(gpu, *tensors, *options).ladder:
                    kernel = launcher.compile(launch, tensors, floats)
                    code = kernel.asm["amdgcn" if backend == "hip" else "ptx"]
                    before_wait, wait, _ = code.partition("griddepcontrol.wait")
                    early = before_wait if wait else ""
                    facts = {
                        "name": f"{kernel.name} {layer} {launch.schedule}",
                        "qwen": layer.K == 128,
                        "promised": prefetch,
                        "spilled": spilled_bytes(kernel),
                        "wide_loads": bool(re.search(r"ld\.global\S*\.v4|load_dwordx4", code)),
                        "waits": bool(wait) == launch.schedule.dependent_launch,
                        "loads_early": "ld.global" in early,
                        "acts_early": bool(
                            re.search(r"st\.global|atom\.|launch_dependents", early)
                        ),
                    }
                    print(json.dumps(facts))


if __name__ == "__main__":
    main(*sys.argv[1:])
