"""What agents' servers use: fine prefix hits, long chains of drafts, and shared prefixes.

The scenarios are `qualify`'s, and each must show a planted fault.
"""

from unittest import mock

import pytest
import torch

import gdn_decode
from gdn_decode import tuning
from gdn_decode.attention import prefixes, schedules
from gdn_decode.schedule import INTERPRETER
from gdn_patch.hosts.vllm.names import attention_rival
from gdn_patch.qualify import scenarios
from gdn_patch.server.core import deferring
from gdn_patch.server.vllm import attention, layer, mixed_attention, pages
from support import faults, quick_kernels, tiny
from support.drafters import drafting_by
from support.driving import leave_room, mtp, runner_of
from support.tiny import RIGHT, SPOILT, Engine

FINE = {"prefix_match_unit": 16, "enable_mamba_shared_prefix_checkpoint": True}


def error_in(engine, scenario):
    count = scenario(engine)
    assert count is None or count > 2
    return engine.worst_error()


@pytest.mark.parametrize("drafts", [0, 3])
def test_rings_beside_the_cache_serve_hits_within_a_block(drafts, log):
    deferring.fewest_rows = lambda *_: 2
    leave_room(300 * bool(drafts))
    engine = Engine(**FINE | (mtp(drafts) if drafts else {}))
    assert layer.rings_of(engine.layers[0]).store and "WARNING" not in log()
    assert len(engine.layers[0].kv_cache) == 2 or drafts
    engine.litter()
    with faults.rings_by_row():
        for tokens in (3, 12, 12):
            engine.add(engine.prompt(4), tokens, frequency_penalty=2)
        engine.run()
    assert not engine.worst_error() < SPOILT
    assert error_in(engine, scenarios.hits_within_a_block) < RIGHT
    assert error_in(engine, scenarios.agents) < RIGHT
    with faults.no_fold_after_a_step(drafts):
        assert error_in(engine, scenarios.hits_within_a_block) > SPOILT


def test_only_requests_that_hold_blocks_take_rings():
    leave_room(300)
    engine = Engine(**mtp())
    runner, store = runner_of(engine), layer.rings_of(engine.layers[0]).store
    store.reset(2)
    with mock.patch.object(runner.block_tables, "redirect_writes_to_null_block", True):
        for name in "abc":
            runner.model_state.add_request(0, mock.Mock(req_id=name, num_computed_tokens=0))

    def note_the_free_rings(*given, resume=engine.scheduler._update_request_as_session):
        resumes = resume(*given)
        runner.finish_requests(
            mock.Mock(
                finished_req_ids=set(), preempted_req_ids=engine.scheduler.reset_preempted_req_ids
            )
        )
        free.append(len(store._free))
        return resumes

    free = []
    with mock.patch.object(engine.scheduler, "_update_request_as_session", note_the_free_rings):
        engine.take_turns([(5, 6), (2, 3)], tokens=4)
    assert free == [1, 2] and engine.worst_error() < RIGHT


@pytest.mark.parametrize("drafts", [0, 3])
def test_a_step_is_cut_where_its_decoding_rows_end(drafts):
    def take(name, stock, call, take=attention._take):
        if leading := mixed_attention.leading_rows(call | {"fa_version": 3}):
            cuts.append((leading, call["cu_seqlens_q"].diff().tolist()))
        return take(name, stock, call)

    engine, cuts, tokens = Engine(**mtp(drafts) if drafts else {}), [], 1 + drafts
    mixed_attention.LEAST_KEYS = mixed_attention.LEAST_QUERIES = 17
    with mock.patch.object(attention, "_take", take):
        for length in (3, 20, 20):
            engine.add(engine.prompt(length), 12)
            engine.run(1)
    assert cuts and all(cut == ((2, 2 * tokens, tokens), [tokens, tokens, 20]) for cut in cuts)


