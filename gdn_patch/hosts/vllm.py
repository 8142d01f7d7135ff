"""vLLM's table. docs/maintaining.md says how to add a release."""

from .. import settings
from .table import Host, HostCode, Obstacle, Plugins, Replacement, Row, StateDtype, padding_of

PACKED = "fused_recurrent_gated_delta_rule_packed_decode"
REPLAY = "fused_recurrent_gated_delta_rule_replayssm"
TOKENS = "fused_sigmoid_gating_delta_rule_update"
CONV = "causal_conv1d_update"
NORM = "fused_gdn_gated_rms_norm"
NORM_AND_QUANT = "_fused_gdn_gated_rms_norm_quant"
UNIFIED, FLASH = "unified_attention", "flash_attn_varlen_func"
TRITON_BACKEND, FLASH_BACKEND = "triton attention", "flash attention"  # roles
MOE_RUNNER = "moe runner"
REGISTRY = "get_prometheus_registry"
COPY_FUNCTIONS = "_get_mamba_gpu_state_copy_funcs"
CONV_TABLES = "compute_causal_conv1d_metadata"
CONV_TABLE_FIELDS = ("nums_dict", "batch_ptr", "token_chunk_offset_ptr")  # of the metadata
CHUNK_TABLE_FIELDS = ("chunk_indices", "chunk_offsets")
PREFILL_OPERATOR = "ChunkGatedDeltaRule"
BACKEND_CHOICE = "_resolve_gdn_prefill_backend"
PREFILL_CONV, POST_CONV, CHUNKS = (
    "causal_conv1d_fn",
    "fused_post_conv_prep",
    "chunk_gated_delta_rule",
)
# What the lean step bypasses: its name in the layer's module -> its own
BYPASSED = {name: name for name in (PREFILL_CONV, POST_CONV, TOKENS)} | {f"fla_{CHUNKS}": CHUNKS}
# Methods
DECODE = "_forward_core_decode_non_spec"
CORE = "_forward_core"
REARRANGE = "rearrange_mixed_qkv"
OUTPUT_HANDLER = "_run_output_handler"
CONFIG_FILE = "load_config_file"
WARM_UP = "compile_or_warm_up_model"
CHUNK_TABLES = "_build_chunk_metadata"
GRAPH_SIZES = "_set_cudagraph_sizes"
MEMORY = "determine_available_memory"
REPLAY_REFUSAL = "_replayssm_unsupported_reason"
MOE_FORWARD = "_forward_impl"
STEP = "execute_model"
STATE_SHAPE = "gated_delta_net_state_shape"
ALLOCATION = (  # the first calls the others, on each cache group
    *("allocate_slots", "remove_skipped_blocks", "get_num_blocks_to_allocate"),
    *("allocate_new_blocks", "cache_blocks"),
)

FLASH_METADATA = "FlashAttentionMetadataBuilder"
ATTENTION_METADATA = (FLASH_METADATA, "TritonAttentionMetadataBuilder")
HYBRID_DEFAULTS = "HybridAttentionMambaModelConfig"
QWEN3_NEXT, QWEN3_NEXT_TYPE = "Qwen3NextForCausalLM", "qwen3_next"
ARGUMENTS = ("EngineArgs", "AsyncEngineArgs")
SHARED_EXPERTS = ("Qwen2MoeMLP", "Qwen3MoeMLP")
CACHE_MANAGERS = ("FullAttentionManager", "MambaManager")

EXPERT_SIZES = (  # in a model's config
    *("num_experts", "num_experts_per_tok", "hidden_size"),
    *("moe_intermediate_size", "shared_expert_intermediate_size"),
)

OUTPUTS_AT_ONCE = "VLLM_V1_OUTPUT_PROC_CHUNK_SIZE"
WORKER = "vllm.v1.worker.gpu_worker.Worker"

_LAYERS = "vllm.model_executor.layers"
_MOE = f"{_LAYERS}.fused_moe"
_OLD_FLA = f"{_LAYERS}.fla.ops"
_NEW_FLA = "vllm.third_party.flash_linear_attention.ops"


