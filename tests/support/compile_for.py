"""Compiles all schedules for absent GPUs. Answers each line of stdin with one of JSON."""

import functools
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile

import triton

from gdn_decode import linear
from gdn_decode.linear import batched
from gdn_decode.linear.batched.schedules import TOKENS as BATCHED_TOKENS
from gdn_decode.linear.schedules import TOKENS
from gdn_decode.schedule import Gpu
from gdn_patch.measure.compile_ahead import compile_variant, pretend_to_have
from support.records import RECORDS
from support.shortlists import shortlists

LOAD_OF_16_BYTES = re.compile(r"ld\.global\S*\.(v4|v2\.b64)|cp\.async\.cg|load_dwordx4")


def dump(kernel, option):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, cubin.name]
        return subprocess.check_output(command, text=True)


@functools.cache
def spilled_bytes(kernel):
    if "amdgcn" in kernel.asm:
        return 4 * int(re.search(r"vgpr_spill_count:\s+(\d+)", kernel.asm["amdgcn"])[1])
    return int(re.search(r"STACK:(\d+)", dump(kernel, "--dump-resource-usage"))[1])


@functools.cache
def is_serialised(kernel):
    """Where ptxas gives up on overlapping the products, it waits after each instruction."""
    if not (asked := kernel.asm.get("ptx", "").count("wgmma.wait_group")):
        return False
    code = dump(kernel, "--dump-sass")
    unrolled = code.count("GMMA.") / kernel.asm["ptx"].count("wgmma.mma_async")
    return code.count("WARPGROUP.DEPBAR") > 2 * asked * unrolled


def facts(kernel, launch, is_real):
    code = kernel.asm.get("amdgcn") or kernel.asm["ptx"]
    options = launch.schedule.compiler_options
    before_wait, wait, _ = code.partition("griddepcontrol.wait")
    early = before_wait if wait else ""
    return {
        "name": f"{kernel.name} {launch.schedule}",
        "built_for": re.search(r"\.(amdgcn_)?target .*", code)[0],
        "spilled": 0 if "maxnreg" in options else spilled_bytes(kernel),
        "serialised": is_real and is_serialised(kernel),
        "shared": kernel.metadata.shared,
        "wide_loads": bool(LOAD_OF_16_BYTES.search(code)),
        "waits": bool(wait) == ("launch_pdl" in options),
        "lets_next_in": "launch_dependents" in code,
        "loads_early": "ld.global" in early,
        "acts_early": bool(re.search(r"st\.global|atom\.|launch_dependents", early)),
    }


def compile_all(backend, arch, kind):
    gpu = Gpu(backend, int(arch) if arch.isdigit() else arch, 64 if backend == "hip" else 32)
    pretend_to_have(gpu)
    # Line numbers take time, but users have them, and on sm_90 they can change the code.
    triton.knobs.compilation.disable_line_info = arch != "90"
    is_thorough = arch == "90" or os.environ.get("ALL_SHORTLISTS")
    linear.TOKENS = TOKENS if is_thorough else (2, TOKENS[-1])  # each takes seconds
    batched.TOKENS = BATCHED_TOKENS if is_thorough else BATCHED_TOKENS[-1:]
    for record in RECORDS:
        layers = [record.layers.odd] if kind == "odd" else record.layers.real
        for variant in record.variants:
            fitting = [layer for layer in layers if variant in record.variants_for(layer)]
            for layer in fitting[-1:] if kind == "last" else fitting[:1]:
                given = record.arguments(variant, layer, 1, "cpu")
                promised = given.get("prefetch_state") or given.get("prefetch_weights")
                about = {"variant": variant.name, "layer": str(layer)}
                for launch, kernel in compile_variant(record, variant, layer, gpu, slice(1)):
                    yield facts(kernel, launch, kind != "odd") | about | {"promised": promised}


def count_fitting(arch, model, *operations):
    """Of each shortlist, until there are two."""
    linear.TOKENS, batched.TOKENS = TOKENS, BATCHED_TOKENS
    pretend_to_have(gpu := Gpu("cuda", int(arch), 32))
    triton.knobs.compilation.disable_line_info = True

    def fits(record, variant, layer, schedule):
        compiled = compile_variant(record, variant, layer, gpu._replace(held=schedule))
        return all(each.kernel.metadata.shared <= gpu.shared_bytes for each in compiled)

    for *work, found in shortlists(gpu, model):
        if not operations or work[0].name in operations:
            fitting = itertools.islice((each for each in found if fits(*work, each)), 2)
            yield f"{work[1].name}, {work[2]}", len([*fitting])


if __name__ == "__main__":
    for line in sys.stdin:
        job, *arguments = line.split()
        print(json.dumps(list(globals()[job](*arguments))), flush=True)
