"""Our projections in an engine with a dense Qwen3.5 and a compiled Qwen3-Next, beside stock."""

import re

import pytest

from support import engines, fp8_checkpoint
from support.driving import mtp
from support.engines import as_close_as
from support.scoring import make_model

pytestmark = engines.MARKS

SCENARIOS = ["small_and_large_batches", "arrivals"]
STOCK = {"GDN_DECODE_DISABLE": "1"}
ASKED = {"GDN_DECODE_PROJECTIONS": "1", "GDN_DECODE_STRICT": "1"}
ENGINES = ["bf16", "fp8", "bf16 with drafts", "fp8 with drafts", "next", "next with drafts"]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    drawn = make_model(tmp_path_factory.mktemp("drawn"), embeddings=0.7)
    bf16, fp8 = fp8_checkpoint.from_dense(drawn, tmp_path_factory.mktemp("models"))
    mixture = make_model(tmp_path_factory.mktemp("next"), qwen3_next=True, embeddings=0.7)
    models, jobs = {"bf16": (bf16, bf16), "fp8": (fp8, bf16), "next": (mixture, mixture)}, {}
    for name in ENGINES:
        (model, exact), options = models[name.split()[0]], mtp() if "drafts" in name else {}
        jobs[name] = engines.Job(model, options, ASKED, SCENARIOS, unquantised=exact)
        jobs[f"stock {name}"] = jobs[name]._replace(variables=STOCK)
    jobs["bf16"] = jobs["bf16"]._replace(scenarios=[*SCENARIOS, "reloaded_weights"])
    return engines.Reports(jobs, tmp_path_factory.mktemp("engines"))


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("name", ENGINES)
def test_tokens_are_as_close_to_fp32_as_stocks(reports, name, scenario):
    assert as_close_as(reports.errors(name, scenario), reports.errors(f"stock {name}", scenario))


def test_they_follow_a_reload_of_the_weights(reports):
    stock = reports.errors("stock bf16", SCENARIOS[0])
    assert as_close_as(reports.errors("bf16", "reloaded_weights"), stock)


@pytest.mark.parametrize("name", ENGINES)
def test_they_take_small_steps_and_compile_nothing_while_serving(reports, name):
    report = reports(name)
    assert "gdn_decode_linear_kernel" in report["kernels"]
    # Without drafts, Qwen3-Next has no full graph of over 16 tokens here.
    assert name == "next" or "gdn_decode_batched_product_kernel" in report["kernels"]
    assert "gdn_decode_linear_kernel" not in reports(f"stock {name}")["kernels"]
    assert re.search("projections +on +they take steps of up to 64 tokens", report["log"])
    assert report["full_graphs"] and not report["linear_compiled"]
    assert not report["compiled_while_serving"]
    assert not re.findall("WARNING.*gdn-decode.*", report["log"])
