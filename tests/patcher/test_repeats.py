"""Whatever a scheduler does, a graph finds in its buffers what stock would have put there.

The runner's step and its input kernels are vLLM's own. The block tables and the model state are
stand-ins, which write where the real ones do.
"""

import dataclasses
import enum
import functools
import logging
import random
from collections import Counter
from types import SimpleNamespace as Bag
from unittest import mock

import numpy
import pytest
import torch
import triton

from gdn_patch.hosts import vllm
from gdn_patch.server import rebind
from gdn_patch.server.seam import Loaded
from gdn_patch.server.vllm import attention_choice, repeats
from support import stub_worker, stubs
from support.numerics import DEVICE
from support.stub_worker import ROW, module

pytestmark = pytest.mark.download

ROWS, BLOCK, PAGE = 4, 8, 5  # a page of attention need not end with a block of states
Mode = enum.Enum("Mode", "NONE PIECEWISE FULL")


def of_vllm(role, name, **functions):
    members = {name: stubs.as_vllms(name, function) for name, function in functions.items()}
    return type(name, (), members | {"__module__": ROW.modules[role]})


def gather_block_tables(tables, rows, **_):
    tables.seen["pages"] = [list(tables.pages[row]) for row in rows.tolist()]
    return ("the buffers",)


def compute_slot_mappings(tables, rows, starts, positions, num_tokens_padded):
    tables.seen["slots"] = positions.tolist(), num_tokens_padded
    return "the buffer"


def preprocess_state(state, batch, *_):
    state.calls["moves"] += 1
    for row, length in zip(batch.idx_mapping_np, batch.seq_lens.tolist(), strict=False):
        state.seen["live", row] = (length - 1) // BLOCK


