"""The code that rings rest on: no force lets it differ, and only workers read their flag."""

import re

import pytest

from gdn_patch.features import NEXT_REPLAY, SPECULATION
from gdn_patch.hosts.vllm import VLLM
from scripts.host_sources import fetch
from support.envs import edit

pytestmark = pytest.mark.download


@pytest.mark.parametrize(
    ("role", "old", "new"),
    [
        ("ring counts", "query_len > LOGICAL_WINDOW", "query_len >= LOGICAL_WINDOW"),
        ("state copies", "(get_temporal_copy_spec,) * 3", "(get_temporal_copy_spec,) * 2"),
        ("state layers", "        return 0\n", "        return 1\n"),
        ("next model", "            num_spec,\n", "            0,\n"),
    ],
)
def test_no_force_puts_it_beside_other_code(make_env, role, old, new):
    env = make_env("0.35.0")
    edit(VLLM.source_path(env.package, env.row.modules[role]), old, new)
    env.cli("apply", "--force")
    refused = env.status()["not_replaced"]
    assert "lean step" not in refused and (SPECULATION.name in refused) == (role != "next model")
    assert (NEXT_REPLAY.name in refused) == (role != "ring counts")


@pytest.mark.parametrize("version", ["0.35.0", "0.36.0"])
def test_no_process_but_a_worker_reads_the_flag(version):
    package = fetch("vllm", version) / "vllm"
    workers_only = ("model_executor/", "models/", "v1/attention/", "v1/worker/")
    names = re.compile(rb"use_replayssm|get_mamba_num_speculative_blocks")
    files = (path for path in package.rglob("*.py") if names.search(path.read_bytes()))
    others = {n for f in files if not (n := str(f.relative_to(package))).startswith(workers_only)}
    others.discard("config/mamba.py")  # only for FlashInfer's Mamba backend, which we leave alone
    assert others == {"config/cache.py", "config/vllm.py", "engine/arg_utils.py"}
