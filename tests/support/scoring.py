"""Small random models, and how far an engine's answers lie from transformers' in fp32."""

import functools

import torch

from gdn_patch.qualify import models


def make_model(folder, qwen3_next=False, embeddings=0.5, dtype=torch.bfloat16, **changes):
    from transformers import Qwen3NextConfig, Qwen3NextForCausalLM

    if not qwen3_next:
        return models.for_text(folder, embeddings, dtype, **changes)
    # Every expert is picked, so that no tie between them counts as an error.
    experts = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
    sizes = models.SIZES | changes | {"shared_expert_intermediate_size": 128}
    torch.manual_seed(0)
    built = models.draw_weights(
        Qwen3NextForCausalLM(Qwen3NextConfig(**sizes, **experts)), embeddings
    )
    weights = built.to(dtype).state_dict() | models.mtp_head(built.model)
    built.save_pretrained(folder, state_dict=weights)
    return folder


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