def prepare_attn(state, batch, mode, tables, slots, groups, cache, for_capture):
    names = [group.name for each in groups for group in each]
    state.calls.update(names)
    if "states" in names:
        state.seen["states"] = ((batch.seq_lens - 1) // BLOCK).tolist(), batch.req_ids
    if not attention_choice.in_graphs.get(batch.num_reqs_after_padding):
        state.seen["plan"] = batch.seq_lens.tolist()
    return dict.fromkeys(names)


def to_device(numbers, device=None, dtype=None, out=None):
    staged = torch.tensor(numbers, device=DEVICE, dtype=dtype)
    return staged if out is None else out.copy_(staged)


def dispatch(_, requests, tokens, *__, max_query_len, **___):
    padded = requests + (requests == 3)
    full = Bag(cg_mode=Mode.FULL, num_reqs=padded, num_tokens=padded)
    found = full if max_query_len == 1 else Bag(cg_mode=Mode.NONE, num_reqs=None, num_tokens=tokens)
    return Bag(**vars(found), num_ubatches=1, max_query_len=None, num_active_loras=0), None


def make_runner(backend=vllm.FLASH_METADATA):
    runner, seen = object.__new__(module("runner").GPUModelRunner), {}
    state = module("model state").MambaHybridModelState()
    vars(state).update(
        **{"seen": seen, "calls": Counter(), "prefix_caching": True},
        **{"_mamba_ctx": Bag(block_size=BLOCK), "num_new_sampled_tokens_per_step": 1},
        prepare_inputs=lambda *_: {},
    )
    functions = gather_block_tables, compute_slot_mappings
    tables = of_vllm("block tables", "BlockTables", **{f.__name__: f for f in functions})()
    vars(tables).update(
        **{"seen": seen, "pages": {}, "has_sliding_window_groups": False},
        **{"apply_staged_writes": tuple, "get_dummy_slot_mappings": bool},
        get_dummy_block_tables=lambda _: seen.update(pages=None) or (),
    )
    builders = of_vllm("metadata", "Builder", build=print)(), of_vllm("layer", backend)()
    kinds = zip(("states", "attention"), (Bag(mamba_type=1), Bag()), builders, strict=True)
    config = stub_worker.config()
    vars(config).update(speculative_config=None, kv_transfer_config=None)
    vars(config).update(use_replayssm_trackers=False)
    vars(config.parallel_config).update(data_parallel_rank=0, enable_elastic_ep=False)
    zeros = functools.partial(torch.zeros, dtype=torch.int32, device=DEVICE)
    requests = Bag(
        req_id_to_index={str(row): row for row in range(ROWS)},
        **{name: Bag(gpu=zeros(ROWS)) for name in ("num_computed_tokens", "prefill_len")},
        **{"last_sampled_tokens": zeros(ROWS), "draft_tokens": zeros(ROWS, 0)},
        **{"all_token_ids": Bag(gpu=None), "next_prefill_tokens": None},
        num_computed_tokens_np=numpy.zeros(ROWS, numpy.int32),
    )
    absent = ("encoder_cache", "aux_output_connector", "pcp_manager", "lora_config", "use_pp")
    absent += ("is_encoder_decoder", "ubatch_runner", "adaptive_verification", "fast_prefill")
    absent += ("uses_inputs_embeds", "use_aux_hidden_state_outputs")
    ignored = ("draft_tokens_handler", "update_pp_decode_requests", "finish_requests", "eplb")
    ignored += ("add_requests", "update_requests", "kv_connector", "step_timing", "kv_cache_config")
    hidden = mock.Mock(return_value=zeros(0))
    vars(runner).update(
        **dict.fromkeys(absent) | {name: mock.Mock() for name in ignored},
        **{"model_state": state, "block_tables": tables, "req_states": requests, "seen": seen},
        **{"vllm_config": config, "parallel_config": config.parallel_config, "device": DEVICE},
        **{"max_num_reqs": ROWS, "max_model_len": 999, "decode_query_len": 1, "dcp_size": 1},
        **{"is_first_pp_rank": True, "is_last_pp_rank": True, "model": hidden},
        attn_groups=[[Bag(name=n, kv_cache_spec=s, metadata_builders=[b])] for n, s, b in kinds],
        input_buffers=module("step inputs").InputBuffers(ROWS, 64, DEVICE),
        cudagraph_manager=Bag(run_fullgraph=hidden),
        observability_config=Bag(cudagraph_metrics=False),
        model_config=Bag(rswa_window=None),
    )
    return runner


class Scheduler:
    """Gives the same steps to several runners, and does what sampling would."""

    def __init__(self, runners, seed=0):
        self.runners, self.random = runners, random.Random(seed)
        self.computed, self.prompts, self.pages = {}, {}, 0

    def step(self, rows, new=(), dummy=False):
        self.computed |= dict.fromkeys(new, 0)
        self.prompts |= {row: self.random.randint(1, 7) for row in new}
        counts = {row: min(max(self.prompts[row] - self.computed[row], 1), 3) for row in rows}
        old = [row for row in rows if row not in new and not dummy]
        added = {}
        for row in rows:
            self.pages += 1
            before, after = ((self.computed[row] + n - 1) // PAGE for n in (0, counts[row]))
            added[row] = ([self.pages],) if before != after else None
        output = Bag(
            num_scheduled_tokens={str(row): counts[row] for row in rows},
            **{"total_num_scheduled_tokens": sum(counts.values()), "scheduled_new_reqs": new},
            scheduled_cached_reqs=Bag(
                req_ids=[str(row) for row in old],
                num_computed_tokens=[self.computed[row] for row in old],
                new_block_ids=[added[row] for row in old],
            ),
            **{"scheduled_spec_decode_tokens": {}, "skip_drafts": False, "finished_req_ids": ()},
            has_structured_output_requests=self.random.random() < 0.5,
            num_spec_tokens_to_schedule=0,
        )
        tokens = torch.tensor(self.random.choices(range(999), k=ROWS))
        for runner in self.runners:
            if not dummy:
                self.tell(runner, new, added, tokens)
            runner.execute_model(output, dummy_run=dummy)
        self.computed |= {row: self.computed[row] + counts[row] * (not dummy) for row in rows}

    def tell(self, runner, new, added, tokens):
        requests, pages = runner.req_states, runner.block_tables.pages
        pages |= {row: [] for row in new}
        for row in added:
            pages[row] += added[row] or ()
        computed, prompts = (
            numpy.array([known.get(row, 0) for row in range(ROWS)], numpy.int32)
            for known in (self.computed, self.prompts)
        )
        requests.num_computed_tokens_np, requests.prefill_len.np = computed, prompts
        requests.num_computed_prefill_tokens = numpy.minimum(computed, prompts)
        to_device(computed, out=requests.num_computed_tokens.gpu)
        to_device(prompts, out=requests.prefill_len.gpu)
        requests.last_sampled_tokens.copy_(tokens)


def all_that_is_read(runner):
    step = runner.execute_model_state
    fields = dataclasses.fields(step.input_batch)
    found = {field.name: getattr(step.input_batch, field.name) for field in fields}
    found |= {("buffer", name): x for name, x in vars(runner.input_buffers).items()}
    plain = {name: x.tolist() if hasattr(x, "tolist") else x for name, x in found.items()}
    return plain | runner.seen | {"metadata": step.attn_metadata}


@pytest.fixture
def ours(env, monkeypatch):
    with stub_worker.among_stubs(env, monkeypatch), mock.patch.dict(attention_choice.in_graphs):
        vars(module("runner")).update(
            **{"CUDAGraphMode": Mode, "dispatch_cg_and_sync_dp": dispatch},
            build_slot_mappings_by_layer=mock.Mock(),
            **{"async_tensor_h2d": to_device, "set_forward_context": mock.MagicMock()},
            **{"prepare_prefill_inputs": mock.Mock(), "envs": Bag(VLLM_MOE_SKIP_PADDING=True)},
        )
        module("step inputs").random_uuid = str
        module("runner").cdiv = module("step inputs").cdiv = triton.cdiv
        module("model state").MambaHybridModelState = of_vllm(
            *("model state", "State"),
            **{"prepare_attn": prepare_attn, "preprocess_state": preprocess_state},
            postprocess_state=lambda state: state.calls.update(["copies"]),
        )
        repeats.layer_init(Loaded(vllm.VLLM, ROW, [], {}), mock.Mock())(None)
        yield make_runner()


def decode(runner, steps=24):
    """Gives the counts of the model state's calls."""
    (scheduler := Scheduler([runner])).step([0], new=[0])
    for _ in range(steps):
        scheduler.step([0])
        runner.model_state.postprocess_state()
    return runner.model_state.calls


@pytest.mark.parametrize("seed", range(2))
def test_every_step_finds_what_stock_would_give_it(ours, seed):
    vars(stock := make_runner())[repeats._STEPS] = None
    attention_choice.in_graphs |= {1: True, 2: False}
    scheduler, luck, rows = Scheduler([ours, stock], seed), random.Random(seed), []
    for step in range(120):
        new = []
        if not rows or luck.random() < 0.1:
            rows = luck.sample(range(ROWS), luck.choice([1, 1, 2, 3]))
            new = [row for row in rows if row not in scheduler.computed or luck.random() < 0.4]
        elif step % 17 == 0:
            new = rows[:1]  # as with streaming input
        elif step % 11 == 0:
            scheduler.step([0] if 0 in scheduler.computed else rows, dummy=True)
        elif step % 13 == 0:  # a capture
            batch = Bag(seq_lens=torch.zeros(1), req_ids=[], num_reqs_after_padding=1)
            for runner in (ours, stock):
                arguments = Mode.NONE, (), (), runner.attn_groups, None
                runner.model_state.prepare_attn(batch, *arguments, for_capture=True)
        scheduler.step(rows, new)
        assert all_that_is_read(ours) == all_that_is_read(stock), step
    assert ours.model_state.calls["states"] < 0.8 * stock.model_state.calls["states"]


@pytest.mark.parametrize(
    ("backend", "is_ours", "plans"),
    [(vllm.FLASH_METADATA, True, False), (vllm.FLASH_METADATA, False, True), ("Other", True, True)],
)
def test_the_hosts_attention_still_plans_each_step(ours, backend, is_ours, plans):
    attention_choice.in_graphs[1] = is_ours
    calls = decode(make_runner(backend))
    assert calls["states"] == calls["moves"] <= 11 and not calls["copies"]
    assert calls["attention"] == (25 if plans else calls["states"])


@pytest.mark.parametrize(
    ("owner", "name", "value", "word"),
    [
        ("vllm_config", "speculative_config", Bag(), "drafts"),
        ("vllm_config", "kv_transfer_config", Bag(), "connector"),
        ("parallel_config", "pipeline_parallel_size", 2, "only tensor"),
        ("parallel_config", "data_parallel_size", 2, "only tensor"),
        ("block_tables", "has_sliding_window_groups", True, "window"),
        ("block_tables", "gather_block_tables", mock.Mock(), "other code has replaced gather"),
    ],
)
def test_it_stays_out_where_more_changes_between_steps(ours, caplog, owner, name, value, word):
    setattr(getattr(ours, owner), name, value)
    with caplog.at_level(logging.INFO):
        assert decode(ours, 6) == {"moves": 7, "states": 7, "attention": 7, "copies": 6}
    assert "runs without repeated steps" in caplog.text and word in caplog.text


def test_a_subclass_of_the_model_state_keeps_its_steps(ours):
    ours.model_state.__class__ = type("Subclass", (type(ours.model_state),), {})
    assert decode(ours, 6)["states"] == 7


def test_after_a_failure_or_a_restore_stock_takes_over(ours, caplog):
    with mock.patch.object(repeats.copy, "copy", side_effect=RuntimeError("broken")):
        assert decode(ours, 12)["states"] == 13
    assert "leaves repeated steps to vLLM from now on" in caplog.text
    rebind.restore_all()
    assert not rebind._is_ours(type(ours).execute_model)
