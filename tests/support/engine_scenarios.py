"""Drives a real vLLM engine step by step: engine_scenarios.py JOB_JSON RESULT_FILE"""

import json
import random
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import cache_audit
import torch
import vllm

import gdn_decode
import gdn_patch
from benchmarks import baselines
from gdn_patch.server.vllm import (
    boundaries,
    drafts,
    folds,
    layer,
    lean,
    repeats,
    step,
    switching,
    trackers,
)

VOCABULARY = 256


class Driver:
    def __init__(self, model, options):
        self.engine = vllm.LLM(model, **options).llm_engine
        self.scheduler = self.engine.engine_core.engine_core.scheduler
        self.block = self.scheduler.cache_config.block_size
        always_drafts = options.get("speculative_config", {}).get("method") == "mtp"
        self.decode_tokens = 1 + always_drafts * self.engine.vllm_config.num_speculative_tokens
        self.random, self.outputs, self.tokens_at_once = random.Random(0), {}, [0] * 17

    def prompt(self, length):
        return self.random.choices(range(VOCABULARY), k=length)

    def add(self, prompt, tokens, **more):
        name = str(self.random.random())
        options = vllm.SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, logprobs=0, **more
        )
        ranked = self.engine.vllm_config.scheduler_config.policy == "priority"
        priority = int(name[-1]) if ranked else 0
        self.engine.add_request(name, {"prompt_token_ids": prompt}, options, priority=priority)
        return name

    def run(self, steps=10_000):
        for _ in range(steps):
            if not self.engine.has_unfinished_requests():
                break
            for output in self.engine.step():
                known = self.outputs.get(output.request_id, {"tokens": []})["tokens"]
                answer = output.outputs[0]
                pairs = zip(answer.token_ids, answer.logprobs, strict=True)
                self.outputs[output.request_id] = {
                    "prompt": list(output.prompt_token_ids),
                    "tokens": list(answer.token_ids),
                    "logprobs": [step[token].logprob for token, step in pairs],
                    "cached": output.num_cached_tokens,
                }
                self.tokens_at_once[len(answer.token_ids) - len(known)] += 1


def small_and_large_batches(driver):
    for batch in (1, 3, 20):
        for _ in range(batch):
            driver.add(driver.prompt(20), 40)
        driver.run()


def arrivals(driver):
    """With one-token prompts too, which vLLM cannot run as decodes."""
    for length in (30, 1, 7, 1, 1, 90, 2, 1, 50):
        driver.add(driver.prompt(length), 40)
        driver.run(3)
    driver.run()


def prefix_hits(driver):
    """On a block that decode steps finished, and with a one-token tail or a longer one."""
    first = driver.add(driver.prompt(driver.block - 21), 60)
    driver.run()
    text = driver.outputs[first]["prompt"] + driver.outputs[first]["tokens"]
    for tail in (1, 2, 30):
        driver.add(text[: driver.block + tail], 24)
    driver.run()


def hits_on_a_prompts_checkpoint(driver):
    """Gives the number of checkpoints that `prefill_step` was asked for."""
    text = driver.prompt(2 * driver.block + 30)
    with mock.patch.object(gdn_decode, "prefill_step", wraps=gdn_decode.prefill_step) as spy:
        # The second prompt starts from the first one's checkpoint, and leaves the third's.
        for length in (driver.block + 50, len(text), 2 * driver.block + 1):
            driver.add(text[:length], 24)
            driver.run(5)
        driver.run()
    return sum("checkpoint_offsets" in call.kwargs for call in spy.call_args_list)


def long_prompts_in_chunks(driver):
    for length in (20, 460, 333, 2 * driver.block):
        driver.add(driver.prompt(length), 24)
    with mock.patch.object(driver.scheduler, "max_num_scheduled_tokens", 101):
        driver.run()


def a_large_step(driver):
    """Past vLLM's own graphs. Gives the bytes of scratch that it took."""
    for _ in range(8):
        driver.add(driver.prompt(120), 12)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    driver.run()
    return torch.cuda.max_memory_allocated() - before


def stock_takes_every_other_step(driver):
    """Gives the number of calls that were left to it."""
    for length in (20, 460, 333, 1, driver.block + 9):
        driver.add(driver.prompt(length), 24)
    left = 0
    with mock.patch.object(driver.scheduler, "max_num_scheduled_tokens", driver.block + 20):
        for _ in range(4):
            driver.run(1)
            with mock.patch.object(lean, "host_is_faster", return_value=True) as spy:
                driver.run(1)
            left += spy.call_count
        driver.run()
    return left


