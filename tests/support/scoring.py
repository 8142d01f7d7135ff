"""Small random models, and how far an engine's answers lie from transformers' in fp32."""

import functools

import torch


def draw_weights(built, embeddings=0.5):
    """Its decays are slow, so that a spoilt state shows in the logits.

    The larger the embeddings, the more the last token decides the next, and the more drafts fit.
    """
    for name, weight in built.requires_grad_(False).named_parameters():
        if "embed_tokens" in name or "conv1d" in name:
            weight.normal_(std=0.5 if "conv1d" in name else embeddings)
        elif weight.ndim == 2:
            gain = (
                2 if "lm_head" in name else 0.3 if len(weight) == built.config.hidden_size else 0.7
            )
            weight.normal_(std=gain * weight.shape[1] ** -0.5)
        elif "A_log" in name:
            weight.zero_()
        elif "dt_bias" in name:
            weight.uniform_(-7, -3)
    return built


def make_model(folder, qwen3_next=False, embeddings=0.5, dtype=torch.bfloat16, **changes):
    from transformers import AutoModelForCausalLM, Qwen3_5TextConfig, Qwen3NextConfig

    sizes = {
        **{"vocab_size": 256, "hidden_size": 512, "intermediate_size": 512},
        **{"num_hidden_layers": 8, "num_attention_heads": 4, "num_key_value_heads": 2},
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "tie_word_embeddings": False},
    } | changes
    if qwen3_next:  # every expert is picked, so that no tie between them counts as an error
        experts = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
        config = Qwen3NextConfig(**sizes, **experts, shared_expert_intermediate_size=128)
    else:
        config = Qwen3_5TextConfig(**sizes, mamba_ssm_dtype="float32", mtp_num_hidden_layers=1)
    torch.manual_seed(0)
    built = draw_weights(AutoModelForCausalLM.from_config(config), embeddings)
    weights = built.to(dtype).state_dict()
    built.save_pretrained(folder, state_dict=weights | ({} if qwen3_next else _mtp_head(built)))
    return folder


def _mtp_head(built):
    """It goes by the last token alone."""
    layer = built.model.layers[-1].state_dict()
    head = {f"layers.0.{name}": torch.zeros_like(weight) for name, weight in layer.items()}
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        head[f"{name}.weight"] = torch.zeros_like(built.model.norm.weight)
    head["fc.weight"] = torch.eye(size := built.config.hidden_size, 2 * size, dtype=built.dtype)
    return {f"mtp.{name}": weight for name, weight in head.items()}


@functools.cache
def _in_fp32(model, device):
    from transformers import AutoModelForCausalLM

    options = {"dtype": torch.float32, "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(model, **options).to(device)


@torch.inference_mode()
def errors_of(requests, model, device):
    """Each token's, in log-probability."""
    texts = [torch.tensor(r["prompt"] + r["tokens"]) for r in requests]
    ids = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True).to(device)
    logprobs = _in_fp32(model, device)(ids[:, :-1], use_cache=False).logits.log_softmax(-1)
    chosen = logprobs.gather(2, ids[:, 1:, None])[..., 0].cpu()
    exact = [
        row[len(r["prompt"]) - 1 :][: len(r["tokens"])]
        for row, r in zip(chosen, requests, strict=True)
    ]
    return (torch.cat(exact) - torch.tensor([x for r in requests for x in r["logprobs"]])).abs()
