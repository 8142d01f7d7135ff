"""An engine whose calibration meets a wrong kernel, a crash, a hang and a slow kernel."""

import re

import pytest

from gdn_decode import tuning
from support import engines
from support.scoring import make_model

pytestmark = engines.MARKS

FAULTS = {"packed": "slow", "step": "wrong", "prefill": "hang", "tokens": "crash"}
SET_UP = f"""
supervisor._START = planted.in_children("from support import planted; planted.plant({FAULTS})")
calibration._seconds = lambda _: 300  # so that it reaches them all, on any machine
"""


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    model, folder = make_model(tmp_path_factory.mktemp("model")), tmp_path_factory.mktemp("engines")
    (table := folder / "tuning.json").write_bytes(tuning.encode({}))
    variables = {"GDN_DECODE_CALIBRATE": "1", tuning.VARIABLE: str(table)}
    stock = engines.Job(model, {}, {"GDN_DECODE_DISABLE": "1"}, ["arrivals"])
    ours = stock._replace(variables=variables, setup=SET_UP)
    return engines.Reports({"stock": stock, "ours": ours}, folder)


def test_each_fault_costs_its_kernel_and_the_engine_is_right(reports):
    report = reports("ours")
    for said in ("prefill: hung", "step: failed its check", "tokens, single: crashed"):
        assert said in report["log"]
    assert not re.findall("gdn_decode_(packed|step|tokens|prefill)", str(report["kernels"]))
    assert engines.as_close_as(*(reports.errors(x, "arrivals") for x in ("ours", "stock")))
