"""Faults in our own kernels, for a calibration's child to meet."""

import os
import time

import torch

from gdn_patch.calibration import supervisor

_START = supervisor._START


def _wrong(call):
    for tensor in (x for x in call if torch.is_tensor(x) and x.dtype is torch.float32):
        if tensor.ndim == 4:  # the pool of states
            tensor.mul_(1.01)


def _crash(_):
    if torch.cuda.is_available():
        torch.zeros(1, device="cuda")[torch.full((1,), 9, device="cuda")].cpu()
    os.abort()


def _hang(_):
    torch.cuda._sleep(1 << 60) if torch.cuda.is_available() else time.sleep(600)


FAULTS = {"wrong": _wrong, "crash": _crash, "hang": _hang}


def plant(faults):
    """By operation. A slow one launches twice wherever it is timed."""
    from gdn_patch.measure import ops, timing

    def spoil(launcher, fault):
        def run(call, sound=launcher._run):
            sound(call)
            if launcher._recorded is None and fault != "slow":
                FAULTS[fault](call)
            elif is_timed:
                sound(call)

        launcher._run = run

    def timed(*given, gpu_times=timing.gpu_times):
        is_timed.append(True)
        try:
            return gpu_times(*given)
        finally:
            is_timed.clear()

    is_timed, timing.gpu_times = [], timed
    for record in ops.records(list(faults)) if faults else ():
        spoil(record.launchers[0], faults[record.name])


def in_children(line):
    """Runs this line of Python in each, before its work."""
    return _START.replace("calibrate.main(", f"{line}\ncalibrate.main(")


def without_a_gpu():
    """In a child: real checks in the interpreter, and made-up times in which ours wins."""
    import contextlib
    from concurrent.futures import Future
    from types import SimpleNamespace

    from gdn_patch.hosts.vllm import VLLM
    from gdn_patch.measure import compile_ahead
    from gdn_patch.tune import calibrate, timings
    from gdn_patch.tune.choose import Timing

    (compiled := Future()).set_result(None)
    compile_ahead.compilers = lambda _: contextlib.nullcontext(lambda *_: compiled)
    timings.room = lambda: 1 << 30
    timings.time_schedules = lambda *x: [Timing(dict.fromkeys(x[4], 1), {"a": 2}, {"a": 2})]
    modules = {"layer": "json"}
    calibrate.installed_stock = lambda: SimpleNamespace(host=VLLM, version="0", modules=modules)
    calibrate.main = lambda text: calibrate.work(calibrate.json.loads(text), "cpu")
