"""What workers settle while they start, alone and by vote."""

import multiprocessing
import os
import re
from unittest import mock

import pytest
import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.v1.attention.backends.triton_attn import TritonAttentionMetadataBuilder
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

import gdn_decode
from gdn_patch import PatchError
from gdn_patch.server.vllm import layer, metrics, workers
from support import tiny
from support.driving import leave_room
from support.tiny import PIECEWISE, Engine


def skip_the_warm_ups_work():
    """Piecewise graphs need a GPU."""
    GPUModelRunner.capture_model = lambda *_, **__: 0
    gpu_worker.kernel_warmup = GPUModelRunner.profile_run = mock.Mock()
    GPUModelRunner._dummy_run = mock.Mock(return_value=(None, torch.zeros(1)))
    GPUModelRunner._dummy_sampler_run = mock.Mock()


def test_one_workers_no_is_everyones(tmp_path):
    def vote(rank):
        with set_current_vllm_config(config):
            distributed.init_distributed_environment(2, rank, f"file://{tmp_path}/x", 0, "gloo")
        assert [workers.all_agree(x, "world") for x in (True, not rank, False)] == [1, 0, 0]

    config = tiny.config(tensor_parallel_size=1)
    ranks = [multiprocessing.get_context("fork").Process(target=vote, args=[n]) for n in (0, 1)]
    for rank in ranks:
        rank.start()
    assert [rank.join(60) or rank.exitcode for rank in ranks] == [0, 0]


def test_a_stage_without_gdn_layers_votes_on_the_graphs():
    skip_the_warm_ups_work()
    workers.all_agree = vote = mock.Mock(return_value=True)
    with mock.patch("gdn_patch.server.vllm.host.layers_in", return_value=[]):
        Engine(**PIECEWISE)
    assert vote.call_args_list == [mock.call(True, "world")]


@pytest.mark.parametrize("free_gib", [80, 3])
def test_larger_graphs_need_spare_memory_and_attention_never_hears_of_them(log, free_gib):
    def note_the_size(builder, spec, names, config, *others):
        told.append(config.compilation_config.max_cudagraph_capture_size)
        construct(builder, spec, names, config, *others)

    skip_the_warm_ups_work()
    told, construct = [], TritonAttentionMetadataBuilder.__init__
    TritonAttentionMetadataBuilder.__init__ = note_the_size
    torch.cuda.mem_get_info = lambda *_: (free_gib << 30, 80 << 30)
    compilation = Engine(**PIECEWISE).config.compilation_config
    assert told == [8] and compilation.max_cudagraph_capture_size == (640 if free_gib > 4 else 8)
    assert bool(re.search("larger graphs +off .*to spare", log())) == (free_gib < 4)
    assert free_gib < 4 or compilation.max_decode_cudagraph_capture_tokens == 8


@pytest.mark.parametrize("cause", ["no ptxas", "another worker", "might not hold"])
def test_without_deferred_writes_the_cache_is_stocks(log, cause):
    skip_the_warm_ups_work()
    metrics.make_file()
    workers.all_agree = vote = mock.Mock(side_effect=lambda yes, _: yes and "worker" not in cause)
    if cause == "no ptxas":
        gdn_decode.RingFolder.fold = mock.Mock(side_effect=OSError(cause))
    if "hold" in cause:
        leave_room(0)
        torch.cuda.mem_get_info = lambda *_: (6 << 30, 80 << 30)
    engine = Engine()
    first = engine.layers[0]
    assert len(first.kv_cache) == 2 and not layer.rings_of(first) and vote.call_count == 1
    assert not engine.config.cache_config.use_replayssm
    assert re.search(f"deferred writes +off .*{cause}", log())
    (published,) = metrics.latest_reports()
    has_failed = cause == "no ptxas"  # the other two are no loss, and must raise no alert
    assert published["fallbacks"] == len(published["lost"]) == has_failed
    assert (cause in str(published["features"])) != has_failed


def test_a_strict_server_refuses_to_go_on_after_a_failure():
    skip_the_warm_ups_work()
    os.environ["GDN_DECODE_STRICT"] = "1"
    gdn_decode.RingFolder.fold = mock.Mock(side_effect=OSError("no ptxas"))
    with pytest.raises(PatchError, match=r"no ptxas.*unset GDN_DECODE_STRICT"):
        Engine()
