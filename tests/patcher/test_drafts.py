"""Speculation on vLLM's real metadata, conv and trackers. tests/engine has the real engine."""

import dataclasses
import os
import sys
import weakref
from types import ModuleType
from types import SimpleNamespace as Bag
from unittest import mock

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gdn_decode import reference
from gdn_decode.tuning import always
from gdn_patch.hosts import vllm
from gdn_patch.measure.accuracy import in_float64
from gdn_patch.server import rebind
from gdn_patch.server.seam import Loaded
from gdn_patch.server.vllm import boundaries, folds, lean, qwen3_next
from support import stub_worker
from support.envs import edit
from support.numerics import DEVICE, slots
from support.stub_worker import BLOCK, ROW, WINDOW, module

pytestmark = pytest.mark.download

DRAFTS = 2


class Host(stub_worker.Worker):
    """Two requests in slots 1 and 2, whose snapshots go to 3 and 4."""

    def __init__(self):
        super().__init__()
        module("conv").current_platform = Bag(is_arch_support_pdl=bool)
        module("metadata").async_tensor_h2d = lambda x, device: x.to(device)
        module("metadata").compute_causal_conv1d_metadata = lambda *_, **__: [None] * 3
        lean.attach(self.loaded)

    def build(self, wish):
        os.environ["GDN_DECODE_DEFERRED_WRITES"] = "1"
        assert self.load(stub_worker.config(wish, DRAFTS)) == (True, True)
        layer = self.layer
        # Slots are not zeroed, and their trackers are the last user's.
        shapes = layer.get_state_shape()
        layer.kv_cache = [torch.full((5, *s), torch.nan, device=DEVICE) for s in shapes]
        layer._replayssm_ring_start, layer._replayssm_prev_num_accepted = slots(*[3] * 10).view(
            2, 5
        )
        self.table = slots(3, 1, 4, 2).view(2, 2)
        self.state._is_prefilling_gpu = torch.zeros(2, dtype=torch.bool, device=DEVICE)
        groups = [([layer], Bag(block_size=BLOCK), self.table)]
        self.trackers = module("ring counts").ReplaySSMModelContext.create(groups, 2, True)
        self.computed, self.accepted = numpy.zeros(2, int), slots(1, 1)
        self.exact = in_float64(self.x)

    def metadata(self, starts, drafts):
        builder = object.__new__(module("metadata").GDNAttentionMetadataBuilder)
        vars(builder).update(
            **{"use_spec_decode": True, "num_spec": DRAFTS, "_adaptive_verification": False},
            **{"use_full_cuda_graph": False, "use_replayssm": True},
            mamba_aligned_state_indices=self.table[:, 1:],
            gdn_prefill_backend="flashinfer",  # which has no tables
            checkpoint_builder=Bag(build=lambda *_: None),
        )
        module("metadata").split_decodes_and_prefills = lambda *_, **__: (0, 2, 0, 0)
        batch = Bag(
            **{"query_start_loc": starts, "query_start_loc_cpu": starts.cpu(), "num_reqs": 2},
            **{"num_actual_tokens": int(starts[-1]), "is_prefilling": None, "replace": dict},
            seq_lens_cpu_upper_bound=starts.diff().cpu(),
            compute_num_computed_tokens=lambda: slots(*self.computed),
        )
        return builder.build(0, batch, self.accepted, torch.tensor(drafts))

    def step(self, *rows):
        """A row is a prompt's length, or (tokens, accepted)."""
        lengths, kept = zip(
            *(row if type(row) is tuple else (row, row) for row in rows), strict=True
        )
        drafts = [row[0] - 1 if type(row) is tuple else -1 for row in rows]
        starts, token = slots(0, lengths[0], sum(lengths)), self.inputs.token(sum(lengths))
        token["out"] = token["out"][:, 0]
        exact = self.exact | in_float64(token) | {"indices": self.table[:, 1]}
        exact["has_initial_state"] = slots(*self.computed) > 0
        drafted = {name: exact[name].clone() for name in ("state", "conv_state")}
        expected = reference.prefill_step(**exact | drafted, cu_seqlens=starts).clone()
        for row in (0, 1):
            own = {name: exact[name][row, None] for name in ("indices", "has_initial_state")}
            first, to_boundary = int(starts[row]), BLOCK - self.computed[row]
            own |= {"checkpoint_offsets": slots(max(to_boundary, 0))}
            own |= {"checkpoint_indices": self.table[row, :1]}
            reference.prefill_step(**exact | own, cu_seqlens=slots(first, first + kept[row]))

        self.context = Bag(attn_metadata={"0": self.metadata(starts, drafts)})
        self.state.prepare_attn(Bag(query_start_loc=starts, num_computed_tokens_np=self.computed))
        self.layer._forward_core(token["mixed_qkv"], token["b"], token["a"], token["out"])
        torch.testing.assert_close(token["out"].double(), expected, rtol=0, atol=1e-4)
        self.computed = self.computed + kept
        self.accepted = slots(*(row[1] if type(row) is tuple else 1 for row in rows))
        self.trackers.postprocess(
            **{"idx_mapping": None, "query_metadata_is_cumulative": True, "num_reqs": 2},
            **{"num_computed_tokens": slots(*self.computed), "num_computed_is_post_step": True},
            **{"num_accepted_tokens": self.accepted, "live_cols": slots(1, 1)},
            query_metadata=self.state._replayssm_query_start_loc,
            is_prefilling=self.state._is_prefilling_gpu,
        )
        # vLLM resets a prompt's blocks, but here the live slot never moves to them.
        self.layer._replayssm_prev_num_accepted[1:3] *= ~self.state._is_prefilling_gpu


