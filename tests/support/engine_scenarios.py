"""Runs `qualify`'s scenarios on a real engine, with spies and a few more of its own.

engine_scenarios.py JOB_JSON RESULT_FILE
"""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import vllm

import gdn_decode
import gdn_patch
from gdn_decode.schedule import Variant
from gdn_patch import expert_layer
from gdn_patch.calibration import supervisor
from gdn_patch.qualify import scenarios
from gdn_patch.qualify.driver import Driver
from gdn_patch.server import patching
from gdn_patch.server.checks import comparison
from gdn_patch.server.core import deferring, prompts
from gdn_patch.server.core.layer_core import LayerCore
from gdn_patch.server.core.rings import Rings
from gdn_patch.server.states import STATES
from gdn_patch.server.vllm import (
    attention,
    calibration,
    drafts,
    host,
    layer,
    mixed_attention,
    steps,
)
from gdn_patch.server.vllm.engine import graph_sizes, step_reuse
from gdn_patch.settings import disabled
from support import cache_audit, faults, head_scenarios, planted, unseen
from support.driving import leave_room, runner_of

FOR_SET_UPS = attention, deferring, expert_layer, faults, graph_sizes, unseen
FOR_AGENTS = leave_room, mixed_attention
FOR_CALIBRATIONS = calibration, planted, supervisor


def hits_on_a_prompts_checkpoint(driver):
    """Gives the number of checkpoints that `prefill_step` was asked for."""
    with mock.patch.object(gdn_decode, "prefill_step", wraps=gdn_decode.prefill_step) as spy:
        scenarios.hits_on_a_prompts_checkpoint(driver)
    return sum(call.kwargs["checkpoint_offsets"] is not None for call in spy.call_args_list)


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


def without_any_fold(scenario):
    def run(driver):
        with mock.patch.object(Rings, "fold"):
            return scenario(driver)

    return run


def results_of(owner, name, scenario, driver):
    found, function = [], getattr(owner, name)
    with mock.patch.object(owner, name, lambda *x: found.append(function(*x)) or found[-1]):
        scenario(driver)
    return found


def across_blocks(driver):
    """Gives the number of steps that skipped vLLM's copies."""
    return sum(results_of(drafts, "is_mid_block", scenarios.across_blocks, driver))


def steady_decoding(driver):
    """Gives the number of steps that reused the last one's tables."""
    with mock.patch.object(step_reuse, "copy", wraps=step_reuse.copy) as spy:
        scenarios.steady_decoding(driver)
    return spy.copy.call_count


def prompts_among_decodes(driver):
    """Gives the number of steps whose drafts did not lead."""
    splits = results_of(steps, "_drafts", scenarios.prompts_among_decodes, driver)
    return sum(torch.is_tensor(split.tokens) for split in splits)


def blocks_of_a_request(driver):
    pool = driver.scheduler.kv_cache_manager.block_pool
    free = pool.get_num_free_blocks()
    driver.add(driver.prompt(20), 40)
    driver.run(4)
    taken = free - pool.get_num_free_blocks()
    driver.run()
    return taken


def many_short_prompts(driver):
    """Gives the bytes that vLLM keeps free, and a step's most with our prefill and with its own."""
    runner = runner_of(driver)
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
        scenarios.hits_on_a_snapshot(driver)


def one_token_chunks_without_the_fold(driver):
    with faults.resuming_without_a_fold():
        scenarios.one_token_chunks(driver)


def hits_within_a_block_without_the_fold(driver):
    with faults.no_fold_after_a_step(driver.step_tokens > 1):
        scenarios.hits_within_a_block(driver)


def hits_on_offloaded_states_without_the_fold(driver):
    with faults.no_fold_after_a_step():
        scenarios.hits_on_offloaded_states(driver)


