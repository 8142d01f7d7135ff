"""When deferred writes go on, and what the user is told."""

import logging
import math
import os
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch

from gdn_decode import tuning
from gdn_decode.rings import deferred, verify
from gdn_decode.schedule import H100, Gpu
from gdn_patch import features, verdicts
from gdn_patch.measure.delta_rule.layer import Layer
from gdn_patch.server.core import deferring
from gdn_patch.server.core.views import EngineFacts, Flags, LayerFacts
from gdn_patch.server.states import STATES

SWITCH = "GDN_DECODE_DEFERRED_WRITES"
HOPPER, OTHER = Gpu("cuda", 90, 32, H100), Gpu("cuda", 90, 32, "NVIDIA H20")
LAYER = LayerFacts(shape=Layer(16, 32).shape, hidden_size=2560, dtype=torch.bfloat16)
ENGINE = EngineFacts(layer=LAYER, flags=Flags("--on", "--off", "--len", "--seqs"), max_requests=256)
MTP, YES = {"drafts": 3}, {"wish": "yes"}
RIVAL = {"drafts_rival": "the host's replay"}


def decide(gpu=HOPPER, **changes):
    return deferring.decide(replace(ENGINE, **changes), gpu)


@pytest.mark.parametrize(
    ("changes", "variables", "state", "reason"),
    [
        ({}, {}, "on", "faster from batch 4"),
        (MTP, {}, "on", "drafts are verified"),
        (YES, {SWITCH: "0"}, "on", "you passed --on"),
        (YES | {"is_plainly_deployed": False, "splits_contexts": True}, {}, "on", "you passed"),
        (YES | MTP | RIVAL, {SWITCH: "0"}, "off", "is 0"),
        ({"wish": "unknown"}, {SWITCH: "1"}, "on", "is 1"),
        ({"wish": "unknown"}, {}, "off", "a plugin cannot tell"),
        ({"wish": "no"}, {SWITCH: "1"}, "off", "you passed --off"),
        ({}, {SWITCH: "0"}, "off", "is 0"),
        ({"refusal": "no connectors"}, {SWITCH: "1"}, "off", "vLLM would refuse: no connectors"),
        ({"window": 1}, {}, "off", "--len of 2 or more"),
        ({"is_plainly_deployed": False}, {}, "off", "one node"),
        ({"has_stages": True}, {}, "off", "pipeline"),
        ({"generates": False}, {}, "off", "generate"),
        ({"unknown_model": "olmo_hybrid"}, {}, "off", "model type olmo_hybrid"),
        ({"connector": "Nixl"}, {SWITCH: "1"}, "off", "Nixl could read a state"),
        ({"splits_contexts": True}, {}, "off", "decode context parallelism"),
        ({}, {"VLLM_BATCH_INVARIANT": "1"}, "off", "same kernels"),
        ({"other_decode_library": "AITER"}, {}, "off", "AITER"),
        (MTP | {"chooses_a_kernel": True}, {}, "off", "chooses one of vLLM's"),
        (MTP | {"unknown_drafter": "trees"}, {}, "off", "do not cover trees"),
        (MTP | {"verifies_all_drafts": False}, {}, "off", "all drafts verified"),
        (MTP | {"drafts": 16}, {}, "off", "at most 15 drafts"),
    ],
)
def test_they_go_on_only_where_all_conditions_hold(changes, variables, state, reason):
    os.environ.update(variables)
    found = decide(**changes)
    assert found.state == state and reason in found.why and not found.warns


def test_asked_in_vain_the_hosts_replay_runs_or_its_refusal_stands():
    found = decide(**YES, has_stages=True)
    assert found.warns and "own replay runs instead" in found.why
    STATES.running.remove(features.NEXT_REPLAY.name)
    with pytest.raises(
        ValueError, match=r"--on for Qwen3-Next.*replay in Qwen3-Next.*without --on"
    ):
        decide(**YES, also_needs=(features.NEXT_REPLAY,), lifted_refusal="for Qwen3-Next")


def tuned(operation, name, rival, *ours_runs):
    key = operation.schedules.FULL_READS.key(LAYER.shape, gpu := OTHER._replace(name=name))
    comparison = tuning.Comparison("0.36.0", tuning.Ranges(ours_runs))
    tuning.users()[key] = tuning.Entry(None, {rival: comparison})
    return gpu


def test_only_a_measured_or_tuned_gpu_gets_them_unasked():
    for changes in ({}, MTP, MTP | YES | RIVAL):
        found = [decide(gpu, **changes).state for gpu in (HOPPER, OTHER, None)]
        assert found == ["on", "off", "undecided"]
    for name, ranges, said in [
        ("A", [(8 * 32 - 1, False), (math.inf, True)], "from batch 8$"),
        ("B", [(256 * 32, False), (math.inf, True)], "above --seqs"),
        ("C", [(32, True), (math.inf, False)], verdicts.UNMEASURED),
    ]:
        assert re.search(said, decide(tuned(deferred, name, "vllm", *ranges)).why)


def test_the_hosts_replay_of_drafts_stays_where_it_wins_the_fullest_batch():
    gpu = tuned(verify, "A", RIVAL["drafts_rival"], (64 * 32, True), (math.inf, False))
    assert "than the host's replay" in decide(gpu, **MTP, **YES, **RIVAL).why
    assert decide(gpu, **MTP, **YES, **RIVAL, max_requests=64).is_on
    assert decide(gpu, **MTP).is_on  # in a release that has none


def test_half_reads_that_cannot_run_are_a_warning():
    def half_reads(**changes):
        return deferring.decide_half_reads(replace(ENGINE, **changes), HOPPER)

    assert half_reads() == ("off", "they round more", mock.ANY, False)
    STATES.running.add(features.HALF_READS.name)
    assert half_reads().is_on and half_reads(wish="no").warns
    assert half_reads(layer=replace(LAYER, dtype=torch.float16)).warns


def test_a_flag_passed_in_vain_still_warns_in_the_block_after_the_withdrawal():
    verdict = decide(**YES, has_stages=True)
    STATES.withdraw(features.DEFERRED_WRITES, verdict.why, logging.WARNING)
    assert verdict.warns and verdict.how == "leave out --on"
    assert STATES.overruled(features.DEFERRED_WRITES, verdict) == verdict
