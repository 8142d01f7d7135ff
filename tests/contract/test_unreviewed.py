"""The installed vLLM as a release that we have never seen, and with faults planted in it."""

import multiprocessing
import re
from collections import Counter
from unittest import mock

import pytest
import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.v1.attention.backends import gdn_attn, triton_attn

import gdn_decode
import gdn_patch
from gdn_patch import features
from gdn_patch.hosts.vllm import names
from gdn_patch.server import checks, graphs
from gdn_patch.server.checks import CHECKS
from gdn_patch.server.checks.comparison import MismatchError
from gdn_patch.server.core import layer_checks
from gdn_patch.server.states import STATES
from gdn_patch.server.vllm import metrics
from support import tiny, unseen
from support.driving import mtp
from support.stubs import as_vllms
from support.tiny import RIGHT, Engine
from support.unseen import plant

pytestmark = pytest.mark.skipif(tiny.RELEASE != "0.36", reason="one release shows it")


def count_served():
    """By operation: its launches outside any comparison, on live slots or into a graph."""
    counts, run = Counter(), gdn_decode.launch.Launcher._run

    def counted(launcher, call):
        name = type(call).__module__.split(".")[1]
        slots = getattr(call, "indices", getattr(call, "table", None))
        is_live = slots is None or slots.max() > 0 or graphs.in_capture(slots)
        if is_live and not checks.stock_is_observed():
            counts[name] += 1
            counts["norm"] += getattr(call, "z", None) is not None
        return run(launcher, call)

    gdn_decode.launch.Launcher._run = counted
    return counts


def serve(engine, *lengths):
    for length in lengths:
        engine.add(engine.prompt(length), 4)
        engine.run(1)
    engine.run()


def warnings_in(log):
    return re.findall("WARNING gdn-decode runs without (.*?): it differs", log())


def test_the_checked_tier_runs_once_it_has_matched(log):
    unseen.hold_out()
    metrics.make_file()
    layer_checks._MOST_COPIED_BYTES = 1  # a row at a time
    counts, engine = count_served(), Engine()
    assert counts["norm"] and not counts["prefill"] and CHECKS.reserve is None
    assert re.search("matched stock: fused step, fused norm, .*paged attention\n", log())
    assert re.search("to be compared at first use: lean step\n", log())
    engine.engine.collective_rpc(lambda worker: worker.model_runner._dummy_run(12) and None)
    engine.litter()
    for is_first in (True, False):
        serve(engine, 9, 5, 1)
        assert bool(counts["prefill"]) != is_first
    assert engine.worst_error() < RIGHT and not STATES.failed
    (report,) = metrics.latest_reports()
    assert report["unreviewed"]["lean step"] == "passed" and not report["fallbacks"]
    assert len(engine.layers[0].kv_cache) == 2 and "quiet allocation" in report["lost"]


def test_a_model_that_we_have_not_checked_is_compared_on_reviewed_code_too():
    names.SERVED_MODELS = ()
    counts, engine = count_served(), Engine()
    serve(engine, 5)
    assert not counts["prefill"] and counts["step"] and not STATES.failed
    assert STATES.passed >= {"fused step", "lean step", "paged attention"}


def test_a_scaled_beta_another_attention_and_a_new_checkpoint_offset(log):
    plant("fla", "beta_val = tl.sigmoid(b_val)\n", "beta_val = 2 * tl.sigmoid(b_val)\n")
    plant("checkpoints", "seq_idx) + checkpoint_offset", "seq_idx) + checkpoint_offset - 1")
    stock = triton_attn.unified_attention
    capped = as_vllms("unified_attention", lambda **x: stock(**x | {"softmax_scale": 0.05}))
    triton_attn.unified_attention = capped
    counts, engine = count_served(), Engine()
    serve(engine, 5)
    assert "lean step" in STATES.passed
    serve(engine, engine.block + 9, engine.block + 9)
    assert {*warnings_in(log)} == {"packed decode", "fused step", "paged attention", "lean step"}
    assert not counts["step"] + counts["packed"] + counts["prefill"]
    assert len(warnings_in(log)) == 4 and not CHECKS.captured


