"""Lets a real vLLM run its CUDA code on the CPU, in Triton's interpreter.

Only the device is made up. The config, scheduler, worker, runner and layers are vLLM's own.
"""

import contextlib
import importlib
import os
import sys
from types import ModuleType
from unittest import mock

import torch

from gdn_patch.server import graphs, patching
from support import interpreter, quick_kernels

MEMORY = 80 << 30
CPU = torch.device("cpu")
EXTENSIONS = ("_C_stable_libtorch", "_moe_C_stable_libtorch", "vllm_flash_attn._vllm_fa3_C")
VARIABLES = {
    **{"VLLM_USE_DEEP_GEMM": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_NO_USAGE_STATS": "1"},
    **{"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_TRITON_FORCE_FIRST_CONFIG": "1"},
    **{"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"},
}


def nothing(*_, **__):
    pass


class Idle(contextlib.nullcontext):
    """A stream or an event. On the CPU, all work has always ended."""

    device, cuda_stream = CPU, 0
    record = wait = wait_stream = wait_event = record_event = synchronize = nothing

    def __init__(self, *_, **__):
        super().__init__()

    def query(self):
        return True


class Graph:
    """Runs the captured function again, which still holds the capture's metadata and buffers."""

    is_capturing = False

    @contextlib.contextmanager
    def capturing(self, *_, **__):
        self.run = sys._getframe(2).f_locals["forward_fn"]
        with mock.patch.object(Graph, "is_capturing", True):
            yield

    def replay(self):
        with mock.patch.object(Graph, "is_capturing", True):
            self.run(importlib.import_module("vllm.config").CUDAGraphMode.FULL)


class SharedBuffer:
    def __init__(self, size, dtype):
        self.cpu = torch.zeros(size, dtype=dtype)
        self.np = self.cpu.numpy()

    def uva(self, count=None):
        return self.cpu[:count]


def _mend_torch():
    torch.Event = torch.Stream = torch.cuda.Event = torch.cuda.Stream = torch.cuda.device = Idle
    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, Graph.capturing
    torch.cuda.is_current_stream_capturing = lambda: Graph.is_capturing
    torch.cuda.mem_get_info = torch.accelerator.get_memory_info = lambda *_: (MEMORY, MEMORY)
    for module in (torch.cuda, torch.accelerator):
        module.current_stream, module.stream = lambda *_, **__: Idle(), Idle
        module.device_count, module.memory_stats = lambda: 8, lambda *_: {}
        module.memory_reserved = module.memory_allocated = module.current_device = lambda *_: 0
        for name in ("set_stream", "synchronize", "set_device_index", "reset_peak_memory_stats"):
            setattr(module, name, lambda *_, **__: None)
        module.empty_cache = lambda: None
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.accelerator.current_device_index, torch.accelerator.device_index = int, Idle
    torch.Tensor.pin_memory, torch.Tensor.record_stream = lambda tensor: tensor, nothing
    torch.library.register_fake = lambda *_, **__: lambda function: function


def _mend_the_worker():
    class TorchOnTheCpu:
        def __getattr__(self, name):
            return (lambda _: CPU) if name == "device" else getattr(torch, name)

    def module(name):
        return importlib.import_module(f"vllm.{name}")

    module("v1.worker.gpu_worker").torch = module("config.device").torch = TorchOnTheCpu()
    module("model_executor.models.registry")._run_in_subprocess = lambda function: function()
    module("v1.worker.gpu.buffer_utils").NonUvaBuffer = SharedBuffer


def pretend_to_have_an_h100():
    """Before anything else imports vLLM."""
    os.environ.update(VARIABLES)
    interpreter.skip_idle_work()
    sys.modules |= {f"vllm.{name}": ModuleType(name) for name in EXTENSIONS}
    sys.modules["flashinfer"] = None  # it needs a GPU, and its import takes seconds
    from vllm import platforms
    from vllm.platforms import cuda, interface

    facts = {
        **{"get_device_capability": interface.DeviceCapability(9, 0), "get_device_name": "H100"},
        **{"get_device_total_memory": MEMORY, "is_integrated_gpu": False, "current_device": CPU},
        **{"num_compute_units": 4, "is_arch_support_pdl": False, "is_pin_memory_available": False},
        "device_count": 8,
    }
    members = {name: staticmethod(lambda *_, fact=fact, **__: fact) for name, fact in facts.items()}
    members |= {"dist_backend": "gloo", "dispatch_key": "CPU"}
    platforms.current_platform.__class__ = type("Absent", (cuda.NonNvmlCudaPlatform,), members)
    _mend_torch()
    importlib.import_module("vllm._custom_ops")
    torch.ops._C = mock.MagicMock()
    importlib.import_module("vllm.utils.flashinfer").has_flashinfer = bool
    _mend_the_worker()
    importlib.import_module("vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn")
    interpreter.run_vllms_kernels()
    quick_kernels.install()
    patching._rebind(graphs.in_capture, lambda _: Graph.is_capturing)
