"""vLLM 0.35, the first release that gets every feature."""

from ... import features
from ..table import HostCode, padding_of, seam
from . import names, v0_18
from .v0_18 import BUILDER, CHECKPOINTS, CONSTRUCTOR, IN_THE_LAYER, LAYERS, NEW_FLA, WARM_UP

_SAMPLING, _DRAFTING = "vllm.v1.worker.gpu.sample", "vllm.v1.worker.gpu.spec_decode"
_OFFLOADING = "vllm.distributed.kv_transfer.kv_connector.v1.offloading"
_MODULES = {
    "shared expert": "vllm.model_executor.models.qwen3_moe",
    "model": "vllm.models.qwen3_5.nvidia.model",
    "linears": f"{LAYERS}.linear",
    "norm": "vllm.models.qwen3_5.common.fused_gdn_gated_norm",
    "replay": f"{NEW_FLA}.fused_recurrent_replayssm",
    "offloaded states": f"{_OFFLOADING}.scheduler",
    "offloading": f"{_OFFLOADING}.worker",
    "model state": "vllm.v1.worker.gpu.model_states.mamba_hybrid",
    "model states": "vllm.v1.worker.gpu.model_states.__init__",
    "runner": "vllm.v1.worker.gpu.model_runner",
    "step inputs": "vllm.v1.worker.gpu.input_batch",
    "scheduler": "vllm.v1.core.sched.scheduler",
    "frontend": "vllm.v1.engine.async_llm",
    "config": "vllm.config.vllm",
    "compilation config": "vllm.config.compilation",
    "graphs": "vllm.v1.worker.gpu.cudagraph_utils",
    "attention groups": "vllm.v1.worker.utils",
    "model defaults": "vllm.model_executor.models.config",
    "scheduler config": "vllm.config.scheduler",
    "async scheduler": "vllm.v1.core.sched.async_scheduler",
    "cache": "vllm.v1.core.kv_cache_manager",
    "cache groups": "vllm.v1.core.kv_cache_coordinator",
    "state cache": "vllm.v1.core.single_type_kv_cache_manager",
    "blocks": "vllm.v1.core.block_pool",
    "state copies": "vllm.v1.worker.mamba_utils",
    "ring counts": "vllm.v1.worker.replayssm_utils",
    "state shapes": f"{LAYERS}.mamba.mamba_utils",
    "state layers": f"{LAYERS}.mamba.abstract",
    "step metadata": "vllm.v1.worker.gpu.attn_utils",
    "pages": "vllm.platforms.interface",
    "model config": "vllm.config.model",
    "next model": "vllm.model_executor.models.qwen3_next",
    "next drafter": "vllm.model_executor.models.qwen3_next_mtp",
    "next norm": f"{LAYERS}.layernorm",
    "compiler": "vllm.compilation.decorators",
    "block tables": "vllm.v1.worker.gpu.block_table",
    "arguments": "vllm.engine.arg_utils",
    "parser": "vllm.utils.argparse_utils",
    "flags": "vllm.entrypoints.common.cli_args",
    "metrics": "vllm.v1.metrics.prometheus",
    "vision model": "vllm.model_executor.models.qwen3_vl",
    "logits": f"{LAYERS}.logits_processor",
    "head": f"{LAYERS}.vocab_parallel_embedding",
    "base state": "vllm.v1.worker.gpu.model_states.interface",
    "sampler": f"{_SAMPLING}.sampler",
    "sampler output": f"{_SAMPLING}.output",
    "sampling settings": f"{_SAMPLING}.states",
    "logits context": f"{_SAMPLING}.logits_processor.interface",
    "logit bias": f"{_SAMPLING}.logit_bias",
    "penalties": f"{_SAMPLING}.penalties",
    "bad words": f"{_SAMPLING}.bad_words",
    "min-p": f"{_SAMPLING}.min_p",
    "noise": f"{_SAMPLING}.gumbel",
    "filters": "vllm.v1.sample.ops.topk_topp_sampler",
    "drafter": f"{_DRAFTING}.speculator",
    "stepping drafter": f"{_DRAFTING}.autoregressive.speculator",
    "dependent drafter": f"{_DRAFTING}.target_dependent_ar.speculator",
    "MTP drafter": f"{_DRAFTING}.mtp.speculator",
    "verifier": f"{_DRAFTING}.rejection_sampler",
    "verifier's kernels": f"{_DRAFTING}.rejection_sampler_utils",
}

