"""vLLM 0.18 to 0.34, which keep the features that they have and get no more."""

from ... import features
from ..table import HostCode, fields, padding_of, padding_rule, seam
from . import names
from .names import CONV, CORE, DECODE, FLASH_BACKEND, PACKED, TOKENS, TRITON_BACKEND
from .release import Release

LAYERS = "vllm.model_executor.layers"
NEW_FLA = "vllm.third_party.flash_linear_attention.ops"
_OLD_FLA, _MOE = f"{LAYERS}.fla.ops", f"{LAYERS}.fused_moe"

_DECODE_PARAMETERS = ("self", "mixed_qkv", "b", "a", "core_attn_out", "attn_metadata")
_CORE = HostCode("layer", CORE, parameters=("self", "mixed_qkv", "b", "a", "core_attn_out"))

CONSTRUCTOR = HostCode("layer", "__init__")
BUILDER = HostCode("metadata", "GDNAttentionMetadataBuilder")
CHECKPOINTS = HostCode("checkpoints", "MambaPrefillCheckpointBuilder", may_be_absent=True)
# In these the worker measures its memory and compiles its kernels.
WARM_UP = (
    HostCode("worker", names.WARM_UP),
    HostCode("worker", f"_{names.WARM_UP}", may_be_absent=True),
)

_V0_18 = Release(
    since=(0, 18),
    binding="v0_18",
    first_slot=0,
    modules={
        "fla": f"{_OLD_FLA}.fused_recurrent",
        "tokens": f"{_OLD_FLA}.fused_sigmoid_gating",
        "layer": "vllm.model_executor.models.qwen3_next",
        "conv": f"{LAYERS}.mamba.ops.causal_conv1d",
        TRITON_BACKEND: "vllm.v1.attention.backends.triton_attn",
        FLASH_BACKEND: "vllm.v1.attention.backends.flash_attn",
        "unified": "vllm.v1.attention.ops.triton_unified_attention",
    },
    relies_on={
        features.PACKED_DECODE: (
            HostCode("fla", PACKED, parameters=names.PACKED_PARAMETERS),
            HostCode("layer", PACKED, "callers"),
            padding_of("fla", PACKED),
        ),
        features.FUSED_STEP: (
            HostCode("layer", DECODE, parameters=_DECODE_PARAMETERS, optional=("virtual_engine",)),
            HostCode("layer", DECODE, "callers"),
            _CORE,
            HostCode("conv", CONV),
            padding_of("layer", DECODE),
            padding_of("conv", CONV),
        ),
        features.MIXED_BATCHES: (
            HostCode(
                "tokens", TOKENS, parameters=names.TOKENS_PARAMETERS, optional=("beta_scale",)
            ),
            HostCode("layer", TOKENS, "callers"),
            padding_of("tokens", TOKENS),
        ),
        features.ATTENTION: (
            HostCode("unified", names.UNIFIED),
            HostCode(TRITON_BACKEND, names.UNIFIED, "callers"),
            HostCode(FLASH_BACKEND, names.FLASH, "callers"),
            HostCode(FLASH_BACKEND, "forward"),  # from 0.30 it calls through a wrapper
            CONSTRUCTOR,
        ),
        features.CALIBRATION: (CONSTRUCTOR,),
    },
)
_V0_19 = _V0_18.followed_by((0, 19), {"layer": f"{LAYERS}.mamba.gdn_linear_attn"})
_V0_20 = _V0_19.followed_by((0, 20), first_slot=1)
_V0_22 = _V0_20.followed_by((0, 22), {"layer": f"{LAYERS}.mamba.gdn.qwen_gdn_linear_attn"})
_V0_23 = _V0_22.followed_by(
    (0, 23),
    {
        "metadata": "vllm.v1.attention.backends.gdn_attn",
        "post conv": f"{_OLD_FLA}.fused_gdn_prefill_post_conv",
        "chunks": f"{_OLD_FLA}.chunk",
        "checkpoints": f"{LAYERS}.mamba.checkpoint",
        "worker": names.WORKER.rpartition(".")[0],
    },
    {
        # A checkpoint that we failed to write would spoil later prefix hits in silence.
        features.LEAN_STEP: (
            *(_CORE, HostCode("layer", CORE, "callers")),
            *(HostCode("layer", DECODE), CONSTRUCTOR, BUILDER, CHECKPOINTS, *WARM_UP),
            HostCode("layer", "_forward_flashinfer_prefill", may_be_absent=True),
            HostCode("layer", "_forward_triton_prefill_with_checkpoints", may_be_absent=True),
            HostCode("conv", names.PREFILL_CONV),
            HostCode("post conv", names.POST_CONV),
            HostCode("chunks", names.CHUNKS),
            HostCode("checkpoints", "MambaPrefillCheckpointExporter", may_be_absent=True),
        ),
        features.ATTENTION: (*_V0_22.relies_on[features.ATTENTION], *WARM_UP),
    },
)
_V0_24 = _V0_23.followed_by(
    (0, 24),
    {
        names.MOE_RUNNER: f"{_MOE}.runner.moe_runner",
        "moe router": f"{_MOE}.router.fused_topk_router",
        "moe weights": f"{_MOE}.routed_experts",
        "moe method": f"{_MOE}.unquantized_fused_moe_method",
        "moe layouts": f"{_MOE}.oracle.unquantized",
        "moe fp8 layouts": f"{_MOE}.oracle.fp8",
        "fp8": f"{LAYERS}.quantization.fp8",
        "shared expert": "vllm.model_executor.models.qwen2_moe",
    },
    {
        # A backend may reorder the weights and keep their shape.
        features.EXPERTS: (
            HostCode(names.MOE_RUNNER, "MoERunner"),
            HostCode("moe router", "FusedTopKRouter"),
            HostCode("moe weights", "RoutedExperts"),
            HostCode("moe method", "UnquantizedFusedMoEMethod"),
            HostCode("moe layouts", "convert_to_unquantized_kernel_format"),
            HostCode("moe fp8 layouts", "convert_to_fp8_moe_kernel_format"),
            HostCode("fp8", "Fp8MoEMethod"),
            HostCode("fp8", "Fp8LinearMethod"),
            *(HostCode("shared expert", name, may_be_absent=True) for name in names.SHARED_EXPERTS),
            CONSTRUCTOR,
        )
    },
    fp8_linears=(
        *("CutlassFp8BlockScaledMMKernel", "TritonFp8BlockScaledMMKernel"),
        *("DeepGemmFp8BlockScaledMMKernel", "FlashInferFp8DeepGEMMDynamicBlockScaledKernel"),
    ),
)

