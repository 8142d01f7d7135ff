"""Where our kernels go into vLLM."""

from ...hosts import vllm
from .. import packed
from ..seam import Seam
from . import (
    allocation,
    attention,
    building,
    graphs,
    lean,
    metrics,
    moe,
    prefetch,
    qwen3_next,
    replay,
    step,
    streams,
    tables,
    tokens,
    wishes,
)

# A layer's methods come first: if its class is not found, nothing in its module has changed.
SEAMS = (
    Seam(vllm.PACKED_DECODE, "fla", packed.attach),
    Seam(vllm.FUSED_STEP, "layer", step.attach),
    Seam(vllm.QKV_IN_PLACE, "layer", tokens.attach_qkv_in_place),
    Seam(vllm.DEFERRED_WRITES, "layer", building.attach),
    Seam(vllm.REPORT, "layer", building.attach),
    Seam(vllm.ATTENTION, "layer", building.attach),
    Seam(vllm.MOE, "layer", building.attach),
    Seam(vllm.REPEATED_STEPS, "layer", building.attach),
    Seam(vllm.LEAN_STEP, "layer", lean.attach),
    Seam(vllm.LATE_TABLES, "layer", tables.attach),
    Seam(vllm.PACKED_DECODE, "layer", prefetch.attach),
    Seam(vllm.MIXED_BATCHES, "layer", tokens.attach),
    Seam(vllm.REPLAY_DECODE, "layer", replay.attach),
    Seam(vllm.BY_DEFAULT, "arguments", wishes.attach),
    Seam(vllm.METRICS, "arguments", metrics.attach_to_arguments),
    Seam(vllm.METRICS, "frontend", metrics.attach_to_frontend),
    Seam(vllm.MERGED_STREAMS, "frontend", streams.attach),
    Seam(vllm.LARGER_GRAPHS, "model defaults", graphs.attach),
    Seam(vllm.NEXT_REPLAY, "model defaults", qwen3_next.attach),
    Seam(vllm.QUIET_ALLOCATION, "cache", allocation.attach),
    Seam(vllm.ATTENTION, vllm.TRITON_BACKEND, attention.attach_to(vllm.UNIFIED)),
    Seam(vllm.ATTENTION, vllm.FLASH_BACKEND, attention.attach_to(vllm.FLASH)),
    Seam(vllm.MOE, vllm.MOE_RUNNER, moe.attach),
)