_GRAPH_SETTINGS = *names.GRAPH_SETTINGS, *names.DECODE_GRAPH_SETTINGS
_CACHE_KEEPERS = (
    HostCode("scheduler", "Scheduler"),
    HostCode("cache", "KVCacheManager"),
    HostCode("cache groups", "get_kv_cache_coordinator"),
    HostCode("state cache", "MambaManager"),
)
_STEP_TABLES = (
    BUILDER,
    HostCode("runner", "GPUModelRunner"),
    HostCode("model states", "init_model_state"),
    HostCode("model state", "MambaHybridModelState"),
    HostCode("state copies", "preprocess_mamba_align_fused_kernel"),
    HostCode("state copies", "MambaSpecDecodeGPUContext"),
    HostCode("block tables", "BlockTables"),
)
# All the code that decides who reads a slot between folds. Whole classes, as any of their methods
# could. A new one-token prompt that the runner sorted ahead of a decode would make that a prefill.
_SLOT_READERS = (
    *(*_STEP_TABLES, *_CACHE_KEEPERS),
    HostCode("layer", "QwenGatedDeltaNetAttention"),
    HostCode("layer", "qwen_gdn_attention_core"),
    HostCode("batch split", "split_decodes_and_prefills"),
    HostCode("async scheduler", "AsyncScheduler"),
    HostCode("scheduler config", "get_scheduler_cls"),
    HostCode("blocks", "BlockPool"),
    HostCode("config", "validate_mamba_cached_kernel"),
    HostCode("offloaded states", "OffloadingConnectorScheduler"),
    HostCode("offloading", "OffloadingConnectorWorker"),
    HostCode("config", "use_replayssm_trackers"),
)
_PAGE_SIZES = (
    HostCode("state shapes", "gated_delta_net_state_shape"),
    HostCode("state shapes", "gated_delta_net_state_dtype"),
    HostCode("state layers", "MambaBase"),
    HostCode("state layers", "get_mamba_num_speculative_blocks"),
    HostCode("pages", "update_block_size_for_backend"),
    HostCode("pages", "_align_hybrid_block_size"),
    HostCode("worker", names.MEMORY),
)
# The next row has these too.
DEFERRING = (
    *(*_SLOT_READERS, *_PAGE_SIZES),
    HostCode("conv", names.PREFILL_CONV),  # skips padding, as this one does:
    padding_of("tokens", names.TOKENS),
)
SPECULATING = (
    CHECKPOINTS,
    HostCode("conv", names.CONV),
    HostCode("ring counts", "ReplaySSMModelContext"),
    HostCode("step metadata", "build_attn_metadata"),
    HostCode("config", "max_concurrent_batches"),
)

