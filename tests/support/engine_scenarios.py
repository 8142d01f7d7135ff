"""Runs scenarios on a real engine with a GPU: engine_scenarios.py JOB_JSON RESULT_FILE"""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch

import gdn_decode
import gdn_patch
from gdn_patch import expert_layer
from gdn_patch.server.core import deferring, prompts
from gdn_patch.server.core.layer_core import LayerCore
from gdn_patch.server.core.rings import Rings
from gdn_patch.server.vllm import attention, drafts, host, layer, steps
from gdn_patch.server.vllm.engine import graph_sizes, step_reuse
from gdn_patch.settings import disabled
from support import cache_audit, faults
from support.driver import Driver

FOR_SET_UPS = attention, deferring, expert_layer, faults, graph_sizes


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
    return sum(call.kwargs["checkpoint_offsets"] is not None for call in spy.call_args_list)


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
            with mock.patch.object(prompts, "host_is_faster", return_value=True) as spy:
                driver.run(1)
            left += spy.call_count
        driver.run()
    return left


def one_token_chunks(driver):
    driver.add(driver.prompt(20), 60)
    driver.run(4)
    driver.add(driver.prompt(24), 24)
    for budget, count in ((16, 1), (1, 5)):
        budget += driver.decode_tokens  # for the first request
        with mock.patch.object(driver.scheduler, "max_num_scheduled_tokens", budget):
            driver.run(count)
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
    """Sessions take further input in mid-cycle."""
    driver.take_turns([(20,) * 6, (1, 2, 9) * 2, (9, 1, 2) * 2])
    return sum(len(found["tokens"]) == 12 for found in driver.outputs.values())


def without_any_fold(scenario):
    def run(driver):
        with mock.patch.object(Rings, "fold"):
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
    found, is_mid_block = [], drafts.is_mid_block

    def spy(*arguments):
        found.append(is_mid_block(*arguments))
        return found[-1]

    for short in range(1, 13):
        driver.add(driver.prompt(driver.block - 3 * short), driver.block + 50)
    driver.run()
    with mock.patch.object(drafts, "is_mid_block", spy):
        for short in range(40, 44):
            driver.add(driver.prompt(driver.block - short), 80, frequency_penalty=short % 2)
            driver.run()
    return sum(found)


def steady_decoding(driver):
    """Across the ends of blocks. Gives the number of steps that reused the last one's tables."""
    with mock.patch.object(step_reuse, "copy", wraps=step_reuse.copy) as spy:
        for batch in (1, 3, 12):
            for short in range(batch):
                driver.add(driver.prompt(driver.block - 9 - 5 * short), 70 + short % 3 * 20)
            driver.run()
    return spy.copy.call_count


def prompts_among_decodes(driver):
    """A prompt's last token comes after a new prompt of 4. Gives the number of such calls."""
    splits, split_of = [], steps._drafts

    def spy(*arguments):
        splits.append(split_of(*arguments))
        return splits[-1]

    with (
        mock.patch.object(steps, "_drafts", spy),
        mock.patch.object(driver.scheduler.scheduler_config, "long_prefill_token_threshold", 4),
    ):
        for length in (4, 9, 4, 4, 5, 4, 9, 2, 4):
            driver.add(driver.prompt(length), 20)
            driver.run(1)
        driver.run()
    return sum(torch.is_tensor(split.tokens) for split in splits)


def blocks_of_a_request(driver):
    pool = driver.scheduler.kv_cache_manager.block_pool
    free = pool.get_num_free_blocks()
    driver.add(driver.prompt(20), 40)
    driver.run(4)
    taken = free - pool.get_num_free_blocks()
    driver.run()
    return taken


def a_tail_as_long_as_a_speculative_step(driver):
    """Whole blocks, and then as many tokens as a row with drafts has. Again, from the cache."""
    texts = [driver.prompt(2 * driver.block + 17) for _ in range(5)]
    for blocks, more in ((1, 0), (1, 0), (2, 0), (2, 0), (2, 1), (2, -1)):
        for text in texts:
            driver.add(text[: blocks * driver.block + driver.step_tokens + more], 12)
        driver.run(3 if more else 100)
    driver.run()


def many_short_prompts(driver):
    """Gives the bytes that vLLM keeps free, and a step's most with our prefill and with its own."""
    runner = driver.engine.engine_core.engine_core.model_executor.driver_worker.model_runner
    peaks = [runner.extensible_kv_cache.reserved_headroom_bytes]
    for is_handed_back in (False, True):
        for _ in range(driver.engine.vllm_config.scheduler_config.max_num_seqs):
            driver.add(driver.prompt(10), 2)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with mock.patch.object(prompts, "host_is_faster", return_value=is_handed_back):
            driver.run()
        peaks.append(torch.cuda.max_memory_allocated() - before)
    return peaks


def hits_on_a_snapshot_without_the_fold(driver):
    with faults.snapshots_without_a_fold():
        hits_on_a_snapshot(driver)


def one_token_chunks_without_the_fold(driver):
    with faults.resuming_without_a_fold():
        one_token_chunks(driver)


def compiled_variants(names=("packed", "step", "tokens", "prefill", "verify", "fold", "deferred")):
    operations = [vars(gdn_decode).get(name) or getattr(gdn_decode.rings, name) for name in names]
    kernels = [kernel for operation in operations for kernel in operation.launcher.kernels]
    return sum(len(cache[0]) for kernel in kernels for cache in kernel.device_caches.values())


def main(job, result):
    exec(job["setup"], globals())
    gdn_patch.patch()
    try_rings, tried = LayerCore.try_rings, []
    LayerCore.try_rings = lambda *x: (try_rings(*x), tried.append(compiled_variants(["deferred"])))
    driver = Driver(job["model"], job["options"])
    at_start, report = compiled_variants(), {"scenarios": {}}
    speculation_at_start = compiled_variants(["verify", "fold"])
    others_at_start = {name: compiled_variants([name]) for name in ("attention", "moe")}
    report["cache_calls"] = cache_audit.audit(driver.scheduler.kv_cache_manager)
    compilation = driver.engine.vllm_config.compilation_config
    report["replay"] = driver.engine.vllm_config.cache_config.use_replayssm
    plan = (
        not disabled(os.environ)
        and layer.view_of(host.layers_in(driver.engine.vllm_config)[0]).core.fused
    )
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
