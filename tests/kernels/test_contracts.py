"""What holds for every variant of every operation. docs/kernels.md states it."""

import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch
import triton

from gdn_decode import attention, deferred, moe
from gdn_decode.attention import prefixes
from gdn_decode.linear import batched
from gdn_patch.measure.accuracy import error_limit
from gdn_patch.measure.record import Rows
from support.envs import environ_without_interpreter
from support.numerics import DEVICE, ON_GPU, cloned, same_bits, shifted
from support.records import VARIANTS

NAN = float("nan")


class Case:
    def __init__(self, name):
        self.record, self.variant = VARIANTS[name]
        self.run, self.rows = self.record.function, self.record.rows
        self.layer = (self.record.layers.real if ON_GPU else self.record.layers.small)[0]

    def arguments(self, batch):
        return self.record.arguments(self.variant, self.layer, batch, DEVICE)

    def everything(self, x, function=None):
        """What a call returns, and all its tensors afterwards."""
        results = self.record.results(x, (function or self.run)(**x))
        return [t for t in (*results, *self.record.as_numbers(x).values()) if torch.is_tensor(t)]

    def spoil(self, rows, x):
        for name in self.rows.names:
            if x[name] is not None and x[name].is_floating_point():
                self.rows.select(rows, x, x[name]).fill_(NAN)


@pytest.fixture(params=VARIANTS)
def case(request):
    return Case(request.param)


@pytest.fixture(params=[name for name, (record, _) in VARIANTS.items() if record.slots])
def pooled(request):
    return Case(request.param)


def assert_same(these, those):
    assert all(same_bits(x, y) for x, y in zip(these, those, strict=True))


def assert_alike(these, those, case):
    """Each row or slot has the same bits, or differs by no more than each one's rounding."""
    extra = case.record.product_error(case.layer) + 1e-5
    for this, that in zip(these, those, strict=True):
        for x, y in zip(this, that, strict=True):
            if not same_bits(x, y):
                error = (x.double() - y.double()).norm() / y.double().norm()
                assert error <= 2 * error_limit(x.dtype) + extra


def spaced(tensor, stride, offset=0):
    """A copy with this stride along its first axis. Memory that is never touched costs none."""
    flat = tensor.new_empty(offset + stride * (len(tensor) - 1) + tensor[0].numel())
    strides = stride, *tensor.new_empty(tensor.shape[1:]).stride()
    return flat.as_strided(tensor.shape, strides, offset).copy_(tensor)


def test_odd_sizes_are_as_close_to_float64_as_check_asks(case):
    layer = case.record.layers.odd
    layer = layer if case.record.applies(case.variant, layer) else case.layer
    assert case.record.check(case.variant, layer, 2, 2, DEVICE).passed


@pytest.mark.parametrize("below", [True, False], ids=["below", "past the pool"])
def test_padded_rows_give_zero_and_touch_nothing(pooled, below):
    record, x = pooled.record, pooled.arguments(4)
    slots = x[record.slots]
    unused = torch.cat([slots[1::2].flatten(), slots.new_zeros(1)])
    slots[1], slots[3] = (0, -1) if below else (len(x[record.pools[0]]), 2**31 - 1)
    for row in (1, 3):
        pooled.spoil(slice(row, row + 1), x)
    for name in record.pools:
        x[name][0] = NAN
    before = cloned(x)
    found = pooled.everything(x)
    assert not pooled.rows.select(slice(1, 2), x, found[0]).any()
    assert not pooled.rows.select(slice(3, 4), x, found[0]).any()
    assert all(same_bits(x[name][unused], before[name][unused]) for name in record.pools)
    assert_alike(found, pooled.everything(before, record.reference), pooled)


def test_a_kernel_that_does_not_build_has_written_nothing(case, monkeypatch):
    """The server's fallback rests on this, also for an operation of several kernels."""
    for launcher, kernel in ((each, k) for each in case.record.launchers for k in each.kernels):
        if DEVICE == "cpu" and kernel is deferred.launcher.kernel:
            continue  # the interpreter builds nothing ahead, so the conv would have run
        several = attention.launcher, prefixes.launcher, moe.launcher, batched.launcher
        if DEVICE == "cpu" and launcher in several:
            continue  # likewise
        x = case.arguments(2)
        before = cloned(x)
        with monkeypatch.context() as patch, pytest.raises(OSError, match="no compiler"):
            patch.setattr(launcher, "_ready", {})
            patch.setattr(kernel, "run", Mock(side_effect=OSError("no compiler")))
            case.run(**x)
        assert all(same_bits(t, before[name]) for name, t in x.items() if torch.is_tensor(t))


def test_an_empty_batch_changes_nothing(case):
    x = case.rows.first(0, case.arguments(2))
    before = cloned(x)
    assert not case.record.results(x, case.run(**x)).output.numel()
    assert all(same_bits(x[name], before[name]) for name in case.record.pools)