ROW = v0_18.ROWS[-1].followed_by(
    (0, 35),
    _MODULES,
    {
        # z lies right after qkv, and the norm is the next thing that the layer runs.
        features.FUSED_NORM: (
            CONSTRUCTOR,
            HostCode("layer", "forward_cuda"),
            HostCode("layer", "qwen_gdn_attention_core"),
            HostCode("layer", names.DECODE, "callers"),
            HostCode("model", names.NORM_AND_QUANT),
            HostCode("norm", names.NORM),
        ),
        features.LATE_TABLES: (BUILDER, HostCode("layer", "_forward_core_rocm")),
        features.LARGER_GRAPHS: (
            HostCode("config", names.GRAPH_SIZES),
            HostCode("config", "_split_cudagraph_capture_sizes"),
            HostCode("config", "try_verify_and_update_config"),  # imports the model defaults
            HostCode("worker", names.MEMORY),
            # No full graph may be wider than attention's builders are told.
            HostCode("attention groups", names.BUILDERS),
            HostCode("config", "get_varlen_decode_cudagraph_token_sizes"),
            HostCode("graphs", "_init_candidates"),
            HostCode("compilation config", "decode_cudagraph_capture_max_tokens"),
            CONSTRUCTOR,
        ),
        features.QUIET_ALLOCATION: (
            *_CACHE_KEEPERS,
            HostCode("state cache", "FullAttentionManager"),
        ),
        features.MERGED_STREAMS: (HostCode("frontend", names.OUTPUT_HANDLER),),
        features.REPEATED_STEPS: (
            *_STEP_TABLES,
            HostCode("step inputs", "InputBatch"),
            HostCode("step inputs", "prepare_pos_seq_lens"),
            HostCode("step inputs", "combine_sampled_and_draft_tokens"),
            HostCode("step metadata", "build_attn_metadata"),
            *map(HostCode, (names.FLASH_BACKEND, names.TRITON_BACKEND), names.ATTENTION_METADATA),
            *map(HostCode, names.DRAFTERS, names.DRAFTERS.values()),  # they share the tables
            HostCode("config", "max_concurrent_batches"),
        ),
        features.DEFERRED_WRITES: (
            *DEFERRING,
            HostCode("ring counts", "initialize_replayssm_ring_trackers"),
        ),
        features.HALF_READS: (),
        features.SPECULATION: (
            *SPECULATING,
            HostCode("ring counts", "get_replayssm_block_copy_tensors"),
        ),
        features.NEXT_REPLAY: (
            *(HostCode("next model", name) for name in names.PAGE_LAYOUT),
            HostCode("model defaults", names.HYBRID_DEFAULTS),
            HostCode("model config", "supports_replayssm"),
            HostCode("config", "try_verify_and_update_config"),
        ),
        # Also on no process but a worker reading `use_replayssm`, which a test checks.
        features.BY_DEFAULT: (
            *(HostCode("arguments", name) for name in names.ARGUMENTS),
            HostCode("parser", names.CONFIG_FILE),
            HostCode("worker", "load_model"),
            HostCode("worker", names.MEMORY),
        ),
        features.PROJECTIONS: (
            HostCode("model", names.DECODER_LAYER),
            HostCode("next model", "Qwen3NextAttention"),
            HostCode("layer", "forward_cuda"),
            HostCode("shared expert", "Qwen3MoeMLP"),
            HostCode("linears", "UnquantizedLinearMethod"),
            HostCode("linears", "ColumnParallelLinear"),
            HostCode("linears", "RowParallelLinear"),
            HostCode("fp8", "Fp8LinearMethod"),
            # Qwen3-Next, with the kernels that it borrows from Qwen3.5
            *map(HostCode, names.NEXT_MODELS, names.NEXT_MODELS.values()),
            HostCode("next model", names.NEXT_LAYER),
            HostCode("next norm", names.NEXT_NORM),
            HostCode("compiler", "_support_torch_compile"),
            HostCode("layer", "fix_query_key_value_ordering"),
            HostCode("model", names.NORM_AND_QUANT),
        ),
        features.HEAD: (
            HostCode("runner", "GPUModelRunner"),
            HostCode("worker", names.MEMORY),
            HostCode("worker", "finish_weight_update"),
            HostCode("step inputs", "InputBatch"),
            HostCode("step inputs", "combine_sampled_and_draft_tokens"),
            *(HostCode(role, "compute_logits") for role in names.LOGITS_ROLES),
            HostCode("base state", "compute_sample_logits"),
            HostCode("logits", "LogitsProcessor"),
            HostCode("head", "ParallelLMHead"),
            HostCode("sampler", "Sampler"),
            HostCode("sampler output", "SamplerOutput"),
            HostCode("sampling settings", "SamplingStates"),
            HostCode("logits context", "LogitsContext"),
            *map(HostCode, names.PROCESSORS, names.PROCESSORS.values()),
            HostCode("min-p", "apply_min_p"),
            HostCode("noise", "gumbel_sample"),
            HostCode("noise", "tl_rand32"),
            HostCode("filters", "apply_top_k_top_p_pytorch"),
            HostCode("drafter", "sample_draft"),
            HostCode("verifier", "RejectionSampler"),
            HostCode("verifier's kernels", "rejection_sample"),
        ),
        features.REPORT: (CONSTRUCTOR, HostCode("layer", names.BACKEND_CHOICE), *WARM_UP),
        features.METRICS: (
            HostCode("arguments", "from_cli_args"),
            HostCode("metrics", names.REGISTRY),
        ),
    },
    structure={
        features.FUSED_NORM: (*IN_THE_LAYER, seam("model", names.NORM_AND_QUANT)),
        features.LARGER_GRAPHS: (
            seam("compilation config", "CompilationConfig", *_GRAPH_SETTINGS),
            seam("config", names.GRAPH_SIZES, "self"),
            seam("worker", names.MEMORY, "self"),
        ),
        features.MERGED_STREAMS: (seam("frontend", names.OUTPUT_HANDLER, "self"),),
        features.PROJECTIONS: (
            *IN_THE_LAYER,
            seam("model", names.DECODER_LAYER),
            seam("next model", "Qwen3NextAttention"),
        ),
        features.REPORT: IN_THE_LAYER,
        features.METRICS: (seam("arguments", "from_cli_args"), seam("metrics", names.REGISTRY)),
    },
    binding="v0_35",
)
