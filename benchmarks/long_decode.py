"""How far deferred writes drift from float64 over a long decode. Needs a GPU.

    pip install -e . && python benchmarks/long_decode.py > long_decode.json

Inputs are synthetic. Half of the heads decay slowly and half fast; half of the rows are Gaussian,
and half pass through SiLU, which makes their keys alike. vLLM's replay runs too, if installed.
"""

import contextlib
import itertools
import json
import sys
from collections import defaultdict
from functools import partial
from typing import Any

import torch

import gdn_decode
from gdn_patch.hosts.vllm.names import REPLAY
from gdn_patch.measure import machine
from gdn_patch.measure.accuracy import in_float64, worst_head_error
from gdn_patch.measure.delta_rule.inputs import Inputs
from gdn_patch.measure.delta_rule.layer import Layer
from gdn_patch.measure.ops import deferred, replay
from gdn_patch.measure.peers import installed_stock, stock_kernel

BATCH, RING_LENGTH, MARKS = 4, 16, (256, 1024, 2048, 4096)
HEADS = {"slow": slice(0, 16), "fast": slice(16, 32)}


def decays(inputs: Inputs) -> dict[str, Any]:
    rates = torch.cat([torch.logspace(-5, -3, 16), torch.logspace(-2, 0.3, 16)])
    return {"A_log": rates.log().cuda(), "dt_bias": 0 * inputs.normal(32)}


def whole_step_errors(half_reads: bool) -> dict[str, Any]:
    """Of `deferred_step`, which servers run: decay -> step -> the state's error"""
    inputs = Inputs(Layer(16, 32), "cuda")
    x = deferred.arguments(inputs, BATCH) | decays(inputs)
    x["half_reads"] = half_reads
    x["state"].zero_()
    exact = in_float64(deferred.plain(x))
    found: dict[str, Any] = defaultdict(dict)
    for step in range(1, MARKS[-1] + 1):
        token = inputs.token(BATCH)
        gdn_decode.reference.decode_step(**exact | in_float64(token))
        gdn_decode.deferred_step(**x | token)
        x["ages"] += 1
        for decay, heads in HEADS.items() if step in MARKS else ():
            deferred.settle(x)
            error = worst_head_error(x["state"][1:, heads], exact["state"][1:, heads], 2)
            found[decay][step] = {"state": float(f"{error.value:.3g}")}
    return found


def errors() -> dict[str, Any]:
    """kernel -> decay -> step -> the worst head's relative error, of the state and the output"""
    inputs = Inputs(Layer(16, 32), "cuda")
    start = replay.arguments(inputs, BATCH, RING_LENGTH)
    start["initial_state"].zero_()
    start |= decays(inputs)
    ours = gdn_decode.fused_recurrent_gated_delta_rule_replayssm
    kernels: dict[str, Any] = {"ours": ours, "half reads": partial(ours, half_reads=True)}
    if (stock := installed_stock()) and (theirs := stock_kernel(stock, "replay", REPLAY)):
        kernels[stock.name] = theirs
    private = ("initial_state", "d_cache", "k_cache", "g_cache", "out")
    runs = {name: start | {n: start[n].clone() for n in private} for name in kernels}
    plain = {n: x for n, x in start.items() if n not in (*private[1:4], "write_pos", "is_flush")}
    exact = in_float64(plain)

    found: dict[str, Any] = defaultdict(lambda: defaultdict(dict))
    outputs = defaultdict(list)  # since the last mark
    for step in range(1, MARKS[-1] + 1):
        token = inputs.token(BATCH)
        del token["out"]
        torch.nn.functional.silu(token["mixed_qkv"][::2], inplace=True)
        start["write_pos"].fill_((step - 1) % RING_LENGTH)
        start["is_flush"].fill_(step % RING_LENGTH == 0)
        plain_step = gdn_decode.reference.fused_recurrent_gated_delta_rule_packed_decode
        outputs["exact"].append(plain_step(**exact | in_float64(token))[0].clone())
        for name, kernel in kernels.items():
            outputs[name].append(kernel(**runs[name] | token)[0].clone())
        if step in MARKS:
            joined = {
                name: torch.cat(steps, dim=1).transpose(1, 2) for name, steps in outputs.items()
            }
            for name, (decay, heads) in itertools.product(kernels, HEADS.items()):
                state, exact_state = (x["initial_state"][1:, heads] for x in (runs[name], exact))
                out, exact_out = (joined[n][:, heads] for n in (name, "exact"))
                found[name][decay][step] = {
                    "state": float(f"{worst_head_error(state, exact_state, 2).value:.3g}"),
                    "output": float(f"{worst_head_error(out, exact_out, 2).value:.3g}"),
                }
            outputs.clear()
    return found | {"step": whole_step_errors(False), "step, half reads": whole_step_errors(True)}


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU, and torch sees none.")
    with contextlib.redirect_stdout(sys.stderr):  # vLLM logs to stdout
        report = {"format": 1, "machine": machine.describe("cuda"), "errors": errors()}
    print(json.dumps(report, indent=1))
