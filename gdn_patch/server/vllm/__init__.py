"""Where our kernels go into vLLM."""

from ...hosts import vllm
from .. import packed
from ..seam import Seam
from . import half_reads, prefetch, replay, step, tokens

# A layer's methods come first: if its class is not found, nothing in its module has changed.
SEAMS = (
    Seam(vllm.PACKED_DECODE, "fla", packed.attach),
    Seam(vllm.FUSED_STEP, "layer", step.attach),
    Seam(vllm.QKV_IN_PLACE, "layer", tokens.attach_qkv_in_place),
    Seam(vllm.HALF_READS, "layer", half_reads.attach),
    Seam(vllm.PACKED_DECODE, "layer", prefetch.attach),
    Seam(vllm.MIXED_BATCHES, "layer", tokens.attach),
    Seam(vllm.REPLAY_DECODE, "layer", replay.attach),
    Seam(vllm.HALF_READS, "frontend", half_reads.refuse_streaming_input),
)
