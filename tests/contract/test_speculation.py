"""Speculation with our rings, scored by transformers. Each planted fault must show."""

import os
from unittest import mock

import numpy
import pytest
from vllm.v1.worker import gpu_worker

import gdn_decode
import gdn_patch
from gdn_patch.server.vllm import drafts, host, layer
from gdn_patch.server.vllm.engine import sessions
from support import faults, tiny
from support.driving import mtp, runner_of
from support.tiny import RELEASE, RIGHT, SPOILT, Engine

only_0_36 = pytest.mark.skipif(RELEASE == "0.35", reason="it has no replay of drafts")


def hit_on_a_snapshot(engine):
    """Taken while decoding. A text that looped would hide the tokens that the snapshot lacks."""
    end = 2 * engine.block
    name = engine.add(engine.prompt(end - 5), 10, frequency_penalty=2)
    engine.run()
    found = engine.outputs.pop(name)
    name = engine.add((found["prompt"] + found["tokens"])[: end + 3], 3)
    engine.run()
    assert engine.outputs[name]["cached"] == end
    return engine.worst_error()


def hit_on_a_prompts_checkpoint(engine, tail):
    engine.litter()
    text = engine.prompt(engine.block + 9)
    for length in (len(text), engine.block + tail):
        name = engine.add(text[:length], 2)
        engine.run()
    assert engine.outputs[name]["cached"] == engine.block
    return engine.worst_error()


def prompt_in_chunks_of_one_token(engine):
    engine.add(engine.prompt(9), 2)
    for budget in (4, 1, 1, 3):
        with mock.patch.object(engine.scheduler, "max_num_scheduled_tokens", budget):
            engine.run(1)
    engine.run()
    return engine.worst_error()


def streaming_input(engine):
    engine.take_turns([(5, 6), (2, 3)], tokens=6)
    return engine.worst_error()


def test_drafts_prompts_and_prefix_hits_are_right(log):
    engine = Engine(**mtp())
    assert layer.rings_of(engine.layers[0]).window and "WARNING" not in log()
    engine.litter()
    for length in (9, 4):
        engine.add(engine.prompt(length), 12)
        engine.run(2)
    engine.run()
    assert engine.worst_error() < RIGHT and sum(engine.tokens_at_once[2:]) > 2

    with mock.patch.object(runner_of(engine).model_state, "_renew_acceptance") as in_a_repeat:
        engine.add(engine.prompt(9), 12)
        engine.run()
    assert in_a_repeat.call_count > 1 and engine.worst_error() > SPOILT

    assert hit_on_a_snapshot(engine) < RIGHT
    with faults.snapshots_without_a_fold():
        assert hit_on_a_snapshot(engine) > SPOILT
    assert prompt_in_chunks_of_one_token(engine) < RIGHT
    with faults.resuming_without_a_fold():
        assert prompt_in_chunks_of_one_token(engine) > SPOILT


def test_streaming_input_and_hits_on_checkpoints_are_right():
    engine = Engine(**mtp())
    assert streaming_input(engine) < RIGHT
    with mock.patch.object(sessions, "host", mock.Mock(is_served=lambda _: False)):
        assert streaming_input(engine) > SPOILT
    for tail in (1, engine.step_tokens):
        assert hit_on_a_prompts_checkpoint(engine, tail) < RIGHT
    if RELEASE != "0.35":
        with mock.patch.object(type(host.binding()), "empty_rings_of_hits"):
            assert hit_on_a_prompts_checkpoint(engine, 5) > SPOILT


def test_streaming_input_is_right_without_rings_too():
    engine = Engine(**mtp(), use_replayssm=False)
    engine.take_turns([(5, 6), (2, 3)], tokens=4)  # vLLM's own result is off by 0.19
    assert engine.worst_error() < RIGHT


@only_0_36
def test_the_half_port_is_noticed():
    with faults.half_port():
        engine = Engine(**mtp())
    assert hit_on_a_snapshot(engine) > SPOILT


@only_0_36
def test_asked_for_and_switched_off_it_is_vllms_own_replay(log):
    os.environ["GDN_DECODE_DEFERRED_WRITES"] = "0"
    gpu_worker.kernel_warmup = mock.Mock()
    engine = Engine(**mtp(), use_replayssm=True, enforce_eager=True)
    first = engine.layers[0]
    assert first.use_replayssm and not layer.rings_of(first) and "WARNING" not in log()
    assert first.kv_cache[2].dtype is first.kv_cache[1].dtype


def test_a_flag_that_only_ours_could_serve_is_refused_when_ours_fails():
    gdn_decode.verify_tokens = mock.Mock(side_effect=OSError("no ptxas"))
    with pytest.raises(ValueError, match=r"does not support --use-replayssm with.*no ptxas"):
        Engine(**mtp(8), use_replayssm=True, replayssm_buffer_len=16)


def test_a_step_counts_as_mid_block_only_if_no_rejections_could_move_or_snapshot_it():
    gdn_patch.patch()
    for k, block in ((1, 16), (3, 64), (15, 192)):
        config, quiet = tiny.config(**mtp(k)), 0
        batch = mock.Mock(has_prefill=False, num_scheduled_tokens=numpy.array([k + 1]))
        depth = config.max_concurrent_batches
        for hoped in range(1, 3 * block):
            batch.num_computed_tokens_np = numpy.array([hoped])
            if drafts.is_mid_block(batch, config, block):
                quiet += 1
                least = max(hoped - (depth - 1) * k, 1)
                # From the last token that is surely in the state, to the count after this step
                assert (least - 1) // block == (hoped + k + 1) // block
        assert quiet >= 3 * (block - (depth + 1) * (k + 1) - 2)
