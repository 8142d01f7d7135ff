"""The adapter in a whole vLLM, without a GPU. test_real_vllm.py runs these on each release:

TRITON_INTERPRET=1 pytest --confcutdir tests/contract tests/contract
"""

import gc
import importlib
import io
import logging
import multiprocessing
import os

import pytest
import torch

from gdn_patch.server.states import States
from support import absent_gpu
from support.paths import NO_TUNING

os.environ["GDN_DECODE_TUNING"] = NO_TUNING
torch.set_num_threads(1)  # a pool of threads would not survive a fork
gc.disable()
gc.collect = lambda *_: 0  # vLLM would walk the whole heap three times at each start
absent_gpu.pretend_to_have_an_h100()

# Once, and not in each fork
for name in ("entrypoints.llm", "v1.engine.core", "v1.worker.gpu.model_runner"):
    importlib.import_module(f"vllm.{name}")


def pytest_pyfunc_call(pyfuncitem):
    """Each test runs in a fork, as an engine changes its process for good."""
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    child = multiprocessing.get_context("fork").Process(target=pyfuncitem.obj, kwargs=arguments)
    child.start()
    child.join()
    assert not child.exitcode, "its traceback is in the captured stderr"
    return True


@pytest.fixture
def log(monkeypatch):
    """Gives our lines so far. vLLM would take any handler off the logger that they go to."""
    logger, handler = logging.Logger("ours"), logging.StreamHandler(io.StringIO())
    handler.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
    logger.addHandler(handler)
    monkeypatch.setattr(States, "log", logger)
    return handler.stream.getvalue