def test_views_of_any_stride_and_alignment_are_used_in_place(case):
    x = case.arguments(3)
    views = {name: shifted(t) if torch.is_tensor(t) else t for name, t in x.items()}
    for name in (*case.rows.names, *case.record.pools):
        if x[name] is not None:
            views[name] = spaced(x[name], x[name][0].numel() + 3, offset=1)
    expected = case.everything(x)  # first: its aligned kernel must not be taken for the views
    assert_alike(case.everything(views), expected, case)


@pytest.mark.xdist_group("tens of gigabytes")
def test_offsets_past_32_bits(case):
    x = case.arguments(3)
    largest = max(case.rows.names, key=lambda name: 0 if x[name] is None else x[name].numel())
    near, far = cloned(x), cloned(x)
    for name in case.record.pools or [largest]:
        near[name] = near[name].contiguous()
        far[name] = spaced(x[name], (2**31 // (len(x[name]) - 1) // 16 + 1) * 16)
    assert_same(case.everything(near), case.everything(far))
    del far
    torch.cuda.empty_cache()


@pytest.mark.parametrize("aligned", [True, False] if ON_GPU else [True])
def test_a_rows_bits_do_not_depend_on_its_batch(case, aligned):
    record, first, found = case.record, slice(1), []
    batches = [min(n, record.most_rows) for n in ((1, 2, 3, 33, 257) if ON_GPU else (1, 3))]
    if record.invariant_from is None:
        pytest.skip("it promises no such thing")
    if record.invariant_from > 1:
        batches = (record.invariant_from, record.most_rows)
    for batch in batches:
        x = case.arguments(batches[-1])
        x |= {name: shifted(t) for name, t in x.items() if torch.is_tensor(t) and not aligned}
        case.spoil(slice(1, None), x)
        x = case.rows.first(batch, x)
        torch.zeros(1, device=DEVICE)  # so that the kernel just before ours writes no state
        output, state = record.results(x, case.run(**x))
        found.append([case.rows.select(first, x, output)])
        found[-1] += [x[name][x[record.slots][first]] for name in record.pools]
        found[-1] += [] if record.pools or state is None else [state[first]]
        assert found[-1][0].isfinite().all()
        assert_same(found[0], found[-1])


def test_torch_compile_makes_one_graph_and_updates_in_place(case):
    compiled = torch.compile(
        case.run, fullgraph=True, backend="inductor" if ON_GPU else "aot_eager"
    )
    # The second batch size makes it trace again, with symbolic shapes.
    for batch in (2, 3) if case.variant is case.record.variants[0] else (2,):
        found = case.everything(case.arguments(batch), compiled)
        assert_same(found, case.everything(case.arguments(batch)))


def test_cpu_tensors_run_the_reference_without_the_interpreter():
    program = """
import torch
from support.numerics import same_bits
from support.records import VARIANTS

for name, (record, variant) in VARIANTS.items():
    found = []
    for function in (record.function, record.reference):
        x = record.arguments(variant, record.layers.small[0], 3, "cpu")
        x |= {"first_slot": 2} if record.slots else {}
        found.append([*record.results(x, function(**x)), *x.values()])
    assert all(same_bits(*pair) for pair in zip(*found) if torch.is_tensor(pair[0])), name
"""
    subprocess.run([sys.executable, "-c", program], env=environ_without_interpreter(), check=True)


@pytest.mark.gpu
def test_a_replayed_graph_follows_new_inputs_slots_and_padding(case):
    record, x = case.record, case.arguments(4)
    case.run(**case.arguments(4))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = case.everything(x)
    x[case.rows.names[0]].mul_(-0.5)
    if record.slots:
        x[record.slots].copy_(x[record.slots].roll(1, 0))[1] = 0
    eager = cloned(x)
    graph.replay()
    assert_same(captured, case.everything(eager))


@pytest.mark.gpu
@pytest.mark.parametrize("layer", [0, -1])
def test_after_one_call_no_batch_compiles_synchronises_or_allocates(case, layer, monkeypatch):
    if case.record.applies(case.variant, layer := case.record.layers.real[layer]):
        case.layer = layer
    x = case.arguments(most := min(512, case.record.most_rows))
    given = [t.data_ptr() for t in x.values() if torch.is_tensor(t)]
    returned = case.run(**case.rows.first(2, x))
    returned = returned if isinstance(returned, tuple) else [returned]
    new_tensors = sum(t.data_ptr() not in given for t in returned) + case.record.allocations
    calls = [case.rows.first(batch, x) for batch in range(1, most + 1)]
    if type(case.rows) is Rows:  # the last rows have other alignments
        tensors = [name for name in case.rows.names if x[name] is not None]
        calls += [x | {name: x[name][start:] for name in tensors} for start in range(1, 9)]
    if case.record.slots:  # as a column of a block table
        calls.append(x | {case.record.slots: spaced(x[case.record.slots], 7)})

    compiles = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **hook: compiles.append(hook)
    )
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for call in calls:
            case.run(**call)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not compiles
    allocated = torch.cuda.memory_stats()["allocation.all.allocated"] - before
    assert allocated == new_tensors * len(calls)
