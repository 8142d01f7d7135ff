import gc
import importlib
import os
import signal

import pytest
import torch
from hypothesis import Phase, settings

from gdn_patch.measure import machine
from support.envs import NO_TUNING

# Not the table that `tune` may have stored on this machine.
os.environ["GDN_DECODE_TUNING"] = NO_TUNING
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` ignores Ctrl-C
machine.prepare()  # without a GPU, turns on Triton's interpreter before any kernel is defined
gc.freeze()  # so that collections skip all of torch
interpreter = importlib.import_module("support.interpreter")  # only now: it imports Triton
interpreter.skip_idle_work()
interpreter.round_all_rows_alike()

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=8 if torch.cuda.is_available() else 16,  # on a GPU each new shape is a compile
    phases=[Phase.generate],
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """One worker writes 9 GB of vLLM, which stalls every fsync. Meanwhile the other compiles."""
    first = ["test_real_vllm", "test_pip", "test_targets"]
    order = {name: place - len(first) for place, name in enumerate(first)}
    items.sort(key=lambda item: order.get(item.path.stem, 0))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def make_env(tmp_path):
    from support.envs import Env

    return lambda version="0.36.0", name="env": Env(tmp_path / name, version)


@pytest.fixture
def env(make_env):
    return make_env()
