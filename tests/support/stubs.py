"""Lets single modules of any host's release be imported, by standing in for all the others."""

import contextlib
import sys
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType

import triton


class Anything(type):
    """Can be subclassed, called, indexed and used as a decorator. False when asked."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return anything()

    def __call__(cls, *arguments, **_):
        decorates = len(arguments) == 1 and isinstance(arguments[0], FunctionType | type)
        return arguments[0] if decorates else anything()

    def __getitem__(cls, _):
        return cls

    def __bool__(cls):
        return False


def anything():
    return Anything("Stub", (), {})


REAL = {
    "triton": triton,
    "tl": triton.language,
    "PAD_SLOT_ID": -1,
    "NULL_BLOCK_ID": 0,
    "is_conv_state_dim_first": lambda: False,
}


# On disk for the version check
ONLY_READ = (
    *("vllm.config", "vllm.platforms", "vllm.v1.attention.backends.utils"),
    *(f"vllm.model_executor.layers.{name}" for name in ("fused_moe", "quantization")),
    *(f"vllm.model_executor.models.qwen{number}_moe" for number in (2, 3)),
    *(f"vllm.model_executor.layers.mamba.{name}" for name in ("abstract", "mamba_utils")),
)


class StubModule(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return REAL[name] if name in REAL else anything()


class Finder:
    def __init__(self, *packages):
        self.packages = packages

    def find_spec(self, name, path, target=None):
        if any(f"{name}.".startswith(f"{package}.") for package in self.packages):
            return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return StubModule(spec.name)

    def exec_module(self, module):
        pass


def as_vllms(name, function):
    """A function that passes for vLLM's own."""
    exec(
        f"def {name}(*a, **k): return run(*a, **k)",
        names := {"__name__": "vllm.x", "run": function},
    )
    return names[name]


@contextlib.contextmanager
def own_modules(*packages):
    """These packages are imported afresh, and forgotten again."""

    def take_out():
        names = [name for name in sys.modules if name.partition(".")[0] in packages]
        return {name: sys.modules.pop(name) for name in names}

    earlier = take_out()
    try:
        yield
    finally:
        take_out()
        sys.modules.update(earlier)


def install():
    sys.meta_path.insert(0, Finder("transformers", *ONLY_READ))  # the first would import `kernels`
    sys.meta_path.append(Finder("vllm", "sglang"))  # asked only for modules that are not on disk


@contextlib.contextmanager
def around(env, monkeypatch):
    """This process imports the release that `env` holds."""
    monkeypatch.syspath_prepend(env.site)
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    install()
    with own_modules("vllm", "transformers"):
        yield