# For unreviewed code. A comparison shows the rest.
IN_THE_LAYER = (seam("layer", DECODE), seam("layer", "__init__"), seam("worker", names.WARM_UP))
_NULL_SLOT = (
    padding_rule("batch split", "NULL_BLOCK_ID"),
    padding_rule("metadata", BUILDER.name),
)
_IN_THE_CORE = (
    *(*IN_THE_LAYER, *_NULL_SLOT),
    seam("layer", CORE, *_CORE.parameters or ()),
    fields("metadata", "GDNAttentionMetadata", *names.DECODE_FIELDS, *names.PROMPT_FIELDS),
)
_STRUCTURE = {
    features.PACKED_DECODE: (
        seam("fla", PACKED, *names.PACKED_PARAMETERS),
        HostCode("layer", PACKED, "callers"),
        *(padding_rule("fla", PACKED), *_NULL_SLOT),
    ),
    features.FUSED_STEP: (*_IN_THE_CORE, padding_rule("conv", CONV)),
    features.MIXED_BATCHES: (
        seam("tokens", TOKENS, *names.TOKENS_PARAMETERS),
        HostCode("layer", TOKENS, "callers"),
        *(padding_rule("tokens", TOKENS), *_NULL_SLOT),
    ),
    features.LEAN_STEP: (
        *_IN_THE_CORE,
        seam("layer", names.BACKEND_CHOICE),
        seam("worker", names.STEP, "self", "scheduler_output"),
        HostCode("checkpoints", "MambaPrefillCheckpointMetadata", "fields", may_be_absent=True),
    ),
    features.ATTENTION: IN_THE_LAYER,
    features.CALIBRATION: IN_THE_LAYER,
    features.EXPERTS: (*IN_THE_LAYER, seam(names.MOE_RUNNER, names.MOE_FORWARD)),
}
_V0_26 = _V0_24.followed_by(
    (0, 26),
    {
        "fla": f"{NEW_FLA}.fused_recurrent",
        "tokens": f"{NEW_FLA}.fused_sigmoid_gating",
        "post conv": f"{NEW_FLA}.fused_gdn_prefill_post_conv",
        "chunks": f"{NEW_FLA}.chunk",
        "batch split": "vllm.v1.attention.backends.utils",
    },
    structure=_STRUCTURE,
)

ROWS = _V0_18, _V0_19, _V0_20, _V0_22, _V0_23, _V0_24, _V0_26
