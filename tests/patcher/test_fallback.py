"""The server goes on when a kernel of ours fails, and another plugin's code keeps running."""

import pytest
import torch

import gdn_decode
from gdn_decode.delta_rule.schedule import Schedule
from gdn_patch.features import PACKED_DECODE
from gdn_patch.hosts.vllm import names
from gdn_patch.measure.delta_rule.layer import Layer
from gdn_patch.server import fallback
from support.envs import our_path
from support.numerics import Inputs, cloned, same_bits
from support.plain_layer import as_patched

pytestmark = pytest.mark.download

FAIL = """
from triton.runtime.interpreter import InterpretedFunction
run, tries = InterpretedFunction.run, []
def failing(self, *arguments, **options):
    if self.fn.__name__.startswith({prefix!r}):
        tries.append(self.fn.__name__)
        if tries[{spared}:].count(tries[-1]) > 1:
            raise SystemExit("a kernel that failed was tried again")
        if len(tries) > {spared}:
            raise {error}(tries[-1])
    return run(self, *arguments, **options)
InterpretedFunction.run = failing
"""
# Theirs scales what it is given, so that a call which passes it by shows in the values.
PLUGIN = """
import functools
owner = {owner}
wrapped = getattr(owner, {name!r})
@functools.wraps(wrapped)
def theirs(*arguments, **named):
    next(x for x in (*named.values(), *arguments) if getattr(x, "ndim", 0) > 1).mul_(2)
    return wrapped(*arguments, **named)
setattr(owner, {name!r}, theirs)
"""


def warnings(served):
    return [line for line in served["log"] if line.startswith("WARNING")]


@pytest.mark.parametrize(
    ("prefix", "spared", "error"),
    [("gdn_", 0, "RuntimeError"), ("gdn_", 2, "MemoryError"), ("gdn_decode_tokens", 0, "OSError")],
    ids=["all", "all, while serving", "one"],
)
def test_failed_launches_cost_one_warning(env, prefix, spared, error):
    stock = env.serve("every path")
    env.cli("apply")
    served = env.serve("every path", then=FAIL.format(prefix=prefix, spared=spared, error=error))
    (line,) = warnings(served)
    assert error in line and served["values"] == pytest.approx(stock["values"], abs=1e-5)
    if (prefix, spared) == ("gdn_", 0):
        assert (served["kernels"], served["values"]) == (stock["kernels"], stock["values"])
    assert served["kernels"].count("gdn_decode_step_kernel") == (
        2 if "tokens" in prefix else spared // 2
    )


@pytest.mark.parametrize("name", [names.CONV, names.PACKED, names.TOKENS, names.DECODE, names.CORE])
def test_another_plugins_function_runs_whichever_came_first(env, name):
    is_method = name in (names.DECODE, names.CORE)
    code = PLUGIN.format(owner="layer" + ".QwenGatedDeltaNetAttention" * is_method, name=name)
    again = "import gdn_patch; gdn_patch.patch()"
    theirs = env.serve("every path", then=code)["values"]
    assert theirs != pytest.approx(env.serve("every path")["values"], abs=1e-5)
    for order in ({"first": code}, {"then": code + again}):
        served = env.serve("layer first", "patch", "every path", PYTHONPATH=our_path(), **order)
        assert served["ours"] and served["values"] == pytest.approx(theirs, abs=1e-5)
        assert any(f"replaced {name}" in line for line in warnings(served))


def test_another_plugins_triton_kernel_is_not_bypassed(env):
    env.cli("apply")
    code = f"""
import sys, types
home = sys.modules[{env.row.modules["fla"]!r}]
kernel = home.{names.PACKED}_kernel
kernel.fn = types.FunctionType(kernel.fn.__code__, vars(home) | dict(__name__="theirs"))
kernel.run = lambda *_, **__: launched.append("theirs")
"""
    served = env.serve(then=code)
    assert served["kernels"][1:] == ["theirs"] and f"replaced {names.PACKED}" in warnings(served)[0]


@pytest.mark.gpu
def test_a_schedule_that_outgrows_shared_memory_leaves_the_call_to_the_host(caplog, monkeypatch):
    monkeypatch.setattr("triton.compiler.compiler.max_shared_mem", lambda _: 99 << 10)  # an RTX's
    x = Inputs(Layer(1, 1, 256, 256), "cuda").replay(2)
    before, ours = cloned(x), gdn_decode.fused_recurrent_gated_delta_rule_replayssm
    with gdn_decode.replay.launcher.held_to(Schedule(256, 1, 8)), as_patched("0.36.0"):
        assert [fallback.attempt(PACKED_DECODE, ours, **x) for _ in range(2)] == [None, None]
    (record,) = caplog.records
    assert "shared memory" in record.message
    assert all(same_bits(t, before[name]) for name, t in x.items() if torch.is_tensor(t))
