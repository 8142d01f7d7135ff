"""A speculative config for each method. Drafters that are models have dummy weights."""

import json
from pathlib import Path

import transformers

SHARED = ("vocab_size", "hidden_size", "intermediate_size", "head_dim", "dtype")
SHARED += ("num_attention_heads", "num_key_value_heads")
MODELS = {
    "draft_model": ("Qwen3Config", "Qwen3ForCausalLM"),
    "eagle3": ("LlamaConfig", "LlamaForCausalLMEagle3"),
    "dflash": ("Qwen3Config", "DFlashDraftModel"),
}


def drafting_by(method, drafts, target, folder):
    """Options of `LLM`."""
    found = {"method": method, "num_speculative_tokens": drafts}
    if method == "ngram_gpu":
        found |= {"prompt_lookup_min": 1, "prompt_lookup_max": 2}
    if method in MODELS:
        sizes, (kind, architecture) = (
            json.loads(Path(target, "config.json").read_text()),
            MODELS[method],
        )
        config = getattr(transformers, kind)(
            **{name: sizes[name] for name in SHARED},
            num_hidden_layers=1,
            architectures=[architecture],
            eagle_aux_hidden_state_layer_ids=[0, 1, 2],
            dflash_config={"mask_token_id": 1, "target_layer_ids": [0, 1]},
        )
        config.save_pretrained(folder := Path(folder, method))
        found |= {"model": str(folder), "draft_load_config": {"load_format": "dummy"}}
    return {"speculative_config": found}
