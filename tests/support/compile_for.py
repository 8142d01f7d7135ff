"""Compile each kernel's schedules for a GPU that is not here: compile_for.py BACKEND ARCH"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import gdn_decode
from gdn_decode import fused_recurrent_gated_delta_rule_packed_decode as packed
from gdn_decode import fused_recurrent_gated_delta_rule_replayssm as replay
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


def calls(layer):
    """(operation, function, arguments)"""
    inputs = Inputs(layer, "cpu")
    for promise in ({}, {"prefetch_state": True}):
        yield "packed", packed, inputs.packed(2) | promise
    yield "step", gdn_decode.decode_step, inputs.step(2)
    yield "step", gdn_decode.decode_step, inputs.step(2) | {"z": None, "norm_weight": None}
    yield "tokens", gdn_decode.fused_sigmoid_gating_delta_rule_update, inputs.tokens([2], 2)
    for half_reads in {False, layer.allows_half_reads}:
        yield "replay", replay, inputs.replay(2) | {"half_reads": half_reads}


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
        for operation, function, arguments in calls(layer):
            module = getattr(gdn_decode, operation)
            with mock.patch.object(module, "launcher") as recorder:
                function(**arguments)
            tensors, floats, options = recorder.call_args.args
            about = {"layer": str(layer), "promised": "prefetch_state" in arguments}
            for launch in module.launcher.plan(gpu, *tensors, *options).ladder:
                kernel = module.launcher.compile(launch, tensors, floats)
                print(json.dumps(facts(kernel, launch) | about | {"qwen": layer.K == 128}))


if __name__ == "__main__":
    main(*sys.argv[1:])
