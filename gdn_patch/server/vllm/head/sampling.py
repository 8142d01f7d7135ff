"""The end of a decode step: from hidden states to tokens and drafts, without all the logits."""

import weakref
from itertools import compress
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from ....features import HEAD
from ....own_kernels import kernels
from ... import patching
from ...core.head import Taken
from ...fallback import or_stock
from ...patching import Function
from .. import host
from .kernel import gdn_decode_sample_kernel
from .shard import Shard

_MOST_K = kernels.head.call.MOST_K


class Wanted(NamedTuple):
    """By the requests of a step."""

    k: int
    processors: list[Any]  # of vLLM's, those that they use


def wanted_by(sampler: Any, requests: Any) -> Wanted | None:
    """None if one of them needs all logits, or more than a bias does to them."""
    states, (biases, penalties, bad_words) = sampler.sampling_states, sampler.logits_processors
    k = numpy.where(states.temperature.np[requests] == 0, 1, states.top_k.np[requests]).max()
    budgets = sampler.thinking_budget_state
    if (
        k > _MOST_K
        or sampler.get_logprobs_dims(requests) is not None
        or (penalties.repetition_penalty.np[requests] != 1).any()
        or (budgets.enabled and budgets.use_thinking_budget[requests].any())
    ):
        return None
    users = biases.use_logit_bias, penalties.use_penalty, bad_words.num_bad_words.np
    is_used = (each[requests].any() for each in users)
    return Wanted(int(k), [*compress(sampler.logits_processors, is_used)])


class Head:
    def __init__(self, runner: Any, shard: Shard, taken: Taken):
        self.shard, self.taken, self.vocabulary = shard, taken, runner.vocab_size
        self.most_drafts: int = runner.num_speculative_steps
        verifier = runner.rejection_sampler
        self.rates = verifier.synthetic_conditional_rates if verifier else None
        self.verifies = bool(verifier) and _verifies_plainly(runner)
        self.output = host.module("sampler output").SamplerOutput
        self.context = host.module("logits context").LogitsContext
        self.requests: list[str] = []  # of the last step
        self.wanted: Wanted | None = None

    def wanted_in(self, sampler: Any, batch: Any, rows: int) -> Wanted | None:
        """None for a step that is stock's. A request's settings can change only with a prompt."""
        if batch.has_prefill:
            self.requests = []
            return None
        if rows not in self.taken.sampled or rows != batch.num_tokens:
            return None
        if batch.req_ids != self.requests:
            self.requests, self.wanted = batch.req_ids, wanted_by(sampler, batch.idx_mapping_np)
        return self.wanted if self.verifies or not batch.num_draft_tokens else None

    def bias(self, processors: list[Any], batch: Any) -> Tensor:
        """What vLLM's own processors make of zeros: each of them only adds, or bars a token."""
        rows = batch.num_tokens
        context = self.context(
            expanded_idx_mapping=batch.expanded_idx_mapping,
            idx_mapping=batch.idx_mapping,
            idx_mapping_np=batch.idx_mapping_np,
            expanded_local_pos=batch.expanded_local_pos,
            input_ids=batch.input_ids[:rows],
            pos=batch.positions[:rows],
            seq_lens_upper_bound_np=batch.seq_lens_cpu_upper_bound.numpy(),
        )
        bias = batch.positions.new_zeros(rows, self.vocabulary, dtype=torch.float32)
        for processor in processors:
            bias = processor.apply(bias, context)
        return bias

    def draw(self, sampler: Any, batch: Any, values: Tensor, ids: Tensor) -> Any:
        states, count = sampler.sampling_states, batch.num_reqs
        width = 1 + self.most_drafts * bool(batch.num_draft_tokens)
        tokens, starts = ids.new_empty(count, width), batch.cu_num_logits
        sampled, rejected = starts.new_empty(count), starts.new_empty(count)
        gdn_decode_sample_kernel[(count,)](
            *(values, ids, batch.idx_mapping, starts, batch.positions, batch.input_ids),
            *(states.temperature.gpu, states.top_k.gpu, states.top_p.gpu, states.min_p.gpu),
            *(states.seeds.gpu, self.rates, tokens, sampled, rejected, ids.shape[1], width),
            LANES=_MOST_K,
            IN_FP64=sampler.use_fp64_gumbel,
            num_warps=1,
        )
        return self.output(
            sampled_token_ids=tokens,
            logprobs_tensors=None,
            num_nans=None,
            num_sampled=sampled,
            num_rejected=rejected,
        )

    def compile(self, runner: Any) -> None:
        """With no word to the other ranks, which may have failed."""
        batch = host.module("step inputs").InputBatch.make_dummy(1, 1, runner.input_buffers)
        screened = self.shard.screened
        x = torch.ones_like(screened.weight[:1])
        screened.topk(x, 1, self.bias([], batch)[:, self.shard.rows])
        self.draw(runner.sampler, batch, *screened.topk(x, 1))
        if self.taken.drafted:
            screened.draft(x)


# By the target's model and the drafter's, so the copies go when those do
HEADS: "weakref.WeakKeyDictionary[Any, Head]" = weakref.WeakKeyDictionary()


def _verifies_plainly(runner: Any) -> bool:
    """Each draft by itself, and as one that the drafter was sure of."""
    verifier = runner.rejection_sampler
    others = verifier.use_block_verification, verifier.enable_adaptive_verification
    return not (any(others) or verifier.fly_window_size) and runner.speculator.draft_logits is None


@or_stock(HEAD)
def _sample(_: Function, runner: Any, hidden: Tensor, batch: Any, grammar: Any) -> Any:
    if (head := HEADS.get(runner.model)) is None:
        return NotImplemented
    head.shard.follow_the_weights()  # for the drafts too, which come next
    sampler, rows = runner.sampler, batch.num_reqs + batch.num_draft_tokens
    if not (wanted := head.wanted_in(sampler, batch, rows)) or grammar is not None:
        return NotImplemented
    bias = head.bias(wanted.processors, batch) if wanted.processors else None
    output = head.draw(sampler, batch, *head.shard.topk(hidden[:rows], wanted.k, bias))
    return output, output.num_sampled, output.num_rejected


@or_stock(HEAD)
def _draft(_: Function, speculator: Any, hidden: Tensor, *__: Any, **___: Any) -> Any:
    head = HEADS.get(speculator.model)
    return (
        head.shard.draft(hidden) if head and len(hidden) in head.taken.drafted else NotImplemented
    )


def _after_a_reload(stock: Function, runner: Any) -> None:
    if head := HEADS.get(runner.model):
        head.shard.is_stale = True
    stock(runner)


def start(runner: Any, head: Head) -> None:
    def load_weights(stock: Function, *arguments: Any, **named: Any) -> Any:
        """Trainers call it behind the runner's back."""
        head.shard.is_stale = True
        return stock(*arguments, **named)

    owner = host.class_with("runner", "sample")
    patching.replace(owner, "on_target_weights_replaced", _after_a_reload)
    patching.replace_on(runner.model, "load_weights", load_weights)
    patching.replace(owner, "sample", _sample)
    HEADS[runner.model] = head
    if head.taken.drafted:
        patching.replace(host.class_with("drafter", "sample_draft"), "sample_draft", _draft)
        HEADS[runner.speculator.model] = head
