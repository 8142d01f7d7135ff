"""Who takes which rows of a step. The kernels are their references."""

import os
from dataclasses import replace
from unittest import mock

import pytest
import torch

import gdn_decode
from gdn_decode import reference
from gdn_decode.tuning import always
from gdn_patch.server.core import decoding, prompts
from gdn_patch.server.core.rings import Rings
from gdn_patch.server.core.views import Drafts, Prompts, Rows, Step
from gdn_patch.server.states import STATES
from support.numerics import DEVICE, Layer, slots
from support.plain_layer import FACTS, PlainLayer, step_of

KERNELS = ("decode_step", "prefill_step", "deferred_step", "verify_tokens")
DECODES, MIXED = ([1, 1], [1, 2], [1, 1]), ([1, 1, 5, 1], [1, 2, 3, 4], [1, 1, 1, 0])


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    def spy(name):
        function = getattr(reference, name)
        return mock.Mock(side_effect=lambda *x, workspace=None, **named: function(*x, **named))

    spies = mock.Mock(**{name: spy(name) for name in KERNELS})
    for name in KERNELS:
        monkeypatch.setattr(gdn_decode, name, getattr(spies, name))
    for policy in (decoding, prompts):
        monkeypatch.setattr(policy, "ours_runs", lambda *_: always(True))
    return spies


@pytest.fixture
def layer():
    return PlainLayer()


@pytest.fixture
def takers(layer, kernels):
    """Of a step, after the plans are made. Its output must be that of the host alone."""

    def run(rows, is_first=False):
        if not is_first and not layer.handed_back:
            layer.run(step_of([1], [0], [1]), layer.activations(1))
        step, x, twin = step_of(*rows), layer.activations(sum(rows[0])), PlainLayer()
        twin.x = {name: t.clone() if torch.is_tensor(t) else t for name, t in layer.x.items()}
        twin.step = step
        twin.run_stock(Rows.ALL, exact := x._replace(out=x.out.clone()))
        kernels.reset_mock()
        before = len(layer.handed_back)
        layer.run(step, x)
        if not layer.skip_norm.called:
            torch.testing.assert_close(x.out, exact.out, rtol=0, atol=1e-5)
        ours = [name for name in KERNELS if getattr(kernels, name).called]
        return {*ours, *layer.handed_back[before:]}

    return run


def test_the_first_decode_step_compiles_both_sides_and_later_ones_are_fused(takers):
    assert takers(DECODES, is_first=True) == {"decode_step", "prefill_step", Rows.ALL}
    assert takers(DECODES) == {"decode_step"}


def test_the_norm_is_skipped_only_after_ours_has_run_it(layer, takers, kernels):
    layer.why_norm_stays, layer.in_a_graph = None, True
    assert takers(DECODES) == {Rows.ALL} and not layer.skip_norm.called
    layer.in_a_graph = False
    assert takers(DECODES) == {"decode_step"} and layer.skip_norm.call_count == 1
    assert "z" in kernels.decode_step.call_args.kwargs
    kernels.decode_step.side_effect = OSError("gone")
    assert Rows.ALL in takers(DECODES) and takers(DECODES) == {Rows.ALL}
    assert layer.skip_norm.call_count == 1 and len(STATES.warnings) == 1


def test_a_mixed_step_is_lean_and_a_failure_hands_back_only_what_is_left(takers, kernels):
    assert takers(MIXED) == {"prefill_step", "decode_step"}
    kernels.decode_step.side_effect = OSError("gone")
    assert takers(MIXED) == {"prefill_step", "decode_step", Rows.DECODES}
    assert takers(MIXED) == {Rows.ALL}


def test_the_hosts_replay_keeps_the_decoding_rows(layer, takers):
    layer.host_replays = True
    assert takers(DECODES) == {Rows.ALL} and takers(MIXED) == {"prefill_step", Rows.DECODES}
    assert layer.note_prefilled.call_args.args[0].tolist() == [3, 4]


def test_in_the_warm_up_the_host_takes_the_prompts_after_ours_ran_on_padding(takers, kernels):
    STATES.warming_up = True
    assert takers(MIXED) == {"prefill_step", Rows.ALL}
    call = kernels.prefill_step.call_args.kwargs
    assert call["indices"].tolist() == [-1, -1] and call["cu_seqlens"].tolist() == [2, 7, 8]