@pytest.mark.parametrize(
    ("sizes", "options", "ring", "are_apart"),
    [
        ({}, {}, 16, False),
        ({"linear_num_value_heads": 16, "num_key_value_heads": 2}, {}, 11, False),
        ({"linear_num_value_heads": 48}, {}, 12, False),
        ({"num_key_value_heads": 2}, {}, 16, True),
        ({"linear_num_value_heads": 48}, {"replayssm_buffer_len": 14}, 14, True),
        ({}, mtp(), 20, True),
    ],
    ids=["4B", "0.8B", "27B", "35B", "27B with a length", "4B with drafts"],
)
def test_the_blocks_stay_stocks(tmp_path, sizes, options, ring, are_apart):
    class Laid(Exception):
        pass

    def stop(config, *_):
        raise Laid(config.cache_config.block_size)

    def choose(*given, choose=pages.choose):
        chosen.append(choose(*given))
        return chosen[-1]

    def block(**more):
        with mock.patch("vllm.v1.engine.core.EngineCore._initialize_kv_caches") as later:
            later.side_effect = stop
            with pytest.raises(Laid) as found:
                Engine(model, load_format="dummy", **{"replayssm_buffer_len": 16} | options | more)
        return found.value.args[0]

    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 256}
    heads |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
    heads |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    model = tiny.like_it(tmp_path, **heads | sizes)
    chosen = []
    with (
        mock.patch.object(layer.LayerCore, "try_rings"),
        mock.patch.object(pages, "choose", choose),
    ):
        assert block() == block(use_replayssm=False)
    (layout,) = chosen
    assert (layout.whole.rings.shapes[0][1], bool(layout.apart)) == (ring, are_apart)


def test_fifteen_drafts_by_suffix_are_verified_on_one_checkpoint():
    drafts = {"method": "suffix", "num_speculative_tokens": 15}
    engine = Engine(speculative_config=drafts, replayssm_buffer_len=16)
    assert layer.rings_of(engine.layers[0]).window == 16
    assert error_in(engine, scenarios.whole_chains_of_drafts) < RIGHT
    assert sum(engine.tokens_at_once[9:]) > 2
    with faults.rings_of_eight_tokens():
        assert error_in(engine, scenarios.whole_chains_of_drafts) > SPOILT


@pytest.mark.parametrize("method", ["ngram_gpu", "draft_model", "eagle3", "dflash"])
def test_so_are_those_of_the_other_methods(method, tmp_path, log):
    options = drafting_by(method, 9, tiny.MODEL, tmp_path)
    options["speculative_config"]["attention_backend"] = "TRITON_ATTN"
    engine = Engine(**options, replayssm_buffer_len=16)
    assert layer.rings_of(engine.layers[0]).window and "WARNING" not in log()
    engine.add(engine.prompt(5), 5)
    engine.run()
    assert engine.worst_error() < RIGHT


def test_the_layers_of_a_step_read_a_shared_prefix_by_the_first_ones_groups(tmp_path, log):
    kinds = {"layer_types": ["linear_attention", "full_attention"] * 2, "num_hidden_layers": 4}
    model = tiny.like_it(tmp_path, **kinds)
    variant, shape = prefixes.schedules.ONE, schedules.Shape(1, 1, 32, torch.float16)
    wins = {attention_rival(None): tuning.Comparison("", tuning.always(True))}
    entry = tuning.Entry(variant.schedules(shape, INTERPRETER), wins)
    tuning.users()[variant.key(shape, INTERPRETER)] = entry
    quick_kernels.run_the_kernels_of(prefixes.launcher)  # its reference finds no groups
    engine = Engine(model, block_size=128, use_replayssm=False)
    assert "reads shared prefixes once" in log()

    def two_agents(engine):
        for _ in range(2):
            engine.add(engine.prompt(4), 3)
        engine.run()
        shared = engine.prompt(130)
        for tail in (1, 5):
            engine.add(shared + engine.prompt(tail), 9, frequency_penalty=2)
            engine.run(3)
        engine.run()

    with mock.patch.object(gdn_decode, "paged_attention", wraps=gdn_decode.paged_attention) as spy:
        assert error_in(engine, two_agents) < RIGHT
    calls = [call.kwargs for call in spy.call_args_list if "same_batch" in call.kwargs]
    assert [call["same_batch"] for call in calls] == [False, True] * (len(calls) // 2) != []
    assert calls[-1]["workspace"].view(torch.int32)[prefixes.scratch.GROUPS.value] == 1
    with faults.groups_of_an_earlier_step():
        assert error_in(engine, two_agents) > SPOILT
