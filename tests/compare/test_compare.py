"""The `compare` command, on a mock of `vllm serve`."""

import json
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest

from gdn_patch.compare import setups
from gdn_patch.hosts.vllm import VLLM
from gdn_patch.install import locate
from scripts.add_release import installed_copy
from support.envs import ROOT, neutral_environ, our_path, run

pytestmark = pytest.mark.download

QUICK = ("--users", 2, "--seconds", 0.3, "--repeats", 1, "--output-tokens", 8)


class Mock:
    def __init__(self, env, notes_folder):
        self.env, self.notes_folder = env, notes_folder
        notes_folder.mkdir()
        (folder := env.package / "entrypoints/cli").mkdir(parents=True)
        shutil.copyfile(ROOT / "tests/support/mock_vllm_serve.py", folder / "main.py")

    def command(self, *options, flags=()):
        ours = "compare", "a model", "--python", self.env.python, *QUICK, *options
        return [*map(str, ours), "--", "--notes", str(self.notes_folder), *flags]

    def compare(self, *options, flags=(), expect=0):
        before = self.env.snapshot()
        command = [sys.executable, ROOT / "apply_kernel.py", *self.command(*options, flags=flags)]
        done = subprocess.run(command, env=neutral_environ(), capture_output=True, text=True)
        assert done.returncode == expect and "Traceback" not in done.stderr, done.stderr
        assert self.env.snapshot() == before
        self.assert_no_process_is_left()
        return done

    def notes(self, key):
        texts = map(Path.read_text, sorted(self.notes_folder.glob("*.json")))
        return [note for note in map(json.loads, texts) if key in note]

    def assert_no_process_is_left(self):
        def lives(pid):
            try:
                return "zombie" not in Path(f"/proc/{pid}/status").read_text()
            except OSError:
                return False

        wait_until(lambda: not any(lives(p) for note in self.notes("pids") for p in note["pids"]))


def wait_until(holds):
    deadline = time.monotonic() + 30
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def mock(env, tmp_path):
    return Mock(env, tmp_path / "notes")


@pytest.mark.parametrize(
    ("others", "kept"),
    [
        (["--speculative-config", "{}"], False),
        (["--speculative_config={}"], False),
        (["-sc.method", "mtp"], False),
        (["--spec-method", "mtp"], False),
        (["--special", "--seed", "1"], True),
    ],
)
def test_stock_gets_replay_with_speculation_only_where_it_accepts_that(others, kept):
    flags = ["--use-replayssm", *others]
    old, new = (installed_copy(VLLM, version) for version in ("0.35.0", "0.36.0"))
    assert setups.flags_for_stock(flags, old) == (flags if kept else others)
    assert setups.flags_for_stock(flags, new) == flags


def test_an_unpatched_install_is_measured_both_ways_in_turns(mock):
    done = mock.compare("--json", "--together", "--repeats", 3, flags=("--api-key", "secret"))
    report = json.loads(done.stdout)
    (load,) = report["loads"]
    assert load["stock"]["gap_ms"]["median"] == pytest.approx(20, rel=0.25)
    assert load["ratio"]["gap_ms"]["median"] == pytest.approx(0.5, rel=0.4)
    assert load["ratio"]["tokens_per_s"]["median"] > 1
    assert len(load["patched"]["first_token_ms"]["rounds"]) == 3
    assert "[10/10]" in done.stderr and "secret" not in done.stdout + done.stderr
    asked = [note for note in mock.notes("prompt") if len(note["prompt"]) > 1]
    assert all(256 <= len(n["prompt"]) <= 1024 and n["model"] == "served name" for n in asked)
    stock, ours = ({tuple(n["prompt"]) for n in asked if n["patched"] == p} for p in (False, True))
    assert len(stock & ours) > len(stock) / 2


def test_one_feature_is_measured_between_two_patched_servers(mock):
    script = mock.env.python, ROOT / "benchmarks/one_feature.py", "GDN_DECODE_ATTENTION", "a model"
    path = f"{our_path()}:{sysconfig.get_path('purelib')}"
    done = run(*script, *QUICK, "--", "--notes", mock.notes_folder, PYTHONPATH=path)
    assert json.loads(done.stdout)["loads"][0].keys() >= {"off", "on", "ratio"}
    started = {(note["attention"], note["patched"]) for note in mock.notes("attention")}
    assert started == {("0", True), (None, True)}


def test_a_patched_install_gets_the_users_prompts_and_a_table(mock, tmp_path):
    mock.env.cli("apply")
    chat = [{"role": "user", "content": "Grüße"}]
    file = tmp_path / "[my] prompts.jsonl"
    file.write_text(f'"plain"\r\n\r\n{json.dumps({"messages": chat})}\r\n', "utf-8-sig")
    said = mock.compare("--prompts", file).stdout
    assert all(x in said for x in ("2 users, prompts [my] prompts", "tokens/s", "first token"))
    assert {note["path"] for note in mock.notes("messages")} == {"/v1/chat/completions"}
    assert mock.notes("messages")[0]["messages"] == chat
    assert "plain" in [note["prompt"] for note in mock.notes("prompt")]


@pytest.mark.parametrize(
    ("options", "flags", "said"),
    [
        ((), ("--fault", "no start"), "no such model"),
        ((), ("--fault", "dies"), "out of memory"),
        (("--together",), ("--fault", "stays stock"), "did not start as patched"),
        (("--prompt-tokens", 3000), (), "the prompt is too long"),
        ((), ("--uds=socket",), "Leave out --uds"),
        (("--users", "1,,2"), (), "expected numbers from 1 to 1000"),
        (("--prompts", "/no/such/file"), (), "/no/such/file"),
    ],
)
def test_a_failure_names_its_cause_and_leaves_nothing(mock, options, flags, said):
    assert said in " ".join(mock.compare(*options, flags=flags, expect=1).stderr.split())


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_the_servers_end_with_the_command(mock, tmp_path, ending):
    command = [sys.executable, ROOT / "apply_kernel.py", *mock.command("--seconds", 100)]
    with subprocess.Popen(command, env=neutral_environ() | {"TMPDIR": str(tmp_path)}) as process:
        wait_until(lambda: len(mock.notes("prompt")) > 4)
        process.send_signal(ending)
    mock.assert_no_process_is_left()


def test_the_lent_plugin_runs_our_kernels_despite_an_allowlist(env):
    environment, before = locate.servers(VLLM, str(env.python)), env.snapshot()
    with setups.with_us(environment, {"VLLM_PLUGINS": "other"}) as variables:
        assert env.serve(**variables)["ours"]
    assert env.snapshot() == before and not Path(variables["PYTHONPATH"]).exists()
