"""Where our kernels go into vLLM."""

from ...hosts import vllm
from .. import packed
from ..seam import Seam
from . import (
    allocation,
    graphs,
    half_reads,
    lean,
    prefetch,
    replay,
    speculation,
    step,
    tables,
    tokens,
)

# A layer's methods come first: if its class is not found, nothing in its module has changed.
SEAMS = (
    Seam(vllm.PACKED_DECODE, "fla", packed.attach),
    Seam(vllm.FUSED_STEP, "layer", step.attach),
    Seam(vllm.QKV_IN_PLACE, "layer", tokens.attach_qkv_in_place),
    Seam(vllm.HALF_READS, "layer", half_reads.attach),
    Seam(vllm.SPECULATION, "layer", speculation.attach),
    Seam(vllm.LEAN_STEP, "layer", lean.attach),
    Seam(vllm.LATE_TABLES, "layer", tables.attach),
    Seam(vllm.PACKED_DECODE, "layer", prefetch.attach),
    Seam(vllm.MIXED_BATCHES, "layer", tokens.attach),
    Seam(vllm.REPLAY_DECODE, "layer", replay.attach),
    Seam(vllm.HALF_READS, "frontend", half_reads.refuse_streaming_input),
    Seam(vllm.LARGER_GRAPHS, "model defaults", graphs.attach),
    Seam(vllm.NEXT_SPECULATION, "model defaults", speculation.admit_qwen3_next),
    Seam(vllm.QUIET_ALLOCATION, "cache", allocation.attach),
)
