"""Our experts in an engine with the layers of Qwen3.5-35B-A3B, beside stock."""

import json
import re

import pytest

from support import engines
from support.engines import as_close_as
from support.moe_model import make_models

pytestmark = engines.MARKS

SCENARIOS = ["small_and_large_batches", "arrivals"]
STOCK, ASKED = {"GDN_DECODE_DISABLE": "1"}, {"GDN_DECODE_MOE": "1", "GDN_DECODE_STRICT": "1"}
OPTIONS = {"num_gpu_blocks_override": None, "kv_cache_memory_bytes": 1 << 30}
WEIGHTS = ["bf16", "fp8"]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    models = dict(zip(WEIGHTS, make_models(tmp_path_factory.mktemp("models")), strict=True))
    jobs = {}
    for name, model in models.items():
        jobs[name] = engines.Job(model, OPTIONS, ASKED, SCENARIOS, unquantised=models["bf16"])
        jobs[f"stock {name}"] = jobs[name]._replace(variables=STOCK)
    jobs["projected"] = jobs["bf16"]._replace(variables=ASKED | {"GDN_DECODE_PROJECTIONS": "1"})
    jobs["spoilt"] = jobs["fp8"]._replace(setup="expert_layer._ORDERS['TRITON'] = 'swapped'")
    return engines.Reports(jobs, folder)


def our_kernels(report):
    return set(re.findall(r"gdn_decode_moe_([a-z]+)_kernel", json.dumps(report["kernels"])))


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("name", WEIGHTS)
def test_tokens_are_as_close_to_fp32_as_stocks(reports, name, scenario):
    assert as_close_as(reports.errors(name, scenario), reports.errors(f"stock {name}", scenario))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_that_comparison_notices_a_misread_layout(reports, scenario):
    spoilt = reports.errors("spoilt", scenario)
    assert not as_close_as(spoilt, reports.errors("stock fp8", scenario))


@pytest.mark.parametrize("name", WEIGHTS)
def test_it_takes_small_steps_and_compiles_nothing_while_serving(reports, name):
    report = reports(name)
    assert our_kernels(report) == {"router", "up", "down"}
    assert not our_kernels(reports(f"stock {name}"))
    assert re.search("experts +on +takes steps of up to 16 tokens", report["log"])
    assert report["full_graphs"] and not report["moe_compiled"]


def test_our_projections_serve_beside_them(reports):
    assert "gdn_decode_linear_kernel" in reports("projected")["kernels"]
    for scenario in SCENARIOS:
        assert as_close_as(*(reports.errors(x, scenario) for x in ("projected", "stock bf16")))
