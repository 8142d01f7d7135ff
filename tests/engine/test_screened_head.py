"""The screened head in an engine, beside vLLM's own sampler."""

import re

import pytest

from support import engines, fp8_checkpoint
from support.driving import mtp
from support.engines import UNCOMPILED
from support.scoring import make_model

pytestmark = engines.MARKS

ASKED = {"GDN_DECODE_HEAD": "1", "GDN_DECODE_STRICT": "1"}
BESIDE_STOCK = ["beside_stocks_sampler", "after_an_unannounced_change", "after_a_reload"]
DRAWS = ["draws_from_one_state", "draws_that_are_too_cold"]
MADE_UP = mtp(rejection_sample_method="synthetic", synthetic_acceptance_length=3)
OURS = ["tied", "drafts", "fp8, made-up acceptance", "next"]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    def model(**changes):
        return make_model(tmp_path_factory.mktemp("model"), vocab_size=4096, **changes)

    untied, tied = model(embeddings=0.7), model(embeddings=0.09, tie_word_embeddings=True)
    _, fp8 = fp8_checkpoint.from_dense(untied, tmp_path_factory.mktemp("models"))
    jobs = {
        "tied": engines.Job(tied, {}, ASKED, DRAWS + BESIDE_STOCK),
        "drafts": engines.Job(untied, mtp(), ASKED, ["greedy_answers", *DRAWS, *BESIDE_STOCK]),
        "stock's drafts": engines.Job(untied, mtp(), {"GDN_DECODE_HEAD": "0"}, ["greedy_answers"]),
        "fp8, made-up acceptance": engines.Job(fp8, MADE_UP, ASKED, BESIDE_STOCK[:1]),
        "next": engines.Job(model(qwen3_next=True), mtp(1) | UNCOMPILED, ASKED, BESIDE_STOCK[:1]),
    }
    return engines.Reports(jobs, tmp_path_factory.mktemp("engines"))


def result(reports, name, scenario):
    print(found := reports(name)["scenarios"][scenario]["count"])
    return found


@pytest.mark.parametrize("name", OURS)
def test_a_seed_gives_stocks_token_but_for_near_ties(reports, name):
    for scenario in {*BESIDE_STOCK} & {*reports.jobs[name].scenarios}:
        same, count = result(reports, name, scenario)
        assert count > 100 and same >= 0.99 * count, scenario


@pytest.mark.parametrize("name", OURS[:2])
def test_draws_have_the_exact_distribution_and_a_wrong_temperature_shows(reports, name):
    (chance, count), (too_cold, _) = (result(reports, name, scenario) for scenario in DRAWS)
    assert count > 6000 and too_cold < 1e-6 and chance > 1e-3


def test_its_drafts_stand_as_often_as_stocks(reports):
    ours, stock = (result(reports, name, "greedy_answers") for name in ("drafts", "stock's drafts"))
    assert "and picks drafts" in reports("drafts")["log"]
    assert ours >= 0.95 * stock > 1.5


@pytest.mark.parametrize("name", OURS)
def test_it_compiles_nothing_while_serving(reports, name):
    report = reports(name)
    assert re.search("screened head +on +it samples steps of up to 32 tokens", report["log"])
    assert not report["head_compiled"]
    assert not re.findall("during inference.*gdn_.*|WARNING.*gdn-decode.*", report["log"])
