"""An engine that reuses its steps' tables gives the very bits of one that builds them anew."""

import pytest

from support import engines
from support.driving import mtp
from support.engines import REPLAY, UNCACHED
from support.scoring import make_model

pytestmark = engines.MARKS

SCENARIOS = ["steady_decoding", "arrivals", "hits_on_a_snapshot", "preemption", "streaming_input"]
ANEW = "step_reuse._why_not = lambda *_: 'it is the control'"
STALE = "step_reuse._OF_THE_RUNNER['prepare_attn'] = step_reuse._renewed_by(lambda _, x, *__: x)"
ENGINES = {
    "our attention, deferred": (REPLAY, {"GDN_DECODE_ATTENTION": "1"}),
    "the host's attention, uncached": (UNCACHED, {"GDN_DECODE_ATTENTION": "0"}),
    "our attention, drafts on rings": (mtp() | REPLAY, {"GDN_DECODE_ATTENTION": "1"}),
    "the host's attention, drafts": (
        mtp() | {"use_replayssm": False},
        {"GDN_DECODE_ATTENTION": "0"},
    ),
}
FIRST = next(iter(ENGINES))


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    model, jobs = make_model(tmp_path_factory.mktemp("model")), {}
    for name, (options, variables) in ENGINES.items():
        jobs[name] = engines.Job(model, options, variables, SCENARIOS)
        jobs[f"{name}, anew"] = jobs[name]._replace(setup=ANEW)
    jobs["spoilt"] = jobs[FIRST]._replace(setup=STALE, scenarios=SCENARIOS[:1])
    return engines.Reports(jobs, tmp_path_factory.mktemp("engines"))


def answers(reports, name, scenario):
    return reports(name)["scenarios"][scenario]["requests"]


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("name", ENGINES)
def test_tokens_and_their_probabilities_are_the_same(reports, name, scenario):
    assert answers(reports, name, scenario) == answers(reports, f"{name}, anew", scenario)


@pytest.mark.parametrize("name", ENGINES)
def test_most_steps_of_steady_decoding_are_repeats(reports, name):
    ours, anew = (reports(n)["scenarios"][SCENARIOS[0]]["count"] for n in (name, f"{name}, anew"))
    assert ours > (30 if "drafts" in name else 200) and not anew  # for 290 tokens


def test_that_comparison_notices_a_table_that_should_have_moved_on(reports):
    assert answers(reports, "spoilt", SCENARIOS[0]) != answers(reports, FIRST, SCENARIOS[0])
