"""Compile all schedules for a GPU that is not here: compile_for.py BACKEND ARCH LAYER..."""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton

from gdn_decode.schedule import Gpu
from gdn_patch.measure.compile_ahead import compile_kernel, pretend_to_have
from gdn_patch.measure.inputs import Layer
from gdn_patch.measure.operations import OPERATIONS, applies

LAYERS = {
    "fp32": Layer(),
    "bf16": Layer(2, 6, state_dtype=torch.bfloat16),
    "odd": Layer(1, 2, 96, 192, torch.float16),
}


def spilled_bytes(kernel):
    if "amdgcn" in kernel.asm:
        return 4 * int(re.search(r"vgpr_spill_count:\s+(\d+)", kernel.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def facts(kernel, launch):
    code = kernel.asm.get("amdgcn") or kernel.asm["ptx"]
    before_wait, wait, _ = code.partition("griddepcontrol.wait")
    early = before_wait if wait else ""
    return {
        "name": f"{kernel.name} {launch.schedule}",
        "spilled": 0 if launch.schedule.registers else spilled_bytes(kernel),
        "wide_loads": bool(re.search(r"ld\.global\S*\.v4|load_dwordx4", code)),
        "waits": bool(wait) == launch.schedule.dependent_launch,
        "loads_early": "ld.global" in early,
        "acts_early": bool(re.search(r"st\.global|atom\.|launch_dependents", early)),
    }


def main(backend, arch, *layers):
    gpu = Gpu(backend, int(arch) if arch.isdigit() else arch, 64 if backend == "hip" else 32)
    pretend_to_have(gpu)
    for layer in (LAYERS[name] for name in layers):
        for name in (name for name in OPERATIONS if applies(name, layer)):
            about = {"layer": str(layer), "promised": "prefetch" in name, "qwen": layer.K == 128}
            for launch, kernel in compile_kernel(name, layer, gpu):
                print(json.dumps(facts(kernel, launch) | about))


if __name__ == "__main__":
    main(*sys.argv[1:])
