import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gdn_patch.features import ATTENTION, Tier
from gdn_patch.server import graphs
from gdn_patch.server.checks import Checks
from gdn_patch.server.checks.comparison import (
    InconclusiveError,
    MismatchError,
    require_alike,
    sketch,
)
from gdn_patch.server.states import STATES


def compare(ours, stock):
    require_alike({"x": sketch(ours)}, {"x": sketch(stock)})


@given(st.integers(1, 40), st.integers(8, 70), st.integers(0, 1000))
def test_rounding_passes_and_a_fault_in_any_one_row_does_not(rows, size, seed):
    exact = torch.randn(rows, 2, size, size, generator=torch.Generator().manual_seed(seed)).double()
    compare(exact.bfloat16(), exact)
    for fault in (lambda x: x.mT, lambda x: 1.2 * x, torch.zeros_like, lambda x: x * torch.nan):
        spoilt = exact.clone()
        spoilt[seed % rows] = fault(exact[seed % rows])
        with pytest.raises(MismatchError):
            compare(spoilt, exact)


@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf])
def test_a_result_that_shows_nothing_is_no_pass(value):
    with pytest.raises(InconclusiveError):
        compare(*torch.full((2, 3, 128), value))


@pytest.fixture
def allows(monkeypatch):
    monkeypatch.setattr(STATES, "unreviewed", {ATTENTION.name: Tier.CHECKED})
    checks = Checks()

    def allows(kind, outcome=None, captured=False):
        def compare():
            allows.compared.append(kind)
            if outcome:
                raise outcome

        monkeypatch.setattr(graphs, "in_capture", lambda _: captured)
        return checks.allows(ATTENTION, kind, torch.zeros(1), compare)

    allows.compared = []
    return allows


def test_nothing_is_compared_or_taken_on_once_a_graph_holds_the_feature(allows):
    assert not allows("a", captured=True)
    assert allows("a") and allows("a") and allows("a", captured=True)
    assert not allows("b") and allows.compared == ["a"]


def test_an_inconclusive_kind_is_tried_only_a_few_times(allows):
    assert not any(allows("a", InconclusiveError) for _ in range(9))
    assert len(allows.compared) == 3 and allows("b")


@pytest.mark.parametrize("outcome", [MismatchError, RuntimeError])
def test_a_mismatch_withdraws_the_kinds_that_had_matched_too(allows, outcome):
    assert allows("a") and not allows("b", outcome) and not allows("a")
    assert len(STATES.warnings) == 1 and not STATES.has(ATTENTION)
