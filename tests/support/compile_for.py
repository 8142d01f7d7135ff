"""Compiles all schedules for absent GPUs. Answers each line of stdin with one of JSON."""

import functools
import itertools
import json
import re
import subprocess
import sys
import tempfile

import triton

from gdn_decode.schedule import Gpu
from gdn_patch.measure.compile_ahead import compile_variant, pretend_to_have
from support.records import RECORDS


@functools.cache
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
    options = launch.schedule.compiler_options
    before_wait, wait, _ = code.partition("griddepcontrol.wait")
    early = before_wait if wait else ""
    return {
        "name": f"{kernel.name} {launch.schedule}",
        "built_for": re.search(r"\.(amdgcn_)?target .*", code)[0],
        "spilled": 0 if "maxnreg" in options else spilled_bytes(kernel),
        "shared": kernel.metadata.shared,
        "wide_loads": bool(re.search(r"ld\.global\S*\.v4|cp\.async\.cg|load_dwordx4", code)),
        "waits": bool(wait) == ("launch_pdl" in options),
        "loads_early": "ld.global" in early,
        "acts_early": bool(re.search(r"st\.global|atom\.|launch_dependents", early)),
    }


def compile_all(backend, arch, *kinds):
    gpu = Gpu(backend, int(arch) if arch.isdigit() else arch, 64 if backend == "hip" else 32)
    pretend_to_have(gpu)
    for record, kind in itertools.product(RECORDS, kinds):
        layers = [record.layers.odd] if kind == "odd" else record.layers.real
        for variant in record.variants:
            fitting = [layer for layer in layers if variant in record.variants_for(layer)]
            for layer in {"first": fitting[:1], "last": fitting[-1:]}.get(kind, fitting):
                promised = record.arguments(variant, layer, 1, "cpu").get("prefetch_state", False)
                about = {"variant": variant.name, "layer": str(layer), "kind": kind}
                for launch, kernel in compile_variant(record, variant, layer, gpu):
                    yield facts(kernel, launch) | about | {"promised": promised}


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(list(compile_all(*line.split()))), flush=True)
