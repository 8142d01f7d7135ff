"""vLLM 0.36, by what differs from 0.35. It has a replay of its own for drafts."""

from ... import features
from ..table import HostCode
from . import v0_35
from .v0_18 import LAYERS

ROW = v0_35.ROW.followed_by(
    (0, 36),
    {
        "verify": f"{LAYERS}.mamba.ops.gdn_replayssm",
        "kernel warm-up": "vllm.model_executor.warmup.qwen_triton_warmup",
    },
    {
        features.DEFERRED_WRITES: (
            *v0_35.DEFERRING,
            HostCode("ring counts", "assign_replayssm_decode_planners"),
        ),
        features.SPECULATION: (
            *v0_35.SPECULATING,
            HostCode("state layers", "ReplaySSMPlan"),
            HostCode("kernel warm-up", "qwen_triton_warmup"),
        ),
    },
    binding="v0_36",
    fp8_linears=(
        *("CutlassFp8BlockLinearKernel", "TritonFp8BlockLinearKernel"),
        *("DeepGemmFp8BlockLinearKernel", "FlashInferFp8DeepGemmDynamicBlockLinearKernel"),
    ),
    replayed_drafts=7,
    prefills_in_place=True,
    fp8_flash_version=4,
)
