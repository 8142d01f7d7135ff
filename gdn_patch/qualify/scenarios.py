"""Traffic that leads an engine through each way in which a state is written, moved or read.

A scenario may give a count. If that is 0, it has not brought about what it is for.
"""

from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

from ..hosts.vllm.names import OFFLOADING
from .driver import Driver


def small_and_large_batches(driver: Driver) -> None:
    for batch in (1, 3, 20):
        for _ in range(batch):
            driver.add(driver.prompt(20), 40)
        driver.run()


def arrivals(driver: Driver) -> None:
    """With one-token prompts too, which vLLM cannot run as decodes."""
    for length in (30, 1, 7, 1, 1, 90, 2, 1, 50):
        driver.add(driver.prompt(length), 40)
        driver.run(3)
    driver.run()


def prefix_hits(driver: Driver) -> None:
    """On a block that decode steps finished, and with a one-token tail or a longer one."""
    first = driver.add(driver.prompt(driver.block - 21), 60)
    driver.run()
    text = driver.outputs[first]["prompt"] + driver.outputs[first]["tokens"]
    for tail in (1, 2, 30):
        driver.add(text[: driver.block + tail], 24)
    driver.run()


def hits_on_a_snapshot(driver: Driver) -> int:
    """Taken while decoding. A text that looped would hide tokens that the snapshot lacks."""
    end, names = 2 * driver.block, []
    for short in range(8, 32, 4):
        names.append(driver.add(driver.prompt(end - short), 50, frequency_penalty=2))
        driver.run(1 if short < 20 else 100)
    texts = [driver.outputs[name]["prompt"] + driver.outputs[name]["tokens"] for name in names]
    driver.outputs = {}
    for tail in (1, 2, 9):
        for text in texts:
            driver.add(text[: end + tail], 12)
        driver.run()
    return sum(output["cached"] >= end for output in driver.outputs.values())


def hits_on_a_prompts_checkpoint(driver: Driver) -> None:
    """The second prompt starts from the first one's checkpoint, and leaves the third's."""
    text = driver.prompt(2 * driver.block + 30)
    for length in (driver.block + 50, len(text), 2 * driver.block + 1):
        driver.add(text[:length], 24)
        driver.run(5)
    driver.run()


def _hits_after_a_chunk_of_one_token(
    driver: Driver, end: int, more: int, meanwhile: Callable[[], object] = lambda: None
) -> int:
    """That chunk runs as a decode, and ends where the state is kept. Gives the hits on it."""
    texts = [driver.prompt(end + more) for _ in range(4)]
    for text in texts:
        driver.add(text, 3)
    settings = driver.scheduler.scheduler_config
    with mock.patch.object(settings, "long_prefill_token_threshold", end - 1):
        driver.run(1)
    driver.run()
    meanwhile()
    tails = zip(texts, (0, 1, 2, 9), strict=True)
    names = [driver.add(text[: end + 2] + driver.prompt(tail), 6) for text, tail in tails]
    driver.run()
    return sum(driver.outputs[name]["cached"] == end for name in names)