@pytest.fixture
def host(env, monkeypatch):
    monkeypatch.setattr(lean, "ours_runs", lambda *_: always(True))
    with stub_worker.among_stubs(env, monkeypatch):
        yield Host()


def test_rejections_folds_resumed_prompts_and_snapshots_are_right(host):
    host.build("unsaid")
    assert host.layer.kv_cache[2].shape[2] == WINDOW + DRAFTS + 1
    for rows in [
        (3, 2),
        ((3, 2), (1, 1)),
        ((2, 1), 2),  # resumes, with a token in its ring
        ((3, 3), (1, 1)),  # folds, and crosses the boundary
        ((1, 1), (1, 1)),
        (2, (3, 2)),  # a prompt comes first
        ((3, 1), (3, 3)),
    ]:
        host.step(*rows)
    snapshots = host.layer.kv_cache[1][3:].double()
    torch.testing.assert_close(snapshots, host.exact["state"][3:], rtol=0, atol=1e-4)
    (folder,) = map(weakref.ref, vars(host.layer.kv_cache[1])[folds.FOLDERS].values())
    host.layer.kv_cache = []  # as after vLLM has measured its memory
    assert folder() is None


def test_vllms_kernels_never_take_over(host):
    host.build("yes")
    rebind.restore_all()
    host.context = Bag(attn_metadata={"0": Bag(num_decodes=1)})
    with pytest.raises(RuntimeError, match="cannot read gdn-decode's rings"):
        host.layer._forward_core(*[None] * 4)


@given(st.integers(1, 15), st.integers(1, 3), st.sampled_from([16, 64, 192]))
def test_a_step_counts_as_mid_block_only_if_no_rejections_could_move_or_snapshot_it(
    k, depth, block
):
    config, quiet = Bag(num_speculative_tokens=k, max_concurrent_batches=depth), 0
    batch = Bag(has_prefill=False, num_scheduled_tokens=numpy.array([k + 1]))
    for hoped in range(1, 3 * block):
        batch.num_computed_tokens_np = numpy.array([hoped])
        if boundaries.is_mid_block(batch, config, block):
            quiet += 1
            least = max(hoped - (depth - 1) * k, 1)
            # From the last token that is surely in the state, to the count after this step
            assert (least - 1) // block == (hoped + k + 1) // block
    assert quiet >= 3 * (block - (depth + 1) * (k + 1) - 2)
    batch.has_prefill, batch.num_computed_tokens_np = True, numpy.array([1])
    assert not boundaries.is_mid_block(batch, config, 4096)


def test_qwen3_next_passes_the_configs_check_only_with_the_flag_until_unpatch():
    defaults = ModuleType("vllm_defaults")
    owner = type("Defaults", (), {"verify_and_update_config": classmethod(lambda *_: None)})
    setattr(defaults, vllm.HYBRID_DEFAULTS, owner)

    def admitted(architecture=vllm.QWEN3_NEXT, replay=True):
        info = dataclasses.make_dataclass("Info", ["supports_replayssm"], frozen=True)(False)
        model, cache = Bag(architecture=architecture, _model_info=info), Bag(use_replayssm=replay)
        config = Bag(model_config=model, cache_config=cache)
        owner.verify_and_update_config(config)
        return model._model_info.supports_replayssm

    with mock.patch.dict(sys.modules, vllm_defaults=defaults):
        qwen3_next.attach(Loaded(vllm.VLLM, ROW, [], vars(defaults)))
        assert admitted() and not (admitted("Other") or admitted(replay=False))
        rebind.restore_all()
    assert not admitted()


@pytest.mark.parametrize(
    ("role", "old", "new"),
    [
        ("ring counts", "query_len > LOGICAL_WINDOW", "query_len >= LOGICAL_WINDOW"),
        ("state copies", "(get_temporal_copy_spec,) * 3", "(get_temporal_copy_spec,) * 2"),
        ("state layers", "        return 0\n", "        return 1\n"),
        ("next model", "            num_spec,\n", "            0,\n"),
    ],
)
def test_no_force_puts_it_beside_other_code(env, role, old, new):
    edit(vllm.VLLM.source_path(env.package, ROW.modules[role]), old, new)
    env.cli("apply", "--force")
    refused = env.status()["not_replaced"]
    assert "lean step" not in refused and (vllm.SPECULATION.name in refused) == (
        role != "next model"
    )
    assert (vllm.NEXT_REPLAY.name in refused) == (role != "ring counts")
