"""The real sources of one release for each row of the table, run through the real layer."""

import functools
import re
from unittest import mock

import pytest
from packaging.version import Version

from gdn_patch.hosts.vllm import VLLM
from gdn_patch.install import fingerprint, locate
from gdn_patch.install.compatibility import check_compatibility
from scripts import add_release
from scripts.add_release import diffs
from support.envs import edit

pytestmark = [pytest.mark.download, pytest.mark.xdist_group("releases")]

sources_of = functools.cache(add_release.sources_of)

RELEASES = [
    "0.18.0",
    "0.19.1",
    "0.21.0",
    "0.22.1",
    "0.23.0",
    "0.25.1",
    "0.27.1",
    "0.35.0",
    "0.36.0",
]


def test_these_releases_cover_every_row():
    assert {VLLM.row_for(Version(v).release).since for v in RELEASES} == {
        r.since for r in VLLM.rows
    }


def test_every_minor_release_is_in_the_table():
    assert {Version(version).minor for version in VLLM.tested_releases()} == set(range(18, 37))


@pytest.mark.parametrize("version", RELEASES)
def test_the_stored_fingerprints_are_current(version):
    assert sources_of(VLLM, version).fingerprints == VLLM.tested_releases()[version]


def test_adding_a_release_prints_each_change_under_a_feature_that_relies_on_it():
    old, new = sources_of(VLLM, "0.35.0"), sources_of(VLLM, "0.36.0")
    parts = "\n".join(diffs(old, new)).split("\n=== ")
    (allocation,) = (part for part in parts if part.startswith("quiet allocation: "))
    assert re.search(r"^-.*distinct_specs(.*\n)+?\+.*kv_cache_specs", allocation, re.M)
    assert not any(part.startswith("packed decode") for part in parts) and not [*diffs(new, new)]


def test_only_a_file_that_differs_from_the_release_is_parsed(env):
    installed = locate.servers(VLLM, str(env.python)).require_host()
    with mock.patch.object(fingerprint, "Module", wraps=fingerprint.Module) as parse:
        untouched = check_compatibility(installed, half_reads=True)
        assert not untouched.refused and not parse.called
        env.conv.write_text(env.conv.read_text() + "# a comment\n")
        assert check_compatibility(installed, half_reads=True) == untouched
        assert parse.call_count == 1


def test_a_file_is_parsed_once_however_many_rows_are_tried(env):
    installed = locate.servers(VLLM, str(env.python)).require_host()
    edit(env.fla, "tl.sigmoid(b_val)", "1 * tl.sigmoid(b_val)")
    with mock.patch.object(fingerprint, "Module", wraps=fingerprint.Module) as parse:
        assert "packed decode" in check_compatibility(installed).to_check
    parsed = [call.args[0] for call in parse.call_args_list]
    assert env.fla.read_bytes() in parsed and len(parsed) == len(set(parsed))


@pytest.mark.parametrize("version", RELEASES)
def test_the_layer_runs_ours_and_gets_stocks_results_in_both_modes(make_env, version):
    env = make_env(version)
    before = env.snapshot()
    stock = env.serve("every path")
    assert not stock["ours"] and not stock["log"]
    for mode in ("file", "plugin"):
        assert "stays stock" not in env.cli("apply", "--mode", mode)
        served = env.serve("every path")
        # The first step warms up the fused kernel on padding, and runs the separate ones.
        kernels = ["step", "conv", "packed", "step", "tokens"]
        assert [name.split("_")[2].replace("1d", "") for name in served["kernels"]] == kernels
        assert served["backend"] and not served["imported"]
        assert served["values"] == pytest.approx(stock["values"], abs=1e-5)
        (line,) = served["log"]
        assert f"vLLM {version} ({mode} mode) replaced: packed decode" in line
        assert (f"With vLLM {version} you do not get" in line) == (version < "0.35")
        assert "fuses conv and recurrence" in served["fusing"][0]
    env.cli("revert")
    assert env.snapshot() == before