def hits_within_a_block(driver: Driver) -> int:
    unit = driver.config.cache_config.prefix_match_unit
    return _hits_after_a_chunk_of_one_token(driver, -(-8 // unit) * unit, min(unit, 3))


def hits_on_offloaded_states(driver: Driver) -> int:
    def forget() -> None:
        driver.add(driver.prompt(2), 20)  # the copies go on beside later steps
        driver.run()
        driver.engine.reset_prefix_cache()

    return _hits_after_a_chunk_of_one_token(driver, driver.block, 3, forget)


def agents(driver: Driver) -> int:
    """They begin alike, so vLLM keeps the state where they part. Gives the turns that hit."""
    shared = driver.prompt(driver.block + driver.block // 2 + 5)
    driver.add(shared, 1)
    texts = [shared + driver.prompt(3 + 7 * number) for number in range(5)]
    for _ in range(2):
        names = []
        for text in texts:
            driver.run(2)
            names.append(driver.add(text, 14, frequency_penalty=2))
        driver.run()
        answers = [driver.outputs[name] for name in names]
        texts = [x["prompt"] + x["tokens"] + driver.prompt(4) for x in answers]
    return sum(answer["cached"] > 0 for answer in answers)


def long_prompts_in_chunks(driver: Driver) -> None:
    for length in (20, 460, 333, 2 * driver.block):
        driver.add(driver.prompt(length), 24)
    with mock.patch.object(driver.scheduler, "max_num_scheduled_tokens", 101):
        driver.run()


def one_token_chunks(driver: Driver) -> None:
    driver.add(driver.prompt(20), 60)
    driver.run(4)
    driver.add(driver.prompt(24), 24)
    for budget, count in ((16, 1), (1, 5)):
        budget += driver.decode_tokens  # for the first request
        with mock.patch.object(driver.scheduler, "max_num_scheduled_tokens", budget):
            driver.run(count)
    driver.run()


def across_blocks(driver: Driver) -> None:
    """Together, and then alone."""
    for short in range(1, 13):
        driver.add(driver.prompt(driver.block - 3 * short), driver.block + 50)
    driver.run()
    for short in range(40, 44):
        driver.add(driver.prompt(driver.block - short), 80, frequency_penalty=short % 2)
        driver.run()


def steady_decoding(driver: Driver) -> None:
    """Across the ends of blocks."""
    for batch in (1, 3, 12):
        for short in range(batch):
            driver.add(driver.prompt(driver.block - 9 - 5 * short), 70 + short % 3 * 20)
        driver.run()


def preemption(driver: Driver) -> int:
    """The requests outgrow the cache."""
    for _ in range(24):
        driver.add(driver.prompt(driver.block - driver.random.randint(4, 30)), 48)
    scheduler = driver.scheduler
    with (
        driver.short_of_blocks(),
        mock.patch.object(scheduler, "_preempt_request", wraps=scheduler._preempt_request) as spy,
    ):
        driver.run()
    return spy.call_count


def reused_slots(driver: Driver) -> None:
    """After aborts in mid-cycle, and often enough that every free slot is used again."""
    with driver.short_of_blocks():
        for _ in range(6):
            names = [driver.add(driver.prompt(12), 100) for _ in range(8)]
            driver.run(9)
            driver.engine.abort_request(names)
        for length in (1, 2, 12, 40) * 2:
            driver.add(driver.prompt(length), 24)
        driver.run()


def streaming_input(driver: Driver) -> int:
    """Sessions take further input in mid-cycle."""
    driver.take_turns([(20,) * 6, (1, 2, 9) * 2, (9, 1, 2) * 2])
    return sum(len(found["tokens"]) == 12 for found in driver.outputs.values())


def seeded_sampling(driver: Driver) -> int:
    """Gives the number of answers that came out the same a second time."""
    prompts, answers = [driver.prompt(20) for _ in range(6)], []
    for _ in range(2):
        sampling = {"temperature": 1.0, "top_k": 20, "top_p": 0.95}
        names = [driver.add(x, 30, None, seed=n, **sampling) for n, x in enumerate(prompts)]
        driver.run()
        answers.append([driver.outputs[name]["tokens"] for name in names])
    return sum(first == second for first, second in zip(*answers, strict=True))


def without_logprobs(driver: Driver) -> int:
    """Only such requests can do without all logits. Of 16 of each kind, gives the fewest that
    were answered as with logprobs.
    """
    sampled = {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "min_p": 0.02}
    biased = {"presence_penalty": 1.5, "logit_bias": {1: 3.0, 2: 3.0, 3: 3.0}}
    at_once, same = min(max(16 // driver.step_tokens, 1), 4), []
    for sampling in ({}, sampled, sampled | biased):
        count, prompts = 0, [*enumerate(driver.prompt(12) for _ in range(16))]
        for first in range(0, len(prompts), at_once):
            rounds = []
            for logprobs in (0, None):
                more: dict[str, Any] = {**sampling, "logprobs": logprobs}
                rounds.append(
                    [driver.add(x, 4, seed=n, **more) for n, x in prompts[first:][:at_once]]
                )
                driver.run()
            for full, screened in zip(*rounds, strict=True):
                count += driver.outputs[full]["tokens"] == driver.outputs.pop(screened)["tokens"]
        same.append(count)
    return min(same)


def prompts_among_decodes(driver: Driver) -> None:
    """A prompt's last token comes after a new prompt of 4."""
    with mock.patch.object(driver.scheduler.scheduler_config, "long_prefill_token_threshold", 4):
        for length in (4, 9, 4, 4, 5, 4, 9, 2, 4):
            driver.add(driver.prompt(length), 20)
            driver.run(1)
        driver.run()


def a_tail_as_long_as_a_speculative_step(driver: Driver) -> None:
    """Whole blocks, and then as many tokens as a row with drafts has. Again, from the cache."""
    texts = [driver.prompt(2 * driver.block + 17) for _ in range(5)]
    for blocks, more in ((1, 0), (1, 0), (2, 0), (2, 0), (2, 1), (2, -1)):
        for text in texts:
            driver.add(text[: blocks * driver.block + driver.step_tokens + more], 12)
        driver.run(3 if more else 100)
    driver.run()


def whole_chains_of_drafts(driver: Driver) -> None:
    """Each answer repeats one token, which any drafter that looks at the text will foresee."""
    for token in range(3):
        prompt = driver.prompt(5 + token) + [token] * 2 * driver.step_tokens
        driver.add(prompt, 4 * driver.step_tokens, logit_bias={token: 100.0})
    driver.run()


def _beside_plain_requests(driver: Driver, extra: str) -> None:
    for number in range(8):
        driver.add(driver.prompt(20), 40, extra if number % 2 == 0 else None)
        driver.run(30 if number == 0 else 2)
    driver.run()


def images(driver: Driver) -> None:
    _beside_plain_requests(driver, "image")


def lora(driver: Driver) -> None:
    _beside_plain_requests(driver, "lora")


def sleep_and_wake(driver: Driver) -> None:
    driver.engine.sleep(1)
    driver.engine.wake_up()
    small_and_large_batches(driver)


def reloaded_weights(driver: Driver) -> None:
    driver.engine.collective_rpc("reload_weights")
    small_and_large_batches(driver)


class Scenario(NamedTuple):
    run: Callable[[Driver], int | None]
    applies: Callable[[Any], object] = lambda config: True
    is_optional: bool = False  # stock itself cannot do it with every model


def _caches(config: Any) -> bool:
    return config.cache_config.enable_prefix_caching


def _matches_within_blocks(config: Any) -> bool:
    cache = config.cache_config
    unit = cache.prefix_match_unit or 0
    return _caches(config) and 0 < unit < max(cache.block_size, cache.mamba_block_size)


def _offloads(config: Any) -> bool:
    connector = getattr(config.kv_transfer_config, "kv_connector", None)
    return _caches(config) and connector == OFFLOADING


def _drafts(config: Any) -> int:
    return config.num_speculative_tokens


def _sees(config: Any) -> bool:
    media = config.model_config.multimodal_config
    return bool(media and media.get_limit_per_prompt("image"))


SCENARIOS = {
    scenario.run.__name__: scenario
    for scenario in (
        *map(Scenario, (small_and_large_batches, arrivals, long_prompts_in_chunks)),
        *(Scenario(run, _caches) for run in (prefix_hits, hits_on_a_snapshot)),
        *(Scenario(run, _caches) for run in (hits_on_a_prompts_checkpoint, agents)),
        Scenario(hits_within_a_block, _matches_within_blocks),
        Scenario(hits_on_offloaded_states, _offloads),
        *map(Scenario, (one_token_chunks, across_blocks, steady_decoding, preemption)),
        *map(Scenario, (reused_slots, seeded_sampling, without_logprobs, streaming_input)),
        *(Scenario(run, _drafts) for run in (prompts_among_decodes, whole_chains_of_drafts)),
        Scenario(a_tail_as_long_as_a_speculative_step, _drafts),
        Scenario(images, _sees, is_optional=True),
        Scenario(lora, lambda config: config.lora_config, is_optional=True),
        Scenario(sleep_and_wake, lambda config: config.model_config.enable_sleep_mode, True),
        Scenario(reloaded_weights, is_optional=True),
    )
}
