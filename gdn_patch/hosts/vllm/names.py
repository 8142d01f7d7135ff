"""What vLLM calls the things that we use, in every release that has them."""

# Functions
PACKED = "fused_recurrent_gated_delta_rule_packed_decode"
REPLAY = "fused_recurrent_gated_delta_rule_replayssm"
VERIFY = "gdn_replayssm_verify"
TOKENS = "fused_sigmoid_gating_delta_rule_update"
CONV, PREFILL_CONV = "causal_conv1d_update", "causal_conv1d_fn"
POST_CONV, CHUNKS = "fused_post_conv_prep", "chunk_gated_delta_rule"
NORM, NORM_AND_QUANT = "fused_gdn_gated_rms_norm", "_fused_gdn_gated_rms_norm_quant"
UNIFIED, FLASH = "unified_attention", "flash_attn_varlen_func"
REGISTRY = "get_prometheus_registry"
COPY_FUNCTIONS = "_get_mamba_gpu_state_copy_funcs"
CONV_TABLES = "compute_causal_conv1d_metadata"
BACKEND_CHOICE = "_resolve_gdn_prefill_backend"
# What the lean step runs instead of: its name in the layer's module -> its own
PREFILL_FUNCTIONS = {name: name for name in (PREFILL_CONV, POST_CONV, TOKENS)} | {
    f"fla_{CHUNKS}": CHUNKS
}
PACKED_PARAMETERS = (
    *("mixed_qkv", "a", "b", "A_log", "dt_bias", "scale", "initial_state"),
    *("out", "ssm_state_indices", "use_qk_l2norm_in_kernel"),
)
TOKENS_PARAMETERS = (
    *("A_log", "a", "b", "dt_bias", "q", "k", "v", "beta", "threshold", "scale", "initial_state"),
    *("inplace_final_state", "cu_seqlens", "ssm_state_indices", "num_accepted_tokens"),
    *("use_qk_l2norm_in_kernel", "is_kda"),
)

# Methods
DECODE = "_forward_core_decode_non_spec"
CORE = "_forward_core"
NEXT_OUTPUTS = "get_output_async"
OUTPUT_HANDLER = "_run_output_handler"
CONFIG_FILE = "load_config_file"
WARM_UP = "compile_or_warm_up_model"
CHUNK_TABLES = "_build_chunk_metadata"
GRAPH_SIZES = "_set_cudagraph_sizes"
MEMORY = "determine_available_memory"
BUILDERS = "create_metadata_builders"
REPLAY_REFUSAL = "_replayssm_unsupported_reason"
MOE_FORWARD = "_forward_impl"
STEP = "execute_model"
SESSION_UPDATE = "_update_request_as_session"
ALLOCATION = (  # the first calls the others, on each cache group
    *("allocate_slots", "remove_skipped_blocks", "get_num_blocks_to_allocate"),
    *("allocate_new_blocks", "cache_blocks"),
)
PAGE_LAYOUT = {  # a model's -> its layers'
    "get_mamba_state_shape_from_config": "get_state_shape",
    "get_mamba_state_dtype_from_config": "get_state_dtype",
}

# Classes
FLASH_METADATA = "FlashAttentionMetadataBuilder"
ATTENTION_METADATA = (FLASH_METADATA, "TritonAttentionMetadataBuilder")
HYBRID_DEFAULTS = "HybridAttentionMambaModelConfig"
QWEN3_NEXT = "Qwen3NextForCausalLM"
ARGUMENTS = ("EngineArgs", "AsyncEngineArgs")
SHARED_EXPERTS = ("Qwen2MoeMLP", "Qwen3MoeMLP")
CACHE_MANAGERS = ("FullAttentionManager", "MambaManager")
DECODER_LAYER, RMS_NORM = "Qwen3_5DecoderLayer", "Qwen3_5RMSNorm"
NEXT_LAYER, NEXT_NORM = "Qwen3NextDecoderLayer", "GemmaRMSNorm"
NEXT_MODELS = {"next model": "Qwen3NextModel", "next drafter": "Qwen3NextMTP"}  # by our roles
# Of logits, in their order. By our roles.
PROCESSORS = {
    "logit bias": "LogitBiasState",
    "penalties": "PenaltiesState",
    "bad words": "BadWordsState",
}
# By our roles: MTP's drafter, and its bases
DRAFTERS = {
    "MTP drafter": (MTP_DRAFTER := "MTPSpeculator"),
    "dependent drafter": "TargetDependentARSpeculator",
    "stepping drafter": "AutoRegressiveSpeculator",
    "drafter": "DraftModelSpeculator",
}
WORKER = "vllm.v1.worker.gpu_worker.Worker"

