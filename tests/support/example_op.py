"""The smallest operation, with a key and a schedule of its own. Nothing else was changed for it.

Each heading names the file in which a real operation has that part.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gdn_decode import layout
from gdn_decode.launch import Launch, Launcher, plan_from
from gdn_decode.schedule import Variant
from gdn_decode.tuning import always
from gdn_patch.measure.record import Benchmark, Layers, Operation, Results, Rows
from gdn_patch.measure.timing import ROOM, Workload, over

# NAME/schedules.py


class Key(NamedTuple):
    gpu: str
    width: int
    kernel: str

    @property
    def main(self):
        return self

    def distance(self, other):
        return abs(math.log(other.width / self.width))


class Schedule(NamedTuple):
    block: int

    family = "elementwise"
    compiler_options = {"num_warps": 1}  # noqa: RUF012


class ByWidth(Variant):
    key_type, schedule_type = Key, Schedule
    choices = {"block": (256, 512, 1024)}  # noqa: RUF012

    def key(self, shape, gpu):
        return Key(gpu.name, shape, self.name)


SCALE = ByWidth("scale", lambda width, gpu: always(Schedule(256)))

# NAME/kernel.py


@triton.jit
def scale_kernel(x_ptr, out_ptr, factor, x_stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """out = factor x, both [B, WIDTH]"""
    row = tl.program_id(0).to(tl.int64)
    for start in tl.static_range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * x_stride + columns, columns < WIDTH)
        tl.store(out_ptr + row * WIDTH + columns, x * factor, columns < WIDTH)


# NAME/reference.py


def reference(x, factor):
    return x * factor


# NAME/__init__.py


class _Call(NamedTuple):
    x: Tensor
    out: Tensor
    factor: float


def _plan(gpu, call):
    layout.expect("x", call.x, {"B": None, "width": None}, call.x.device, dense_from=1)
    B, width = call.x.shape

    def launch(schedule):
        return Launch(
            schedule, B, dict(x_stride=call.x.stride(0), WIDTH=width, BLOCK=schedule.block)
        )

    return plan_from(SCALE.schedules(width, gpu), B, launch)


def _on_cpu(call):
    call.out.copy_(reference(call.x, call.factor))


launcher = Launcher("example_scale", scale_kernel, _Call, _plan, _on_cpu, ("out",))


def scale(x, factor):
    launcher(call := _Call(x, x.new_empty(x.shape), float(factor)))
    return call.out


# measure/ops/NAME.py


@dataclass(frozen=True)
class Layer:
    shape: int
    row_size = 1

    @property
    def columns(self):
        return {"width": self.shape}


class Scale(Operation):
    name, function, reference = "scale", staticmethod(scale), staticmethod(reference)
    launchers, variants, rows = (launcher,), (SCALE,), Rows(("x",))
    layers = Layers([Layer(4096)], [Layer(512)], [Layer(1024), Layer(4096)], odd=Layer(304))

    def arguments(self, variant, layer, batch, device):
        x = torch.randn(batch, layer.shape, generator=torch.Generator().manual_seed(0))
        return {"x": x.to(device), "factor": 0.3}

    def results(self, x, returned):
        return Results(returned)

    def bytes_moved(self, variant, layer, batch):
        return 8 * batch * layer.shape

    def chosen_layers(self, choice):
        return [Layer(choice.checkpoint.sizes["hidden_size"])] if choice.model else []

    def benchmarks(self, stock):
        def workload(layer, batch, stock, room=ROOM):
            layers = [self.arguments(SCALE, layer, batch, "cuda") for _ in range(8)]
            return Workload(over(layers, {"ours": scale, "torch": reference}), len(layers))

        return [Benchmark("scale", SCALE, workload)]

    def candidates(self, variant, layer, gpu):
        return map(Schedule, SCALE.choices["block"])


RECORD = Scale()
