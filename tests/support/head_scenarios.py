"""Holds the screened head to vLLM's sampler on logits in fp32, and to the exact distribution."""

import contextlib
from unittest import mock

import torch
from vllm.distributed import tensor_model_parallel_all_gather

from gdn_patch.server import patching
from gdn_patch.server.vllm import host
from support.driving import runner_of

SAMPLED = {"temperature": 1.5, "top_k": 20, "top_p": 0.9}
OURS = [
    {},
    SAMPLED | {"presence_penalty": 1.5, "frequency_penalty": 0.5},
    SAMPLED | {"top_k": 64, "top_p": 1.0, "min_p": 0.3, "logit_bias": {5: 4.0, 6: -9.0}},
    SAMPLED | {"allowed_token_ids": [3, 4, 9], "min_tokens": 3, "stop_token_ids": [9]},
]
STOCKS = [
    {"logprobs": 0},
    {"temperature": 1.0},
    SAMPLED | {"top_k": 65},
    {"repetition_penalty": 1.2},
]


def _rows(output):
    tokens, *counts = output.sampled_token_ids, output.num_sampled, output.num_rejected
    every = zip(*(each.tolist() for each in (tokens, *counts)), strict=True)
    return [(own[:sampled], rejected, len(own)) for own, sampled, rejected in every]


def _mend_empty_draws(ours, stock, batch):
    """A made-up rejection can hit the only token that the filters allow. Stock then draws from
    nothing and gives token 0, while we keep that token.
    """
    starts = batch.cu_num_logits.tolist()
    for (own, *_), (tokens, rejected, _), start in zip(ours, stock, starts, strict=False):
        if rejected and tokens[-1] == 0 and own[-1] == batch.input_ids[start + len(tokens)]:
            tokens[-1] = own[-1]


def _head_of(runner):
    from gdn_patch.server.vllm.head import sampling

    return sampling.HEADS[runner.model]


@contextlib.contextmanager
def compared(driver):
    """Gives a list that gets (ours, stock's) for each request in each step that was ours."""
    runner, pairs = runner_of(driver), []
    head, ours = _head_of(runner), runner.sample
    stock = patching.stock_of(host.class_with("runner", "sample"), "sample")

    def logits(x):
        return tensor_model_parallel_all_gather(x.float() @ head.shard.lm_head.weight.float().T)

    def sample(*given):
        with mock.patch.object(head, "draw", wraps=head.draw) as spy:
            found = ours(*given)
        if spy.called:
            with mock.patch.object(runner.model_state, "compute_sample_logits", logits):
                both = _rows(found[0]), _rows(stock(runner, *given)[0])
            if head.rates is not None:
                _mend_empty_draws(*both, given[1])
            pairs.extend(zip(*both, strict=True))
        return found

    with mock.patch.object(runner, "sample", sample):
        yield pairs


def answer(driver, kinds, tokens):
    for kind in kinds:
        seed = driver.random.getrandbits(62)
        driver.add(driver.prompt(5), tokens, **{"logprobs": None, "seed": seed} | kind)
    driver.run()


def beside_stocks_sampler(driver):
    """Gives how many of our results were stock's, and how many there were."""
    with compared(driver) as pairs:
        for kinds in (*([kind] for kind in OURS), OURS, OURS[1:] + STOCKS[:1]):
            answer(driver, kinds, 60)
        for copies in (2, 5):  # steps of over 16 tokens, with drafts and without
            answer(driver, OURS * copies, 12)
    return sum(ours == stock for ours, stock in pairs), len(pairs)


def after_an_unannounced_change(driver):
    _head_of(runner_of(driver)).shard.lm_head.weight.data.neg_()
    return beside_stocks_sampler(driver)


def after_a_reload(driver):
    driver.engine.collective_rpc("reload_weights")
    return beside_stocks_sampler(driver)


def greedy_answers(driver):
    """Gives the mean number of tokens in a request's step."""
    driver.random.seed(0)
    driver.tokens_at_once = counts = [0] * len(driver.tokens_at_once)
    for batch in (1, 3, 4, 4):
        answer(driver, [{}] * batch, 100)
    return sum(n * count for n, count in enumerate(counts)) / sum(counts)


def _distribution(logits, temperature, top_k, top_p, min_p, logit_bias):
    logits[[*logit_bias]] += logits.new_tensor([*logit_bias.values()])
    best, ids = (logits / temperature).topk(top_k)
    p = best.softmax(0)
    p = p * (p >= min_p * p[0])
    p = p * (p.cumsum(0) - p < top_p * p.sum())
    return torch.zeros_like(logits).index_put((ids,), p / p.sum())


def draws_from_one_state(driver):
    """Gives the chance of counts so far from float64's, by Pearson's test, and their sum."""
    runner = runner_of(driver)
    weight = _head_of(runner).shard.screened.weight
    x = torch.randn(weight.shape[1], generator=torch.Generator().manual_seed(0)).to(weight)
    logits = weight.double() @ x.double()
    lead = {5: (logits.max() - logits[5]).item() + 3}  # a favourite, so that temperature matters
    kind = SAMPLED | {"min_p": 0.05, "logit_bias": lead}
    p = _distribution(logits, **kind).cpu()
    sample = runner.sample

    def from_x(hidden, batch, grammar):
        if batch.num_draft_tokens:  # likely ones, so that some stand and some fall
            drafts = batch.input_ids[: batch.num_tokens]
            drafts.copy_(p.topk(2).indices[torch.arange(len(drafts)) % 2])
        return sample(x.expand_as(hidden).contiguous(), batch, grammar)

    with mock.patch.object(runner, "sample", from_x):
        for _ in range(4):
            answer(driver, [kind] * 4, 400)
    drawn = torch.tensor([x for each in driver.outputs.values() for x in each["tokens"][1:]])
    counts, expected = drawn.bincount(minlength=len(p)), p * len(drawn)
    distance = ((counts - expected).square() / expected).nansum()
    return torch.special.gammaincc(((p > 0).sum() - 1) / 2, distance / 2).item(), len(drawn)


def draws_that_are_too_cold(driver):
    head = _head_of(runner_of(driver))
    draw = head.draw
    with mock.patch.object(head, "draw", lambda *x: draw(*x[:2], 1.15 * x[2], x[3])):
        return draws_from_one_state(driver)