def test_rows_are_deferred_from_a_batch_size_on_whoever_takes_the_prompts(layer, takers):
    ages = torch.zeros(4, dtype=torch.int32, device=DEVICE)
    layer.core.rings = Rings(half_reads=False, fewest_rows=2, ages=ages)
    assert takers(([1], [1], [1])) == {"decode_step"}
    assert takers(MIXED) == {"prefill_step", "deferred_step"}
    layer.may_bypass.return_value = False
    assert takers(MIXED) == {Rows.PROMPTS, "deferred_step"}


@pytest.mark.parametrize(
    ("changes", "variables", "said", "rows"),
    [
        ({"activation": "relu"}, {}, "relu", DECODES),
        ({"decodes_packed": False}, {}, "packed decode", DECODES),
        ({}, {"VLLM_BATCH_INVARIANT": "1"}, "INVARIANT", DECODES),
        ({}, {"VLLM_BATCH_INVARIANT": "1"}, "INVARIANT", MIXED),
        ({"scales_beta": True}, {}, "another kind", MIXED),
        ({"chosen_prefill": "cutedsl"}, {}, "you chose the cutedsl backend", MIXED),
    ],
)
def test_a_layer_that_stays_the_hosts_says_why(
    layer, takers, caplog, changes, variables, said, rows
):
    layer.facts = replace(FACTS, **changes)
    os.environ.update(variables)
    assert takers(rows) == {Rows.ALL} and said in caplog.text and not STATES.warnings


def test_the_switch_overrides_a_backend_and_missing_figures(layer, takers, monkeypatch):
    layer.facts = replace(FACTS, chosen_prefill="flashinfer")
    os.environ["GDN_DECODE_LEAN_STEP"] = "1"
    monkeypatch.setattr(prompts, "ours_runs", lambda *_: always(False))
    assert "prefill_step" in takers(MIXED)


def test_drafts_and_prompts_in_any_order_get_their_own_outputs():
    def outputs(order, tokens, prompt_tokens):
        layer = PlainLayer(ring_length=8)
        layer.core.rings = Rings(half_reads=False, window=4)
        x = layer.activations(7).at(order := slots(*order).long())
        drafts = Drafts(slots(1, 2), slots(0, 3, 4), tokens, prompt_tokens)
        layer.run(Step(None, Prompts(1, 3, slots(3), slots(0, 3), slots(1) > 0), drafts), x)
        return x.out[order.argsort()]

    in_order = outputs(range(7), slice(4), slice(4, None))
    mixed = outputs([0, 1, 2, 4, 5, 6, 3], slots(0, 1, 2, 6), slots(3, 4, 5))
    assert in_order.isfinite().all() and torch.equal(in_order, mixed)


def test_without_rings_drafts_are_the_hosts_and_with_them_plain_decodes_are_refused(layer):
    layer.run(Step(drafts=Drafts(slots(1), slots(0, 2))), layer.activations(2))
    assert layer.handed_back == [Rows.ALL]
    layer.core.rings = Rings(half_reads=False, window=4)
    with pytest.raises(RuntimeError, match="cannot read gdn-decode's rings"):
        layer.run(step_of(*DECODES), layer.activations(2))


@pytest.mark.parametrize(
    ("hidden", "HV", "rows", "tokens", "keeps"),
    [
        (2560, 32, 8, 8192, True),
        (2560, 32, 800, 8000, False),
        (2560, 32, 8, 4096, False),
        (2560, 32, 2, 8192, False),
        (2560, 32, 1, 7000, False),
        (2560, 32, 1, 14 * 576, True),  # what fits into 8,192 beside other users' tokens
        (2560, 32, 1, 8192, True),
        (5120, 16, 1, 8192, True),
        (5120, 48, 2, 4096, True),
        (5120, 48, 1, 8192, False),
        (1024, 16, 8, 16384, False),
    ],
)
def test_flashinfer_keeps_only_steps_of_long_prompts(hidden, HV, rows, tokens, keeps):
    step = Prompts(rows, tokens, *[None] * 3)
    for backend, expected in (("flashinfer", keeps), ("triton", False)):
        facts = replace(FACTS, shape=Layer(16, HV).shape, hidden_size=hidden, prefill=backend)
        assert prompts.host_is_faster(facts, step, others_wait=True) == expected


@pytest.mark.parametrize(("HV", "rows", "keeps"), [(32, 1, False), (16, 1, True), (32, 8, True)])
def test_without_other_users_flashinfer_keeps_only_what_it_runs_faster(HV, rows, keeps):
    facts = replace(FACTS, shape=Layer(16, HV).shape, hidden_size=5120, prefill="flashinfer")
    step = Prompts(rows, 8192, *[None] * 3)
    assert prompts.host_is_faster(facts, step, others_wait=False) == keeps