def one_token_chunks(driver):
    driver.add(driver.prompt(20), 60)
    driver.run(4)
    driver.add(driver.prompt(24), 24)
    for budget, steps in ((16, 1), (1, 5)):
        budget += driver.decode_tokens  # for the first request
        with mock.patch.object(driver.scheduler, "max_num_scheduled_tokens", budget):
            driver.run(steps)
    driver.run()


def preemption(driver):
    """The requests outgrow the cache."""
    for _ in range(24):
        driver.add(driver.prompt(driver.block - driver.random.randint(4, 30)), 48)
    scheduler = driver.scheduler
    with mock.patch.object(scheduler, "_preempt_request", wraps=scheduler._preempt_request) as spy:
        driver.run()
    return spy.call_count


def aborts(driver):
    """In mid-cycle, and often enough that every slot of the cache is used again."""
    for _ in range(6):
        names = [driver.add(driver.prompt(12), 100) for _ in range(8)]
        driver.run(9)
        driver.engine.abort_request(names)
    for length in (1, 2, 12, 40) * 2:
        driver.add(driver.prompt(length), 24)
    driver.run()


def streaming_input(driver):
    """Sessions take further input in mid-cycle. Below the output processor, which joins them."""
    engine, core = driver.engine, driver.engine.engine_core
    texts = {f"{driver.random.random()}": [] for _ in range(6)}
    options = vllm.SamplingParams(
        temperature=0, max_tokens=12, ignore_eos=True, detokenize=False, logprobs=0
    )
    for turn, lengths in enumerate([(20,) * 6, (1, 2, 9) * 2, (9, 1, 2) * 2]):
        for name, length in zip(texts, lengths, strict=True):
            prompt = {"prompt_token_ids": (more := driver.prompt(length))}
            inputs = name, prompt, options, ("generate",)
            texts[name] = texts[name][:-1] + more  # vLLM drops the last token that it sampled
            driver.outputs[name, turn] = {"prompt": texts[name][:], "tokens": [], "logprobs": []}
            core.add_request(engine.input_processor.process_inputs(*inputs, resumable=True))
        for _ in range(20):
            for output in core.get_output().outputs:
                found = driver.outputs[output.request_id, turn]
                found["tokens"] += output.new_token_ids
                found["logprobs"] += [float(row[0]) for row in output.new_logprobs.logprobs]
                texts[output.request_id] += output.new_token_ids
    core.abort_requests(list(texts))
    for _ in range(3):
        core.get_output()
    return sum(len(found["tokens"]) == 12 for found in driver.outputs.values())


def without_any_fold(scenario):
    def run(driver):
        with mock.patch.object(folds, "fold"):
            return scenario(driver)

    return run


def hits_on_a_snapshot(driver):
    """Taken while decoding. A text that looped would hide tokens that the snapshot lacks."""
    end = 2 * driver.block
    names = []
    for short in range(8, 32, 4):
        names.append(driver.add(driver.prompt(end - short), 50, frequency_penalty=2))
        driver.run(1 if short < 20 else 100)
    texts = [driver.outputs[name]["prompt"] + driver.outputs[name]["tokens"] for name in names]
    driver.outputs = {}
    for tail in (1, 2, 9):
        for text in texts:
            driver.add(text[: end + tail], 12)
        driver.run()
    return sum(output["cached"] == end for output in driver.outputs.values())


def across_blocks(driver):
    """Together, and then alone. Gives the number of steps that skipped vLLM's copies."""
    found, is_mid_block = [], boundaries.is_mid_block

    def spy(*arguments):
        found.append(is_mid_block(*arguments))
        return found[-1]

    for short in range(1, 13):
        driver.add(driver.prompt(driver.block - 3 * short), driver.block + 50)
    driver.run()
    with mock.patch.object(boundaries, "is_mid_block", spy):
        for short in range(40, 44):
            driver.add(driver.prompt(driver.block - short), 80, frequency_penalty=short % 2)
            driver.run()
    return sum(found)


def steady_decoding(driver):
    """Across the ends of blocks. Gives the number of steps that reused the last one's tables."""
    with mock.patch.object(repeats, "copy", wraps=repeats.copy) as spy:
        for batch in (1, 3, 12):
            for short in range(batch):
                driver.add(driver.prompt(driver.block - 9 - 5 * short), 70 + short % 3 * 20)
            driver.run()
    return spy.copy.call_count


