"""Two tensor-parallel ranks, each with its share of the projections and of the head."""

import multiprocessing
import os
from unittest import mock

import pytest
import torch
from vllm.platforms import current_platform
from vllm.utils.network_utils import get_open_port

import gdn_decode
from support import head_scenarios, scoring, tiny
from support.driving import mtp, runner_of
from support.tiny import RIGHT, Engine


def serve(model, rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    options = {"distributed_executor_backend": "external_launcher", "enforce_eager": True}
    engine = Engine(model, tensor_parallel_size=2, async_scheduling=False, **options, **mtp(1))
    runner = runner_of(engine)
    for module in (*runner.model.modules(), *runner.speculator.model.modules()):
        module.use_fused_embedding = False  # a CUDA kernel
    with mock.patch.object(gdn_decode, "fused_linear", wraps=gdn_decode.fused_linear) as spy:
        engine.add(engine.prompt(20), 2)
        engine.run()
    ways = [call.kwargs["batched"] for call in spy.call_args_list]
    assert ways == [True] * 4 * 4 + [False] * 4 * 4  # layers with the drafter's, and launches
    assert engine.worst_error() < RIGHT

    with head_scenarios.compared(engine) as pairs:
        head_scenarios.answer(engine, head_scenarios.OURS[:3], 5)
    assert all(ours == stock for ours, stock in pairs)
    assert {token // 128 for (tokens, *_), _ in pairs for token in tokens} == {0, 1}  # the ranks
    assert engine.tokens_at_once[2] > 1


@pytest.mark.skipif(tiny.RELEASE != "0.36", reason="one release shows it")
def test_they_sum_their_products_and_join_their_best_tokens(tmp_path):
    heads = {"num_attention_heads": 2, "linear_num_key_heads": 2}
    model = scoring.make_model(str(tmp_path), False, 0.7, torch.float16, **tiny.SIZES | heads)
    os.environ.update(WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(get_open_port()))
    os.environ.update(GDN_DECODE_PROJECTIONS="1", GDN_DECODE_HEAD="1")
    through_gloo = "vllm.distributed.device_communicators.base_device_communicator"
    current_platform.get_device_communicator_cls = lambda: f"{through_gloo}.DeviceCommunicatorBase"
    current_platform.use_custom_op_collectives = bool
    torch.compiler.set_stance("force_eager")
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=serve, args=[model, rank]) for rank in (0, 1)]
    for rank in ranks:
        rank.start()
    assert [rank.join(120) or rank.exitcode for rank in ranks] == [0, 0]
