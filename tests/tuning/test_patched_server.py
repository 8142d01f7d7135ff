"""What a patched server does with a table."""

import logging
import math
from types import ModuleType

import pytest
import torch

from gdn_decode import tuning
from gdn_decode.delta_rule.schedule import Schedule
from gdn_decode.schedule import H100, INTERPRETER, Gpu
from gdn_decode.tuning import always
from gdn_patch.hosts.vllm.names import PACKED
from gdn_patch.measure.delta_rule.layer import Layer
from gdn_patch.server import packed, routing
from gdn_patch.tune import store
from support.numerics import DEVICE, Inputs
from support.plain_layer import as_patched
from support.stubs import as_vllms
from support.tables import table

SIZES = (1, 2, 16, 16)  # as in worker.py
ONE_ROW = ((2, True), (math.inf, False))


def write(path, **ours_runs):
    schedule = Schedule(16, 1, 4)
    path.write_bytes(tuning.encode(table(INTERPRETER.name, SIZES, schedule, **ours_runs)))
    return {tuning.VARIABLE: str(path)}


@pytest.mark.download
def test_the_host_keeps_every_kernel_that_it_won(env, path):
    stock = env.serve("every path")
    env.cli("apply")
    lost = dict.fromkeys(("packed", "step", "tokens"), always(False))
    served = env.serve("every path", **write(path, **lost))
    assert (served["kernels"], served["values"]) == (stock["kernels"], stock["values"])


@pytest.mark.download
def test_a_damaged_table_is_one_warning(env, path):
    env.cli("apply")
    path.write_text("{")
    served = env.serve("every path", GDN_DECODE_TUNING=str(path))
    assert served["ours"] and sum("default schedules" in line for line in served["log"]) == 1


@pytest.fixture
def fresh(path, caplog):
    caplog.set_level(logging.INFO)
    with as_patched("0.36.0"):
        yield


def routed(stock):
    setattr(fla := ModuleType("fla"), PACKED, stock)
    packed.install(fla)
    return getattr(fla, PACKED)


@pytest.mark.parametrize(("invariant", "stock_rows"), [("0", [1, 2]), ("1", [1, 2, 1])])
def test_batch_invariance_gets_one_kernel_for_all_batches(
    fresh, monkeypatch, invariant, stock_rows
):
    gpu = routing.kernels.launch.gpu_of(torch.device(DEVICE))
    store.save(table(gpu.name, SIZES, packed=ONE_ROW))
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", invariant)
    seen = []
    function = routed(as_vllms(PACKED, lambda **x: seen.append(len(x["a"]))))
    for batch in (1, 2, 1):
        function(**Inputs(Layer(*SIZES), DEVICE).packed(batch))
    assert seen == stock_rows


@pytest.mark.parametrize(("more", "named"), [((16,), {}), ((), {"block_v": 16})])
def test_arguments_that_only_the_host_knows_go_to_the_host(fresh, more, named):
    function = routed(lambda *_, **__: "stock")
    assert function(*[None] * 10, *more, **named) == "stock"


def test_a_host_that_traces_the_call_gets_its_own_kernel_in_one_graph(fresh):
    function = routed(lambda **x: x["out"].fill_(7))
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert compiled(**Inputs(Layer(*SIZES), DEVICE).packed(2)).eq(7).all()


@pytest.mark.parametrize(
    ("name", "said"),
    [("NVIDIA H20", "Run its `tune`"), (H100, "its own defaults"), ("tuned", "tuning.json")],
)
def test_the_log_says_whose_schedules_run(fresh, monkeypatch, caplog, name, said):
    store.save(table("tuned", (16, 32, 128, 128)))
    monkeypatch.setattr(routing.kernels.launch, "gpu_of", lambda _: Gpu("cuda", 90, 32, name))
    for kernel in ("packed", "tokens"):
        routing.ours_runs(tuning.VARIANTS[kernel], Layer().shape, torch.device("cuda"))
    (line,) = caplog.messages
    assert said in line and name in line