# Fields of a step's metadata
CONV_TABLE_FIELDS = ("nums_dict", "batch_ptr", "token_chunk_offset_ptr")
CHUNK_TABLE_FIELDS = ("chunk_indices", "chunk_offsets")
DECODE_FIELDS = (
    *("num_prefills", "num_decodes", "num_decode_tokens", "num_actual_tokens"),
    *("spec_sequence_masks", "non_spec_state_indices_tensor", "non_spec_query_start_loc"),
)
PROMPT_FIELDS = ("num_prefill_tokens", "has_initial_state")

GROUP_TIMEOUTS = ("distributed_timeout_seconds", "cpu_distributed_timeout_seconds")  # of ranks

# Fields of the compilation config
GRAPH_SETTINGS = (
    *("cudagraph_capture_sizes", "max_cudagraph_capture_size"),
    *("prefill_cudagraph_capture_token_sizes", "max_prefill_cudagraph_capture_tokens"),
)
DECODE_GRAPH_SETTINGS = (
    *("decode_cudagraph_capture_request_sizes", "max_decode_cudagraph_capture_requests"),
    "max_decode_cudagraph_capture_tokens",
)

# In a model's config
QWEN3_NEXT_TYPE = "qwen3_next"
SERVED_MODELS = ("qwen3_5_text", "qwen3_5_moe_text", QWEN3_NEXT_TYPE)
EXPERT_SIZES = (
    *("num_experts", "num_experts_per_tok", "hidden_size"),
    *("moe_intermediate_size", "shared_expert_intermediate_size"),
)
GDN_SIZES = (
    *("linear_num_key_heads", "linear_num_value_heads"),
    *("linear_key_head_dim", "linear_value_head_dim", "hidden_size"),
)
ATTENTION_SIZES = ("num_attention_heads", "num_key_value_heads", "head_dim")
MLP_SIZE = "intermediate_size"
HEAD_SIZES = ("vocab_size", "hidden_size")
MODEL_SIZES = (
    *GDN_SIZES,
    *ATTENTION_SIZES,
    *EXPERT_SIZES,
    MLP_SIZE,
    *HEAD_SIZES,
    "sliding_window",
    "layer_types",
)

# Variables
OUTPUTS_AT_ONCE = "VLLM_V1_OUTPUT_PROC_CHUNK_SIZE"
START_TIMEOUT = "VLLM_ENGINE_READY_TIMEOUT_S"

# Values of its settings
OFFLOADING = "OffloadingConnector"
CHAIN_METHODS = (  # of drafting: the model verifies one chain of tokens, however it was made
    *("mtp", "ngram", "ngram_gpu", "suffix", "draft_model", "eagle3", "dflash"),
)

# Our roles for its modules
TRITON_BACKEND, FLASH_BACKEND, MOE_RUNNER = "triton attention", "flash attention", "moe runner"
MODEL = "model"
LOGITS_ROLES = (MODEL, "next model", "vision model")

# What a tuning table calls its kernels
VERIFY_RIVAL = "vLLM's replay of drafts"


def attention_rival(flash_version: int | None) -> str:
    """FlashAttention, or for None the Triton backend."""
    return f"vLLM's FlashAttention {flash_version}" if flash_version else "vLLM's Triton kernel"


def moe_rival(backend: str) -> str:
    return f"vLLM's {backend} experts"