def attention_rival(flash_version: int | None) -> str:
    """What a tuning table calls the host's function: FlashAttention's, or for None Triton's."""
    return f"vLLM's FlashAttention {flash_version}" if flash_version else "vLLM's Triton kernel"


def moe_rival(backend: str) -> str:
    return f"vLLM's {backend} experts"


def is_block_fp8(quantization_config: object) -> bool:
    fields = quantization_config if isinstance(quantization_config, dict) else {}
    return fields.get("quant_method") == "fp8" and bool(fields.get("weight_block_size"))


def _row(since: tuple[int, int], fla: str, layer: str, first_slot: int) -> Row:
    modules = {
        "fla": f"{fla}.fused_recurrent",
        "tokens": f"{fla}.fused_sigmoid_gating",
        "layer": layer,
        "conv": f"{_LAYERS}.mamba.ops.causal_conv1d",
        TRITON_BACKEND: "vllm.v1.attention.backends.triton_attn",
        FLASH_BACKEND: "vllm.v1.attention.backends.flash_attn",
        "unified": "vllm.v1.attention.ops.triton_unified_attention",
    }
    if since >= (0, 23):
        modules |= {
            "metadata": "vllm.v1.attention.backends.gdn_attn",
            "post conv": f"{fla}.fused_gdn_prefill_post_conv",
            "chunks": f"{fla}.chunk",
            "checkpoints": f"{_LAYERS}.mamba.checkpoint",
        }
    if since >= (0, 24):
        modules |= {
            MOE_RUNNER: f"{_MOE}.runner.moe_runner",
            "moe router": f"{_MOE}.router.fused_topk_router",
            "moe weights": f"{_MOE}.routed_experts",
            "moe method": f"{_MOE}.unquantized_fused_moe_method",
            "moe layouts": f"{_MOE}.oracle.unquantized",
            "moe fp8 layouts": f"{_MOE}.oracle.fp8",
            "fp8": f"{_LAYERS}.quantization.fp8",
            "shared expert": f"vllm.model_executor.models.qwen{3 if since >= (0, 35) else 2}_moe",
        }
    if since >= (0, 35):
        modules |= {
            "model": "vllm.models.qwen3_5.nvidia.model",
            "norm": "vllm.models.qwen3_5.common.fused_gdn_gated_norm",
            "replay": f"{fla}.fused_recurrent_replayssm",
            "planner": f"{_LAYERS}.mamba.ops.ssu_dispatch",
            "model state": "vllm.v1.worker.gpu.model_states.mamba_hybrid",
            "runner": "vllm.v1.worker.gpu.model_runner",
            "step inputs": "vllm.v1.worker.gpu.input_batch",
            "scheduler": "vllm.v1.core.sched.scheduler",
            "frontend": "vllm.v1.engine.async_llm",
            "config": "vllm.config.vllm",
            "compilation config": "vllm.config.compilation",
            "graphs": "vllm.v1.worker.gpu.cudagraph_utils",
            "model defaults": "vllm.model_executor.models.config",
            "worker": WORKER.rpartition(".")[0],
            "scheduler config": "vllm.config.scheduler",
            "async scheduler": "vllm.v1.core.sched.async_scheduler",
            "cache": "vllm.v1.core.kv_cache_manager",
            "cache groups": "vllm.v1.core.kv_cache_coordinator",
            "state cache": "vllm.v1.core.single_type_kv_cache_manager",
            "blocks": "vllm.v1.core.block_pool",
            "state copies": "vllm.v1.worker.mamba_utils",
            "ring counts": "vllm.v1.worker.replayssm_utils",
            "state shapes": f"{_LAYERS}.mamba.mamba_utils",
            "state layers": f"{_LAYERS}.mamba.abstract",
            "step metadata": "vllm.v1.worker.gpu.attn_utils",
            "pages": "vllm.platforms.interface",
            "model config": "vllm.config.model",
            "next model": "vllm.model_executor.models.qwen3_next",
            "batch split": "vllm.v1.attention.backends.utils",
            "block tables": "vllm.v1.worker.gpu.block_table",
            "arguments": "vllm.engine.arg_utils",
            "parser": "vllm.utils.argparse_utils",
            "flags": "vllm.entrypoints.common.cli_args",
            "metrics": "vllm.v1.metrics.prometheus",
        }
    return Row(since, modules, first_slot)


