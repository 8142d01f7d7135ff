"""The `compare` command, on a mock of `vllm serve`."""

import json
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest

from gdn_patch.hosts.vllm import VLLM
from gdn_patch.install import lending, locate
from support.envs import ROOT, neutral_environ, our_path, run

pytestmark = pytest.mark.download

QUICK = ("--users", 2, "--seconds", 0.3, "--repeats", 1, "--output-tokens", 8)
SECRETS = ("--api-key", "s3cret", "c2Vj==", "--hf-token=t0ken")
DESCRIBE = """
import os, runpy, sys
if "describe" in sys.argv[2:3]:
    runpy.run_path({!r})["describe"](sys.argv[1], *sys.argv[3:])
    os._exit(0)
"""


class Mock:
    def __init__(self, env, folder):
        self.env, self.notes_folder, self.temporary = env, folder / "notes", folder / "temporary"
        for each in (self.notes_folder, self.temporary, env.package / "entrypoints/cli"):
            each.mkdir(parents=True)
        shutil.copyfile(ROOT / "tests/support/mock_vllm_serve.py", main := each / "main.py")
        (env.package / "__init__.py").write_text(DESCRIBE.format(str(main)))
        (env.site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))  # for aiohttp
        self.environ = neutral_environ() | {"TMPDIR": str(self.temporary)}

    def command(self, *options, flags=()):
        ours = ROOT / "apply_kernel.py", "compare", "a model", "--python", self.env.python
        words = sys.executable, *ours, *QUICK, *options, "--", "--notes", self.notes_folder, *flags
        return [*map(str, words)]

    def compare(self, *options, flags=(), expect=0):
        before, command = self.env.snapshot(), self.command(*options, flags=flags)
        done = subprocess.run(command, env=self.environ, capture_output=True, text=True)
        assert done.returncode == expect and "Traceback" not in done.stderr, done.stderr
        assert self.env.snapshot() == before
        self.assert_no_process_is_left()
        left = {path: path.read_text() for path in self.temporary.iterdir()}
        assert [*map(str, left)] == re.findall(r"is kept as (\S+):", done.stderr)
        done.log = "".join(left.values())
        assert not re.findall("s3cret|c2Vj|t0ken", done.stdout + done.stderr + done.log)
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
    return Mock(env, tmp_path)


def test_an_unpatched_install_is_measured_both_ways_in_turns(mock):
    done = mock.compare("--json", "--together", "--repeats", 3, flags=SECRETS)
    report = json.loads(done.stdout)
    (load,) = report["loads"]
    assert load["stock"]["gap_ms"]["median"] == pytest.approx(20, rel=0.25)
    assert load["ratio"]["gap_ms"]["median"] == pytest.approx(0.5, rel=0.4)
    assert load["ratio"]["tokens_per_s"]["median"] > 1
    assert len(load["patched"]["first_token_ms"]["rounds"]) == 3
    assert "[10/10]" in done.stderr
    assert report["flags"][2:] == ["--api-key", "***", "***", "--hf-token=***"]
    asked = mock.notes("prompt")
    assert max(max(note["prompt"]) for note in asked) < 1000
    assert {note["temperature"] for note in asked} == {0}
    assert all(256 <= len(n["prompt"]) <= 1024 and n["model"] == "served name" for n in asked)
    stock, ours = ({tuple(n["prompt"]) for n in asked if n["patched"] == p} for p in (False, True))
    assert len(stock & ours) > len(stock) / 2


