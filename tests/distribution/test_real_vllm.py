"""vLLM with all of its dependencies (9 GB, kept in uv's cache), as a container build has it."""

import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from gdn_patch import __version__
from gdn_patch.hosts.vllm import VLLM
from scripts.host_sources import fetch
from support.envs import NO_GPU, ROOT, Env, run, serve, snapshot

pytestmark = [
    pytest.mark.download,
    pytest.mark.xdist_group("installs"),
    pytest.mark.skipif(sys.version_info < (3, 11), reason="vLLM needs Python 3.11"),
]

INSTALLED = "0.36.0"


def install_vllm(env, *more):
    uv = (sys.executable, "-m", "uv", "pip", "install")
    run(*uv, "--python", env.python, "--link-mode=hardlink", f"vllm=={INSTALLED}", *more)


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    env = Env(tmp_path_factory.mktemp("real") / "env", None)
    install_vllm(env, "pip", "pytest", "orjson")  # 0.35 needs the last
    yield env
    shutil.rmtree(env.folder)


def check_the_front_end(found):
    unsaid, no, yes, offloading, uncached, refused, in_a_file = found["forecasts"]
    answers = [x["features"]["deferred writes"] for x in (unsaid, no, yes, offloading, uncached)]
    assert [state for state, *_ in answers] == ["undecided", "off", "on", "undecided", "off"]
    assert "OffloadingConnector could read" in answers[4][1]
    assert "--replayssm-buffer-len" in refused["error"]
    assert in_a_file == no
    assert found["wishes"] == [["unsaid", "False"], ["no", "False"], ["yes", "True"]]
    labels = rf'feature="lean step",reason="a \"reason\"",state="off",version="{__version__}"'
    assert found["metrics"] == [
        f"gdn_decode_info{{{labels}}} 1.0",
        "gdn_decode_fallbacks_total 2.0",
        "gdn_decode_lost_features 2.0",
    ]


def test_the_layer_calls_ours_in_a_spawned_child_in_both_modes(real, make_env, tmp_path):
    twin = make_env(None, "twin")  # hard-linked to the same files in uv's cache
    install_vllm(twin, "--no-deps")
    before, top_level = snapshot(real.package), sorted(real.site.glob("[!_]*"))
    stock = make_env().serve()  # the same layer and kernel, without the import of all of vLLM
    assert not stock["ours"]
    text_config = {"model_type": "qwen3_5_text", "architectures": ["Qwen3_5ForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(text_config | {"dtype": "bfloat16"}))
    # Each start takes half a minute, so the first also tries the front end.
    for mode, model in (("file", tmp_path), ("plugin", None)):
        real.cli("apply", "--mode", mode)
        assert snapshot(twin.package) == before
        served = serve(real.python, VLLM.row_for((0, 36)), model=model)
        assert served["ours"] and served["backend"]
        assert served["values"] == pytest.approx(stock["values"], abs=1e-5)
        (line,) = served["log"]
        assert f"({mode} mode) replaced: packed decode" in line
        if model:
            check_the_front_end(served["front end"])
    real.cli("revert")
    assert snapshot(real.package) == before and sorted(real.site.glob("[!_]*")) == top_level
    assert not real.private.exists()


def test_the_contracts_hold_in_each_release(real):
    """Another release's sources stand in front of the installed one, whose dependencies serve."""
    folder, options = ROOT / "tests/contract", ("-o", "addopts=", "-p", "no:cacheprovider")
    command = real.python, "-m", "pytest", "-q", *options, "--confcutdir", folder, folder
    edited = "test_unreviewed or test_qualify"  # which plant their edits in the installed release

    def check(version, chosen):
        sources = {} if version == INSTALLED else {"PYTHONPATH": str(fetch("vllm", version))}
        run(*command, "-k", chosen, cwd=ROOT, **sources, **NO_GPU)

    only_once = "test_reading or test_calibrating or on_unreviewed"  # to save time
    shares = [f"not ({edited} or {only_once})", f"not ({edited})", edited]
    with ThreadPoolExecutor() as pool:  # in turn, they would outlast all other tests
        list(pool.map(check, ["0.35.0", INSTALLED, INSTALLED], shares))


def test_the_documented_dockerfile_line_works_without_a_gpu(real):
    (line,) = re.findall(
        r"^RUN .*? (python3 /gdn-decode.*)", (ROOT / "docs/deploying.md").read_text(), re.M
    )
    path = f"{real.python.parent}:/usr/bin:/bin"
    command = line.replace("/gdn-decode", '"$SOURCE"')
    said = run("sh", "-c", command, SOURCE=str(ROOT), PATH=path, CUDA_VISIBLE_DEVICES="").output
    assert f"Patched\nvLLM {INSTALLED} at {real.package}" in said
    real.cli("revert")


def test_installing_our_wheel_upgrades_nothing(real, wheel):
    def packages():
        return {info.name for info in real.site.glob("*.dist-info")}

    before = packages()
    run(real.python, "-m", "pip", "install", wheel)
    assert [name.partition("-")[0] for name in packages() ^ before] == ["gdn_decode"]
    assert real.status(expect=1)["state"] == "stock"