_ROWS = (
    _row((0, 18), _OLD_FLA, "vllm.model_executor.models.qwen3_next", first_slot=0),
    _row((0, 19), _OLD_FLA, f"{_LAYERS}.mamba.gdn_linear_attn", first_slot=0),
    _row((0, 20), _OLD_FLA, f"{_LAYERS}.mamba.gdn_linear_attn", first_slot=1),
    _row((0, 22), _OLD_FLA, f"{_LAYERS}.mamba.gdn.qwen_gdn_linear_attn", first_slot=1),
    _row((0, 23), _OLD_FLA, f"{_LAYERS}.mamba.gdn.qwen_gdn_linear_attn", first_slot=1),
    _row((0, 24), _OLD_FLA, f"{_LAYERS}.mamba.gdn.qwen_gdn_linear_attn", first_slot=1),
    _row((0, 26), _NEW_FLA, f"{_LAYERS}.mamba.gdn.qwen_gdn_linear_attn", first_slot=1),
    _row((0, 35), _NEW_FLA, f"{_LAYERS}.mamba.gdn.qwen_gdn_linear_attn", first_slot=1),
)

_TOKEN = ("mixed_qkv", "a", "b", "A_log", "dt_bias", "scale", "initial_state")
PACKED_PARAMETERS = (*_TOKEN, "out", "ssm_state_indices", "use_qk_l2norm_in_kernel")
_REPLAY_PARAMETERS = (
    *(*_TOKEN, "d_cache", "k_cache", "g_cache", "out", "ssm_state_indices", "write_pos"),
    *("is_flush", "use_qk_l2norm_in_kernel", "block_v", "num_warps", "num_stages", "nk"),
)
_TOKENS_PARAMETERS = (
    *("A_log", "a", "b", "dt_bias", "q", "k", "v", "beta", "threshold", "scale", "initial_state"),
    *("inplace_final_state", "cu_seqlens", "ssm_state_indices", "num_accepted_tokens"),
    *("use_qk_l2norm_in_kernel", "is_kda"),
)
_DECODE_PARAMETERS = ("self", "mixed_qkv", "b", "a", "core_attn_out", "attn_metadata")

_PACKED_CALLERS = HostCode("layer", PACKED, "callers")
_REPLAY_CALLERS = HostCode("layer", REPLAY, "callers")
_TOKENS_CALLERS = HostCode("layer", TOKENS, "callers")
_DECODE_CALLERS = HostCode("layer", DECODE, "callers")
_CONV_UPDATE = HostCode("conv", CONV)