def test_agents_with_the_models_sampling_against_stock_with_flags_of_its_own(mock):
    sizes = "--shared-tokens", 100, "--context-tokens", 200, "--prompt-tokens", 10
    own = "GDN_DECODE_ATTENTION=0 --hf-token 't0ken two'"
    said = mock.compare("--agents", *sizes, "--sampling=model", "--stock-flags", own).stdout
    assert re.search(r"prefix hits +75% +75%", said) and "sampling of the model" in said
    assert "Stock alone had: GDN_DECODE_ATTENTION=0 --hf-token '***'" in said
    started = {
        (n["patched"], n["attention"], "t0ken two" in n["arguments"])
        for n in mock.notes("attention")
    }
    assert started == {(False, "0", True), (True, None, False)}
    assert not mock.notes("temperature")
    asked = [note["prompt"] for note in mock.notes("prompt")]
    assert all(prompt[:100] == asked[0][:100] and len(prompt) <= 192 for prompt in asked)
    assert any(prompt[:-18] in asked and prompt[-18:-10] == [7] * 8 for prompt in asked)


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
    request = {"messages": chat, "tools": [{}], "temperature": 2, "answer": "42", "max_tokens": 3}
    lines = '"plain"', "", json.dumps(request), json.dumps("long " * 500)
    file.write_text("\r\n".join(lines), "utf-8-sig")
    said = mock.compare("--prompts", file, "--sampling", '{"temperature": 1, "top_k": 5}').stdout
    assert all(x in said for x in ("2 users, prompts [my] prompts", "tokens/s", "first token"))
    assert "Left out of the requests: answer, max_tokens." in said
    assert "a server refused: 1 (line 4). First: the prompt is too long" in said
    (first, *_), plain = mock.notes("messages"), mock.notes("prompt")
    assert first.items() >= {"messages": chat, "tools": [{}], "temperature": 2, "top_k": 5}.items()
    assert first["path"] == "/v1/chat/completions" and "answer" not in first
    assert ("plain", 1) in [(note["prompt"], note["temperature"]) for note in plain]


@pytest.mark.parametrize(
    ("options", "fault", "said"),
    [
        ((), "no start", "stock server did not start. .* no such model"),
        (("--timeout", 1), "never up", "did not start in 1 s"),
        (("--seconds", 9), "dies", "stock server stopped .* out of memory, with [^(]*$"),
        (("--seconds", 9), "engine dies", "the engine is dead.* out of memory"),
        (("--timeout", 2, "--seconds", 1), "freezes", "stock server froze"),
        (("--seconds", 1), "stutters", "(gave nobody a token for|gave only) .* twice"),
        ((), "no usage", "without a count of its tokens"),
        (("--together",), "stays stock", "did not start as patched"),
        (("--prompt-tokens", 3000), "none", "refuses these requests .the prompt is too long"),
    ],
)
def test_a_servers_failure_is_no_result_and_keeps_only_its_log(mock, options, fault, said):
    done = mock.compare(*options, flags=("--fault", fault, *SECRETS), expect=1)
    assert re.search(said, " ".join(done.stderr.split())) and not done.stdout
    assert "Its log is kept" in done.stderr and ("follows" in done.log) == ("dies" in fault)


@pytest.mark.parametrize(
    ("options", "flags", "said"),
    [
        ((), ("--uds=socket",), "Leave out --uds"),
        ((), ("--api-key", "s3cret\n"), "holds a line break"),
        ((), ("--api-keys", "s3cret"), "unrecognized arguments: --api-keys ***"),
        (("--prompt-tokens", 4000), (), "context has 4000"),
        (("--sampling", '{"temprature": 1}'), (), "temprature is no sampling field"),
        (("--prompts", "/no/such/file"), (), "/no/such/file"),
    ],
)
def test_what_cannot_work_is_refused_before_a_server_starts(mock, options, flags, said):
    assert said in " ".join(mock.compare(*options, flags=flags, expect=1).stderr.split())
    assert not mock.notes("pids")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_servers_end_with_the_command(mock, ending):
    with subprocess.Popen(mock.command("--seconds", 100), env=mock.environ) as process:
        wait_until(lambda: len(mock.notes("prompt")) > 4)
        process.send_signal(ending)
    mock.assert_no_process_is_left()
    assert ending is signal.SIGKILL or not [*mock.temporary.iterdir()]


def test_the_lent_plugin_runs_our_kernels_despite_an_allowlist(env):
    environment, before = locate.servers(VLLM, str(env.python)), env.snapshot()
    with lending.with_us(environment, {"VLLM_PLUGINS": "other"}) as variables:
        assert env.serve(**variables)["ours"]
    assert env.snapshot() == before and not Path(variables["PYTHONPATH"]).exists()
