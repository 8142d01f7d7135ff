"""Paged attention behind each of vLLM's backends, beside stock with that backend."""

import json
import math
import re

import pytest
import torch

from gdn_decode import tuning
from gdn_decode.attention import prefixes
from gdn_decode.attention.schedules import ONE, VARIANTS, Shape
from gdn_decode.launch import gpu_of
from gdn_patch.hosts.vllm.names import attention_rival
from support import engines
from support.driving import mtp
from support.engines import as_close_as, unasked
from support.scoring import make_model

pytestmark = engines.MARKS

SCENARIOS = ["small_and_large_batches", "arrivals", "prefix_hits", "long_prompts_in_chunks"]
SCENARIOS += ["agents"]
STOCK, ASKED = {"GDN_DECODE_DISABLE": "1"}, {"GDN_DECODE_ATTENTION": "1"}
TRITON = {"attention_backend": "TRITON_ATTN"}
FP8 = {"kv_cache_dtype": "fp8", "max_model_len": 1024}  # its blocks are twice as long
FP8 |= {"attention_config": {"flash_attn_version": 3}}  # 0.36 would take 4, a separate package
OPTIONS = {"flash": unasked(), "triton": TRITON, "drafts": mtp(), "fp8": FP8}
CUT_ALL = "mixed_attention.LEAST_KEYS = mixed_attention.LEAST_QUERIES = 17"
HOSTS_KERNELS = r"FlashAttnFwd|flash_fwd|unified_attention"


def table_that_gives_us(path, taken, most_requests):
    shape, gpu = Shape(4, 2, 256, torch.bfloat16), gpu_of(torch.device("cuda"))
    entries = {}
    for variant in (*VARIANTS, *prefixes.schedules.VARIANTS):
        wins = tuning.Ranges([(most_requests, variant in taken), (math.inf, False)])
        hosts = {attention_rival(n): tuning.Comparison("0.35.0", wins) for n in (2, 3)}
        entries[variant.key(shape, gpu)] = tuning.Entry(variant.schedules(shape, gpu), hosts)
    path.write_bytes(tuning.encode(entries))
    return {tuning.VARIABLE: str(path)}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    model = make_model(tmp_path_factory.mktemp("model"))
    jobs = {}
    for name, options in OPTIONS.items():
        jobs[name] = engines.Job(model, options, ASKED | {"GDN_DECODE_STRICT": "1"}, SCENARIOS)
        jobs[f"stock {name}"] = engines.Job(model, options, STOCK, SCENARIOS)
    jobs["tuned"] = jobs["flash"]._replace(
        variables=table_that_gives_us(folder / "tuning.json", [ONE], 4)
    )
    sharing = table_that_gives_us(folder / "sharing.json", prefixes.schedules.VARIANTS, 256)
    for name in ("flash", "drafts"):
        jobs[f"shared {name}"] = jobs[name]._replace(variables=sharing, setup=CUT_ALL)
    misplaced = "faults.decodes_without_their_context().start()"
    jobs["miscut"] = jobs["shared flash"]._replace(
        setup=f"{CUT_ALL}; {misplaced}", scenarios=["agents"]
    )
    stale = {"setup": "faults.groups_of_an_earlier_step().start()", "scenarios": ["agents"]}
    jobs["stale"] = jobs["shared flash"]._replace(**stale, options={"enforce_eager": True})
    jobs["spoilt"] = jobs["flash"]._replace(setup="attention._window = lambda _: 16")
    return engines.Reports(jobs, folder)


def kernels_of(report):
    names = json.dumps(report["kernels"])
    ours = set(re.findall(r"gdn_decode_attention_([a-z]+)_kernel", names))
    return ours | ({"host"} if re.search(HOSTS_KERNELS, names) else set())


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("name", [*OPTIONS, "tuned", "shared flash", "shared drafts"])
def test_tokens_are_as_close_to_fp32_as_stocks(reports, name, scenario):
    stock = f"stock {name.removeprefix('shared ').replace('tuned', 'flash')}"
    assert as_close_as(reports.errors(name, scenario), reports.errors(stock, scenario))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_that_comparison_notices_skipped_keys(reports, scenario):
    spoilt = reports.errors("spoilt", scenario)
    assert not as_close_as(spoilt, reports.errors("stock flash", scenario))


@pytest.mark.parametrize("name", OPTIONS)
def test_when_asked_it_takes_every_step(reports, name):
    report = reports(name)
    assert kernels_of(report) == {"prompts", "decode", "merge"}
    assert kernels_of(reports(f"stock {name}")) == {"host"}
    assert re.search("paged attention +on +takes all steps", report["log"])
    assert report["full_graphs"] and not report["attention_compiled"]


def test_unasked_it_takes_the_steps_that_the_table_gives_it(reports):
    report = reports("tuned")
    assert kernels_of(report) == {"decode", "merge", "host"}
    assert re.search("paged attention +on +takes the steps in which", report["log"])
    assert not report["attention_compiled"]


@pytest.mark.parametrize("name", ["shared flash", "shared drafts"])
def test_it_reads_shared_prefixes_once_in_the_graphs_that_the_table_gives_it(reports, name):
    report = reports(name)
    assert "gdn_decode_prefixes_attend_kernel" in report["kernels"]
    assert "reads shared prefixes once" in report["log"] and not report["attention_compiled"]


@pytest.mark.parametrize("fault", ["stale", "miscut"])
def test_that_comparison_notices_an_earlier_steps_groups_and_a_wrong_cut(reports, fault):
    spoilt, stock = (reports.errors(name, "agents") for name in (fault, "stock flash"))
    assert not as_close_as(spoilt, stock)