PACKED_DECODE = Replacement(
    "packed decode",
    (
        HostCode("fla", PACKED, parameters=PACKED_PARAMETERS),
        _PACKED_CALLERS,
        padding_of("fla", PACKED),
    ),
)
# Safe because the layer runs the conv update just before, and that kernel lets no successor start
# until all earlier ones have ended. Otherwise there is a data race, which no test run would show.
STATE_PREFETCH = Replacement(
    "state prefetch", (_PACKED_CALLERS, _CONV_UPDATE), PACKED_DECODE.name, forcible=False
)
FUSED_STEP = Replacement(
    "fused step",
    (
        HostCode("layer", DECODE, parameters=_DECODE_PARAMETERS, optional=("virtual_engine",)),
        _DECODE_CALLERS,
        _CONV_UPDATE,
        padding_of("layer", DECODE),
        padding_of("conv", CONV),
    ),
    PACKED_DECODE.name,
)
# Relies on z lying right after qkv, and on the norm being the next thing that the layer runs.
FUSED_NORM = Replacement(
    "fused norm",
    (
        HostCode("layer", "__init__"),
        HostCode("layer", "forward_cuda"),
        HostCode("layer", "qwen_gdn_attention_core"),
        _DECODE_CALLERS,
        HostCode("model", NORM_AND_QUANT),
        HostCode("norm", NORM),
    ),
    FUSED_STEP.name,
    forcible=False,
    since=(0, 35),
)
MIXED_BATCHES = Replacement(
    "speculative and mixed batches",
    (
        HostCode("tokens", TOKENS, parameters=_TOKENS_PARAMETERS, optional=("beta_scale",)),
        _TOKENS_CALLERS,
        padding_of("tokens", TOKENS),
    ),
    PACKED_DECODE.name,
)
# Before 0.20 the same copies also feed the prefill kernels, which need them.
QKV_IN_PLACE = Replacement(
    "qkv in place",
    (HostCode("layer", REARRANGE), HostCode("layer", REARRANGE, "callers")),
    MIXED_BATCHES.name,
    forcible=False,
    since=(0, 20),
)
REPLAY_DECODE = Replacement(
    "replay decode",
    (
        HostCode("replay", REPLAY, parameters=_REPLAY_PARAMETERS),
        _REPLAY_CALLERS,
        padding_of("replay", REPLAY),
    ),
    PACKED_DECODE.name,
    since=(0, 35),
)
# Never forced: a checkpoint that we failed to write would spoil later prefix hits in silence.
_BUILDER = HostCode("metadata", "GDNAttentionMetadataBuilder")
LEAN_STEP = Replacement(
    "lean step",
    (
        HostCode("layer", CORE),
        HostCode("layer", CORE, "callers"),
        HostCode("layer", DECODE),
        HostCode("layer", "__init__"),
        HostCode("layer", "_forward_flashinfer_prefill", may_be_absent=True),
        HostCode("layer", "_forward_triton_prefill_with_checkpoints", may_be_absent=True),
        _BUILDER,
        HostCode("conv", PREFILL_CONV),
        HostCode("post conv", POST_CONV),
        HostCode("chunks", CHUNKS),
        HostCode("checkpoints", "MambaPrefillCheckpointBuilder", may_be_absent=True),
        HostCode("checkpoints", "MambaPrefillCheckpointExporter", may_be_absent=True),
    ),
    MIXED_BATCHES.name,
    forcible=False,
    since=(0, 23),
    switch=settings.LEAN_STEP,
)
LATE_TABLES = Replacement(
    "late tables",
    (_BUILDER, HostCode("layer", "_forward_core_rocm")),
    LEAN_STEP.name,
    forcible=False,
    since=(0, 35),
    switch=settings.LEAN_STEP,
)
LARGER_GRAPHS = Replacement(
    "larger graphs",
    (
        HostCode("config", GRAPH_SIZES),
        HostCode("config", "_split_cudagraph_capture_sizes"),
        HostCode("config", "try_verify_and_update_config"),  # imports the model defaults
        HostCode("worker", MEMORY),
        # No full graph may be wider than the steps for which FlashAttention fixes its splits.
        HostCode("config", "get_varlen_decode_cudagraph_token_sizes"),
        HostCode("compilation config", "decode_cudagraph_capture_max_tokens"),
        HostCode("graphs", "_init_candidates"),
        HostCode(FLASH_BACKEND, FLASH_METADATA),
    ),
    LEAN_STEP.name,
    forcible=False,
    since=(0, 35),
    switch=settings.LEAN_STEP,
)
_CACHE_KEEPERS = (
    HostCode("cache", "KVCacheManager"),
    HostCode("cache groups", "get_kv_cache_coordinator"),
    HostCode("state cache", "MambaManager"),
)
QUIET_ALLOCATION = Replacement(
    "quiet allocation",
    (*_CACHE_KEEPERS, HostCode("state cache", "FullAttentionManager")),
    LEAN_STEP.name,
    forcible=False,
    since=(0, 35),
    switch=settings.LEAN_STEP,
)
MERGED_STREAMS = Replacement(
    "merged streams",
    (HostCode("frontend", OUTPUT_HANDLER),),
    LEAN_STEP.name,
    forcible=False,
    since=(0, 35),
    switch=settings.LEAN_STEP,
)
_STEP_TABLES = (
    _BUILDER,
    HostCode("runner", "GPUModelRunner"),
    HostCode("model state", "MambaHybridModelState"),
    HostCode("state copies", "preprocess_mamba_align_fused_kernel"),
    HostCode("state copies", "MambaSpecDecodeGPUContext"),
)
REPEATED_STEPS = Replacement(
    "repeated steps",
    (
        *_STEP_TABLES,
        HostCode("step inputs", "InputBatch"),
        HostCode("step inputs", "prepare_pos_seq_lens"),
        HostCode("step inputs", "combine_sampled_and_draft_tokens"),
        HostCode("step metadata", "build_attn_metadata"),
        HostCode("block tables", "BlockTables"),
        *map(HostCode, (FLASH_BACKEND, TRITON_BACKEND), ATTENTION_METADATA),
    ),
    LEAN_STEP.name,
    forcible=False,
    since=(0, 35),
    switch=settings.LEAN_STEP,
)
# All the code that decides who reads a slot between flushes. Whole classes, as any of their
# methods could.
_SLOT_READERS = (
    HostCode("layer", "QwenGatedDeltaNetAttention"),
    HostCode("ring counts", "initialize_replayssm_ring_trackers"),
    HostCode("batch split", "split_decodes_and_prefills"),
    # A new one-token prompt that the runner sorted ahead of a decode would make that a prefill.
    *_STEP_TABLES,
    HostCode("scheduler", "Scheduler"),
    HostCode("async scheduler", "AsyncScheduler"),
    *_CACHE_KEEPERS,
    HostCode("blocks", "BlockPool"),
    HostCode("config", "validate_mamba_cached_kernel"),  # bans KV connectors
    HostCode("config", "use_replayssm_trackers"),
)
_DEFERRING = (
    *_SLOT_READERS,
    HostCode("layer", "qwen_gdn_attention_core"),
    HostCode("planner", "get_replayssm_align_block_size"),
    HostCode("scheduler config", "get_scheduler_cls"),
    HostCode("block tables", "BlockTables"),
    HostCode("state shapes", STATE_SHAPE),
    HostCode("state shapes", "gated_delta_net_state_dtype"),
    HostCode("conv", PREFILL_CONV),  # skips padding, as this one does:
    padding_of("tokens", TOKENS),
)
DEFERRED_WRITES = Replacement(
    "deferred writes", _DEFERRING, PACKED_DECODE.name, forcible=False, since=(0, 35)
)
HALF_READS = Replacement(
    "half reads", _DEFERRING, PACKED_DECODE.name, forcible=False, since=(0, 35), half_reads=True
)
_PAGE_SIZES = (
    HostCode("state layers", "MambaBase"),
    HostCode("state layers", "get_mamba_num_speculative_blocks"),
    HostCode("pages", "update_block_size_for_backend"),
    HostCode("pages", "_align_hybrid_block_size"),
)
SPECULATION = Replacement(
    "speculation with replay",
    (
        *_PAGE_SIZES,
        _CONV_UPDATE,
        HostCode("ring counts", "ReplaySSMModelContext"),
        HostCode("ring counts", "get_replayssm_block_copy_tensors"),
        HostCode("step metadata", "build_attn_metadata"),
        HostCode("checkpoints", "MambaPrefillCheckpointBuilder", may_be_absent=True),
        HostCode("config", "max_concurrent_batches"),
    ),
    DEFERRED_WRITES.name,
    forcible=False,
    since=(0, 35),
)
NEXT_REPLAY = Replacement(
    "replay in Qwen3-Next",
    (
        *_PAGE_SIZES,
        HostCode("next model", "get_mamba_state_shape_from_config"),
        HostCode("next model", "get_mamba_state_dtype_from_config"),
        HostCode("model defaults", HYBRID_DEFAULTS),
        HostCode("model config", "supports_replayssm"),
        HostCode("config", "try_verify_and_update_config"),
    ),
    DEFERRED_WRITES.name,
    forcible=False,
    since=(0, 35),
)
_ARGUMENTS = (*(HostCode("arguments", name) for name in ARGUMENTS), HostCode("parser", CONFIG_FILE))
# Relies also on no process but a worker reading `use_replayssm`, which a test checks.
BY_DEFAULT = Replacement(
    "deferred writes by default",
    (*_ARGUMENTS, *_PAGE_SIZES, HostCode("worker", "load_model"), HostCode("worker", MEMORY)),
    DEFERRED_WRITES.name,
    forcible=False,
    since=(0, 35),
)
ATTENTION = Replacement(
    "paged attention",
    (
        HostCode("unified", UNIFIED),
        HostCode(TRITON_BACKEND, UNIFIED, "callers"),
        HostCode(FLASH_BACKEND, FLASH, "callers"),
        HostCode(FLASH_BACKEND, "forward"),  # from 0.30 it calls through a wrapper
        HostCode("layer", "__init__"),
    ),
    PACKED_DECODE.name,
    forcible=False,
    switch=settings.ATTENTION,
)
# Never forced: a backend may reorder the weights and keep their shape.
MOE = Replacement(
    "experts",
    (
        HostCode(MOE_RUNNER, "MoERunner"),
        HostCode("moe router", "FusedTopKRouter"),
        HostCode("moe weights", "RoutedExperts"),
        HostCode("moe method", "UnquantizedFusedMoEMethod"),
        HostCode("moe layouts", "convert_to_unquantized_kernel_format"),
        HostCode("moe fp8 layouts", "convert_to_fp8_moe_kernel_format"),
        HostCode("fp8", "Fp8MoEMethod"),
        HostCode("fp8", "Fp8LinearMethod"),
        *(HostCode("shared expert", name, may_be_absent=True) for name in SHARED_EXPERTS),
        HostCode("layer", "__init__"),
    ),
    PACKED_DECODE.name,
    forcible=False,
    since=(0, 24),
    switch=settings.MOE,
)
REPORT = Replacement(
    "start-up block",
    (HostCode("layer", "__init__"), HostCode("layer", BACKEND_CHOICE), HostCode("worker", WARM_UP)),
    PACKED_DECODE.name,
    forcible=False,
    since=(0, 35),
)
METRICS = Replacement(
    "metrics",
    (HostCode("arguments", "from_cli_args"), HostCode("metrics", REGISTRY)),
    REPORT.name,
    forcible=False,
    since=(0, 35),
)

