"""Runs vLLM's sampler, on logits in fp32, beside each step of the screened head."""

import contextlib
from unittest import mock

from gdn_patch.server import patching
from gdn_patch.server.vllm import host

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


def runner_of(driver):
    return driver.engine.engine_core.engine_core.model_executor.driver_worker.model_runner


def _rows(output):
    tokens, *counts = output.sampled_token_ids, output.num_sampled, output.num_rejected
    every = zip(*(each.tolist() for each in (tokens, *counts)), strict=True)
    return [(own[:sampled], rejected, len(own)) for own, sampled, rejected in every]


@contextlib.contextmanager
def compared(driver):
    """Gives a list that gets (ours, stock's) for each request in each step that was ours."""
    from gdn_patch.server.vllm.head import sampling

    runner, pairs = runner_of(driver), []
    head, ours = sampling.HEADS[runner.model], runner.sample
    stock = patching.stock_of(host.class_with("runner", "sample"), "sample")

    def logits(x):
        return x.float() @ head.shard.lm_head.weight[: runner.vocab_size].float().T

    def sample(*given):
        with mock.patch.object(head, "draw", wraps=head.draw) as spy:
            found = ours(*given)
        if spy.called:
            with mock.patch.object(runner.model_state, "compute_sample_logits", logits):
                pairs.extend(zip(_rows(found[0]), _rows(stock(runner, *given)[0]), strict=True))
        return found

    with mock.patch.object(runner, "sample", sample):
        yield pairs


def answer(driver, kinds, tokens):
    for kind in kinds:
        seed = driver.random.getrandbits(62)
        driver.add(driver.prompt(5), tokens, **{"logprobs": None, "seed": seed} | kind)
    driver.run()
