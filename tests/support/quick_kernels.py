"""Plain torch in place of the kernels that would take most of the interpreter's time.

vLLM's convs and recurrences, and the kernels that keep its tables and trackers, stay as they are.
"""

import importlib

import torch

import gdn_decode
from gdn_decode import launch, reference
from gdn_patch.server import patching
from support.stubs import as_vllms

SLOW = {}  # vLLM's own, by name


def gemma_add_rms_norm(x, residual, weight, eps):
    total = x if residual is None else residual.add_(x)
    return torch.rms_norm(total.float(), weight.shape, 1 + weight.float(), eps).to(x.dtype)


def fused_gdn_gated_rms_norm(x, z, weight, out, eps, head_v_dim, **_):
    normed = torch.rms_norm(x.float().unflatten(1, (-1, head_v_dim)), weight.shape, None, eps)
    out.copy_((normed * weight).flatten(1) * torch.nn.functional.silu(z.float()))


def unified_attention(q, k, v, out, block_table, seqused_k, cu_seqlens_q, max_seqlen_q, **named):
    options = {"max_query_len": max_seqlen_q, "scale": named["softmax_scale"], "out": out}
    reference.paged_attention(q, k, v, block_table, seqused_k, cu_seqlens_q, **options)


def triton_reshape_and_cache_flash(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    live = (slot_mapping >= 0).nonzero()[:, 0]
    slots, block = slot_mapping[live], key_cache.shape[1]
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[slots // block, slots % block] = new[live]


def gumbel_sample(logits, requests, temperature, *others, **named):
    if temperature[requests].any():
        return SLOW["gumbel_sample"](logits, requests, temperature, *others, **named)
    return logits.argmax(-1)


def gather_initial_states(state, indices, has_initial_state):
    return state[indices].where(has_initial_state[:, None, None, None], 0)


def scatter_states(state, src, indices):
    state[indices] = src.to(state.dtype)


def fused_pre_fc_norms(inputs_embeds, hidden_states, emb_weight, hid_weight, eps):
    pairs = (inputs_embeds, emb_weight), (hidden_states, hid_weight)
    return torch.cat([gemma_add_rms_norm(x, None, weight, eps) for x, weight in pairs], 1)


def apply_top_k_top_p_triton(logits, k, p, *_, **__):
    filters = importlib.import_module("vllm.v1.sample.ops.topk_topp_sampler")
    return filters.apply_top_k_top_p_pytorch(logits, k, p)


def compute_token_logprobs(logits, token_ids):
    return logits.float().log_softmax(-1).gather(1, token_ids.long())


def all_experts(block, x):
    """Our test models choose every expert. vLLM's routing is a CUDA kernel."""
    routed = block.experts.routed_experts
    gate, up = (x @ routed.w13_weight.mT).chunk(2, -1)
    each = (torch.nn.functional.silu(gate) * up) @ routed.w2_weight.mT
    shares = (x @ block.gate.weight.T).softmax(-1)
    return (shares.T[..., None] * each).sum(0) + block.shared_expert(x)


HOMES = {
    gemma_add_rms_norm: "models.qwen3_5.nvidia.ops.fused_norm_quant",
    fused_gdn_gated_rms_norm: "models.qwen3_5.common.fused_gdn_gated_norm",
    unified_attention: "v1.attention.ops.triton_unified_attention",
    triton_reshape_and_cache_flash: "v1.attention.ops.triton_reshape_and_cache_flash",
    apply_top_k_top_p_triton: "v1.sample.ops.topk_topp_triton",
    gather_initial_states: "model_executor.layers.mamba.ops.gather_initial_states",
    scatter_states: "model_executor.layers.mamba.ops.scatter_states",
    fused_pre_fc_norms: "kernels.triton.fused_pre_fc_norms",
    gumbel_sample: "v1.worker.gpu.sample.gumbel",
    compute_token_logprobs: "v1.worker.gpu.sample.logprob",
}


def _check_and_run_the_reference(launcher, call):
    if launcher.plan(launch.gpu_of(torch.device("cpu")), call).chosen.programs:
        launcher.on_cpu(call)


def run_the_kernels_of(launcher, run=launch.Launcher._run):
    launcher._run = lambda call: run(launcher, call)


def install():
    for quick, home in HOMES.items():
        slow = getattr(importlib.import_module(f"vllm.{home}"), quick.__name__)
        patching._rebind(slow, as_vllms(quick.__name__, quick))
        SLOW[quick.__name__] = slow
    model = importlib.import_module("vllm.model_executor.models.qwen3_next")
    attention, model.Qwen3NextSparseMoeBlock.forward = model.Qwen3NextAttention, all_experts
    attention.use_fused_qk_norm_rope_gate = property(lambda _: False, lambda *_: None)
    gdn = importlib.import_module("vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn")
    gdn.QwenGatedDeltaNetAttention._warmup_prefill_kernels = lambda *_: None
    # That warm-up would have grown the workspace.
    importlib.import_module("vllm.v1.worker.workspace").WorkspaceManager.lock = lambda _: None
    launch.Launcher._run = _check_and_run_the_reference
    gdn_decode.rings.fold.INTERPRETED = False  # its reference takes a layer at a time