AITER = Obstacle(
    "VLLM_ROCM_USE_AITER",
    "(?i)1|true",
    "VLLM_ROCM_USE_AITER is on: on ROCm, vLLM 0.21 and newer can then decode with "
    "AITER's kernels instead. Measure both ways.",
    since=(0, 20),
)
_OBSTACLES = (
    Obstacle(
        "VLLM_ENABLE_FLA_PACKED_RECURRENT_DECODE",
        r"\s*0\s*",
        "VLLM_ENABLE_FLA_PACKED_RECURRENT_DECODE=0 turns off the path that is replaced. Unset it.",
    ),
    AITER,
)

_CUDA_SPECULATION = Obstacle(
    "VLLM_GDN_DECODE_KERNEL",
    r"(?i)\s*(cuda)?\s*",
    "For Qwen3.5, purely speculative steps run vLLM's own CUDA kernel, not ours, unless "
    "deferred writes are on (vLLM 0.35) or you set VLLM_GDN_DECODE_KERNEL=triton.",
)

VLLM = Host(
    package="vllm",
    title="vLLM",
    rows=_ROWS,
    replacements=(
        *(PACKED_DECODE, STATE_PREFETCH, FUSED_STEP, FUSED_NORM),
        *(MIXED_BATCHES, QKV_IN_PLACE, REPLAY_DECODE),
        *(LEAN_STEP, LATE_TABLES, LARGER_GRAPHS, QUIET_ALLOCATION, MERGED_STREAMS),
        REPEATED_STEPS,
        *(DEFERRED_WRITES, HALF_READS, SPECULATION, NEXT_REPLAY, BY_DEFAULT),
        *(ATTENTION, MOE, REPORT, METRICS),
    ),
    patched_roles=("fla", "layer"),
    guard_roles=(
        *("arguments", "frontend", "model defaults", "cache"),
        *(TRITON_BACKEND, FLASH_BACKEND, MOE_RUNNER),
    ),
    plugins=Plugins("vllm.general_plugins", "VLLM_PLUGINS"),
    invariance_switch="VLLM_BATCH_INVARIANT",
    state_dtype=StateDtype(config_read_for="(?i)qwen(3_5|4_?exp)"),
    obstacles=_OBSTACLES,
    detours=(_CUDA_SPECULATION,),
)
