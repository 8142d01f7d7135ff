"""GDN_DECODE_STRICT, and `status` for a model. test_real_vllm.py has vLLM's part in the latter."""

import json
import re
import shutil

import pytest

from gdn_patch.hosts.vllm import VLLM
from gdn_patch.install import forecast
from gdn_patch.verdicts import Verdict
from support.envs import edit, run_cli_here

pytestmark = pytest.mark.download

STRICT = {"GDN_DECODE_STRICT": "1"}


def assert_refuses(env, said, **variables):
    with pytest.raises(AssertionError, match=f"GDN_DECODE_STRICT refuses this start: .*{said}"):
        env.serve(**STRICT, **variables)


@pytest.mark.parametrize("mode", ["file", "plugin"])
def test_a_server_refuses_to_start_where_it_would_have_warned(env, mode, tmp_path):
    env.cli("apply", "--mode", mode)
    assert env.serve(**STRICT, GDN_DECODE_LEAN_STEP="0")["ours"]
    assert_refuses(env, "lost.json", GDN_DECODE_TUNING=str(tmp_path / "lost.json"))
    shutil.rmtree(env.private)
    assert_refuses(env, "No module named")


def test_so_it_does_if_an_upgrade_took_a_part_away(env):
    env.cli("apply", "--mode", "plugin")
    edit(VLLM.source_path(env.package, env.row.modules["metrics"]), "def get_prometheus_r", "def r")
    (line,) = env.serve()["log"]
    assert line.startswith("WARNING") and env.status()["not_replaced"].keys() == {"metrics"}
    assert_refuses(env, "metrics stays stock")
    assert "metrics stays stock" in env.status(expect=5, **STRICT)["obstacles"][0]


def test_the_first_line_says_what_is_lost_and_what_to_install(env, make_env):
    for command in ("apply", "status"):
        assert "in part" not in env.cli(command, *["--require-all"] * (command == "apply"))
    env.cli("apply", "--mode", "plugin")
    edit(
        VLLM.source_path(env.package, env.row.modules["offloading"]),
        "def prepare_store_kv(",
        "def prepare_store_kv(x, ",
    )
    env.relabel("0.37.0")
    lost = "With vLLM 0.37.0 you do not get: faster large batches (deferred writes, "
    status = env.cli("status")
    assert "holds only in part" in status
    for said in (status, env.serve()["log"][0], env.cli("apply")):
        first = said.splitlines()[0]
        assert lost in first and "install vLLM 0.36.0 as published, or a newer gdn-decode" in first
    env.cli("revert")
    before = env.snapshot()
    assert lost in env.cli("apply", "--require-all", expect=1)
    assert lost in env.cli("apply", expect=1, **STRICT) and env.snapshot() == before

    old = make_env("0.27.1", "old")
    assert old.cli("apply", **STRICT).splitlines()[0].endswith("install vLLM 0.36.0.")
    assert "faster speculation" in old.cli("apply", "--require-all", expect=1)


def ask(env, *arguments, **options):
    return forecast_of(env, "--json", *arguments, **options)


def forecast_of(env, *arguments, **options):
    return run_cli_here("status", "--python", env.python, *arguments, **options)


def test_status_shows_what_the_servers_python_answers(env, monkeypatch):
    features = {"half reads": Verdict("off", "WHY", "do this", warns=True)}
    answer = json.dumps({"features": features, "warnings": []})
    code = f"text = {answer!r}.replace('WHY', '|'.join(sys.argv[2:]))"
    code += "; open(sys.argv[1], 'w').write(text)"
    monkeypatch.setattr(forecast, "_START", code)
    assert json.loads(ask(env, "a model", expect=1))["features"] == {}
    env.cli("apply")
    said = forecast_of(env, "a model", "--", "--json", "$HOME")
    assert "half reads  off  a model|--json|$HOME (do this)" in said and "last word" in said
    assert json.loads(ask(env, "m"))["features"]["half reads"]["why"] == "m"
    (obstacle,) = json.loads(ask(env, "m", expect=5, **STRICT))["obstacles"]
    assert obstacle == "GDN_DECODE_STRICT is set, and half reads are off: m"


def test_status_says_why_it_has_no_answer(env):
    env.cli("apply", "--mode", "plugin")
    assert "No module named" in forecast_of(env, "m", expect=5)
    env.install("0.27.1")
    said = forecast_of(env, "m", "--", "--api-key", "vllm", expect=5)  # the model is still tried
    assert "known only where" in said and re.search(r"these flags: .*\*\*\*", said)