def prompts_among_decodes(driver):
    """A prompt's last token comes after a new prompt of 4. Gives the number of such calls."""
    splits, split_of = [], drafts._split_of

    def spy(*arguments):
        splits.append(split_of(*arguments))
        return splits[-1]

    with (
        mock.patch.object(drafts, "_split_of", spy),
        mock.patch.object(driver.scheduler.scheduler_config, "long_prefill_token_threshold", 4),
    ):
        for length in (4, 9, 4, 4, 5, 4, 9, 2, 4):
            driver.add(driver.prompt(length), 20)
            driver.run(1)
        driver.run()
    return sum(not split.in_order for split in splits)


def blocks_of_a_request(driver):
    pool = driver.scheduler.kv_cache_manager.block_pool
    free = pool.get_num_free_blocks()
    driver.add(driver.prompt(20), 40)
    driver.run(4)
    taken = free - pool.get_num_free_blocks()
    driver.run()
    return taken


def hits_on_a_snapshot_without_the_fold(driver):
    fold = trackers._fold

    def copy(layers, source, target, start, count):
        fold(layers, source, target, start, count.clamp(max=0))

    with mock.patch.object(trackers, "_fold", copy):
        hits_on_a_snapshot(driver)


def one_token_chunks_without_the_fold(driver):
    with mock.patch.object(trackers, "_fold_resumed_prompts"):
        one_token_chunks(driver)


def compiled_variants(
    names=("packed", "step", "tokens", "replay", "prefill", "verify", "fold", "deferred"),
):
    kernels = [kernel for name in names for kernel in getattr(gdn_decode, name).launcher.kernels]
    return sum(len(cache[0]) for kernel in kernels for cache in kernel.device_caches.values())


def main(job, result):
    if not job["options"]["gdn_prefill_backend"] and not find_spec("flashinfer"):
        exec(baselines.NO_KERNEL, {})  # which spoils any step that is left to it
        job["scenarios"].remove("stock_takes_every_other_step")
    gdn_patch.patch()
    exec(job["setup"], {"mock": mock, "gdn_decode": gdn_decode, **vars(gdn_patch.server.vllm)})
    try_kernels, tried = switching._try_kernels, []
    switching._try_kernels = lambda *x: (
        try_kernels(*x),
        tried.append(compiled_variants(["deferred"])),
    )
    driver = Driver(job["model"], job["options"])
    at_start, report = compiled_variants(), {"scenarios": {}}
    speculation_at_start = compiled_variants(["verify", "fold"])
    others_at_start = {name: compiled_variants([name]) for name in ("attention", "moe")}
    report["cache_calls"] = cache_audit.audit(driver.scheduler.kv_cache_manager)
    compilation = driver.engine.vllm_config.compilation_config
    report["replay"] = driver.engine.vllm_config.cache_config.use_replayssm
    plan = vars(layer.layers_in(driver.engine.vllm_config)[0]).get(step._PLAN)
    report["fused_norm"] = getattr(plan, "with_norm", False)
    report["asynchronous"] = driver.engine.vllm_config.scheduler_config.async_scheduling
    report["full_graphs"] = compilation.cudagraph_mode.has_full_cudagraphs()
    report["largest_graph"] = compilation.max_prefill_cudagraph_capture_tokens
    report["compiled_after_the_trial"] = tried and compiled_variants(["deferred"]) - tried[0]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        arrivals(driver)
    report["kernels"] = sorted({event.name for event in profile.events()})
    for name in job["scenarios"]:
        driver.outputs = {}
        scenario = globals()[name.removesuffix("_unfolded")]
        count = (without_any_fold(scenario) if name.endswith("_unfolded") else scenario)(driver)
        report["scenarios"][name] = {"count": count, "requests": list(driver.outputs.values())}
        report["compiled_while_serving"] = compiled_variants() - at_start
        report["speculation_compiled"] = (
            compiled_variants(["verify", "fold"]) - speculation_at_start
        )
        report |= {f"{n}_compiled": compiled_variants([n]) - x for n, x in others_at_start.items()}
        report["tokens_at_once"] = driver.tokens_at_once
        Path(result).write_text(json.dumps(report))  # each time, as NaNs can end the engine


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2])