def test_another_gate_and_a_transposed_state(log):
    plant("layer", "                z=z,\n", "                z=z + 1,\n")
    plant("layer", "(ssm_state, last_recurrent_state,", "(ssm_state, last_recurrent_state.mT,")
    counts, engine = count_served(), Engine()
    serve(engine, 5, 5, 5)
    assert warnings_in(log) == ["fused norm", "lean step"]
    assert counts["step"] and not counts["norm"] + counts["prefill"]


def test_another_base_for_slots_and_a_state_that_decays_between_chunks(log):
    plant("layer", "  state_indices = non_spec_state_indices_tensor[:num_actual_tokens]",
          "  state_indices = non_spec_state_indices_tensor[:num_actual_tokens] // 2")  # fmt: skip
    plant("layer", "initial_state=initial_state,\n                    output_final_state",
          "initial_state=initial_state / 2,\n                    output_final_state")  # fmt: skip
    counts, engine = count_served(), Engine(enable_prefix_caching=False)
    with mock.patch.object(engine.scheduler, "max_num_scheduled_tokens", 8):
        serve(engine, 24)
    assert warnings_in(log) == ["fused step", "lean step"] and "lean step" in STATES.passed
    assert not counts["step"] + counts["prefill"]


def test_an_unknown_field_gives_stock_only_the_steps_in_which_it_is_set(log):
    plant("metadata", "    batch_ptr: torch", "    novelty: int = 0\n    batch_ptr: torch")
    counts, engine = count_served(), Engine()
    serve(engine, 5)
    serve(engine, 5)
    assert (before := counts["prefill"])
    builder = gdn_attn.GDNAttentionMetadataBuilder
    build = builder.build

    def with_novelty(*arguments, **named):
        (built := build(*arguments, **named)).novelty = 1
        return built

    builder.build = with_novelty
    serve(engine, 5)
    assert counts["prefill"] == before and "leaves steps with novelty to vLLM" in log()
    assert engine.worst_error() < RIGHT


def test_a_new_meaning_of_the_accepted_drafts(log):
    plant("tokens", "tokens + i_n).to(tl.int64) - 1", "tokens + i_n).to(tl.int64) * 0")
    counts = count_served()
    with mock.patch.dict("os.environ", VLLM_GDN_DECODE_KERNEL="triton"):
        Engine(**mtp())
    assert warnings_in(log) == ["speculative and mixed batches"] and not counts["tokens"]


def test_one_workers_mismatch_withdraws_it_everywhere_with_one_warning(tmp_path, log):
    def work(rank):
        def compare():
            if rank:
                raise MismatchError("by far")

        with set_current_vllm_config(config):
            distributed.init_distributed_environment(2, rank, f"file://{tmp_path}/x", 0, "gloo")
        CHECKS.peers.tensor_parallel, near = 2, torch.zeros(1)
        assert not (CHECKS.allows(features.FUSED_STEP, "a", near, compare) and rank)
        assert CHECKS.allows(features.EXPERTS, "a", near, list)
        torch.distributed.barrier()  # as the sum after a layer is
        with mock.patch.object(graphs, "in_capture", return_value=True):
            assert not CHECKS.allows(features.FUSED_STEP, "a", near, compare)
            assert CHECKS.allows(features.EXPERTS, "a", near, list)
            CHECKS.peers.tensor_parallel = 1  # as with pipeline stages
            assert not CHECKS.allows(features.EXPERTS, "a", near, list)
        assert len(warnings_in(log)) == rank and STATES.failed == {"fused step"}
        torch.distributed.barrier()

    unseen.hold_out()
    gdn_patch.patch()
    config = tiny.config()
    ranks = [multiprocessing.get_context("fork").Process(target=work, args=[n]) for n in (0, 1)]
    for rank in ranks:
        rank.start()
    assert [rank.join(60) or rank.exitcode for rank in ranks] == [0, 0]
