"""What tests/engine stands on. Otherwise only a GPU would show that it has fallen behind."""

import copy
import inspect
import json
import os
from unittest import mock

import pytest

from support import engine_scenarios, faults, tiny

pytestmark = pytest.mark.skipif(tiny.RELEASE != "0.36", reason="one release shows it")


def test_an_engine_reports_what_it_ran(tmp_path):
    def short(driver):
        driver.add(driver.prompt(5), 2)
        driver.run()

    os.environ["GDN_DECODE_CALIBRATE"] = "0"
    options, result = copy.deepcopy(tiny.OPTIONS), tmp_path / "report.json"
    job = {"model": tiny.MODEL, "options": options, "scenarios": ["arrivals"], "setup": ""}
    with (
        mock.patch.object(engine_scenarios.scenarios, "arrivals", short),
        mock.patch("torch.profiler.profile"),
    ):
        engine_scenarios.main(job, result)
    (request,) = json.loads(result.read_text())["scenarios"]["arrivals"]["requests"]
    assert len(request["tokens"]) == 2


def test_every_fault_can_be_planted():
    for _, make in inspect.getmembers(faults, inspect.isfunction):
        fault = make()
        stock = getattr(fault.getter(), fault.attribute)
        with fault as planted:
            assert planted is not stock