def compiled_variants(names=("packed", "step", "tokens", "prefill", "verify", "fold", "deferred")):
    operations = [vars(gdn_decode).get(name) or getattr(gdn_decode.rings, name) for name in names]
    operations += [gdn_decode.attention.prefixes] * ("attention" in names)
    operations += [gdn_decode.linear.batched] * ("linear" in names)
    kernels = [kernel for operation in operations for kernel in operation.launcher.kernels]
    caches = (vars(kernel).get("device_caches", {}) for kernel in kernels)  # none if interpreted
    return sum(len(cache[0]) for each in caches for cache in each.values())


def watch_comparisons(report):
    """Notes their largest differences, and the most memory that one on made-up inputs took."""
    report |= {"differences": {}, "bytes_compared": 0}
    compare, debug = comparison.compare, STATES.log.debug

    def note(text, *values):
        if "differs from stock" not in text:
            return debug(text, *values)
        error, name = values
        report["differences"][name] = max(report["differences"].get(name, 0), round(error, 4))

    def measured(*arguments, **named):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        compare(*arguments, **named)
        taken = torch.cuda.max_memory_allocated() - before
        report["bytes_compared"] = max(report["bytes_compared"], taken)

    STATES.log.debug = note
    patching._rebind(compare, measured)


def borrow_the_4bs_figures():
    """So that the small models' heads take every path."""
    own = Variant.figures

    def figures(variant, shape, gpu):
        return own(variant, shape._replace(H=16, HV=32) if hasattr(shape, "HV") else shape, gpu)

    Variant.figures = figures


def main(job, result):
    if os.environ["GDN_DECODE_CALIBRATE"] == "0":
        borrow_the_4bs_figures()
    exec(job["setup"], globals())
    report = {"scenarios": {}}
    gdn_patch.patch()
    if STATES.unreviewed:
        watch_comparisons(report)
    try_rings, tried = LayerCore.try_rings, []
    LayerCore.try_rings = lambda *x: (try_rings(*x), tried.append(compiled_variants(["deferred"])))
    driver = Driver(vllm.LLM(job["model"], **job["options"]).llm_engine)
    at_start = compiled_variants()
    speculation_at_start = compiled_variants(["verify", "fold"])
    others = ("attention", "moe", "linear", "head")
    others_at_start = {name: compiled_variants([name]) for name in others}
    report["cache_calls"] = cache_audit.audit(driver.scheduler.kv_cache_manager)
    compilation = driver.engine.vllm_config.compilation_config
    first = host.layers_in(driver.config)[0]
    core = None if disabled(os.environ) else layer.view_of(first).core
    rings, report["block"] = core and core.rings, driver.block
    report["replay"] = bool(rings or driver.config.cache_config.use_replayssm)
    report["rings_apart"] = bool(rings and rings.store)
    report["fused_norm"] = getattr(core and core.fused, "with_norm", False)
    report["asynchronous"] = driver.engine.vllm_config.scheduler_config.async_scheduling
    report["full_graphs"] = compilation.cudagraph_mode.has_full_cudagraphs()
    report["largest_graph"] = compilation.max_prefill_cudagraph_capture_tokens
    report["compiled_after_the_trial"] = tried and compiled_variants(["deferred"]) - tried[0]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        scenarios.arrivals(driver)
    report["kernels"] = sorted({event.name for event in profile.events()})
    known = vars(head_scenarios) | vars(scenarios) | globals()
    for name in job["scenarios"]:
        driver.outputs = {}
        scenario = known[name.removesuffix("_unfolded")]
        count = (without_any_fold(scenario) if name.endswith("_unfolded") else scenario)(driver)
        report["scenarios"][name] = {"count": count, "requests": list(driver.outputs.values())}
        report["compiled_while_serving"] = compiled_variants() - at_start
        report["speculation_compiled"] = (
            compiled_variants(["verify", "fold"]) - speculation_at_start
        )
        report |= {f"{n}_compiled": compiled_variants([n]) - x for n, x in others_at_start.items()}
        report["matched"] = sorted(STATES.passed)
        report["tokens_at_once"] = driver.tokens_at_once
        Path(result).write_text(json.dumps(report))  # each time, as NaNs can end the engine


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2])
