"""Small random checkpoints of Qwen3.5. They need no network."""

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from .driver import VOCABULARY

SIZES: dict[str, Any] = {
    **{"vocab_size": VOCABULARY, "hidden_size": 512, "intermediate_size": 512},
    **{"num_hidden_layers": 8, "num_attention_heads": 4, "num_key_value_heads": 2},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "tie_word_embeddings": False},
}
# vLLM's warm-up may sample from NaNs, and then takes any token of its sampler's first block.
AS_THE_4B: dict[str, Any] = {"vocab_size": 1024}
AS_THE_4B |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
_MARKS = {
    **{"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"},
    **{"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"},
}


def _transformers() -> Any:
    return importlib.import_module("transformers")


def draw_weights(built: Any, embeddings: float = 0.5) -> Any:
    """Its decays are slow, so that a spoilt state shows in the logits.

    The larger the embeddings, the more the last token decides the next, and the more drafts fit.
    """
    hidden_size = built.config.get_text_config().hidden_size
    for name, weight in built.requires_grad_(False).named_parameters():
        if "embed_tokens" in name or "conv1d" in name:
            weight.normal_(std=0.5 if "conv1d" in name else embeddings)
        elif weight.ndim == 2:
            gain = 2 if "lm_head" in name else 0.3 if len(weight) == hidden_size else 0.7
            weight.normal_(std=gain * weight.shape[1] ** -0.5)
        elif "A_log" in name:
            weight.zero_()
        elif "dt_bias" in name:
            weight.uniform_(-7, -3)
    return built


def mtp_head(stack: Any) -> dict[str, torch.Tensor]:
    """It goes by the last token alone."""
    layer, norm = stack.layers[-1].state_dict(), stack.norm.weight
    head = {f"layers.0.{name}": torch.zeros_like(weight) for name, weight in layer.items()}
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        head[f"{name}.weight"] = torch.zeros_like(norm)
    head["fc.weight"] = torch.eye(len(norm), 2 * len(norm), dtype=norm.dtype)
    return {f"mtp.{name}": weight for name, weight in head.items()}


def _text_config(sizes: Mapping[str, Any]) -> Any:
    more = {"mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1}
    return _transformers().Qwen3_5TextConfig(**{**SIZES, **sizes}, **more)


def _save(folder: Path, kind: Any, config: Any, embeddings: float, dtype: torch.dtype) -> None:
    torch.manual_seed(0)
    built = draw_weights(kind(config), embeddings).to(dtype)
    head = mtp_head(getattr(built.model, "language_model", built.model))
    built.save_pretrained(folder, state_dict=built.state_dict() | head)


def for_text(
    folder: Path, embeddings: float = 0.5, dtype: torch.dtype = torch.bfloat16, **sizes: Any
) -> Path:
    """It has no tokenizer."""
    _save(folder, _transformers().Qwen3_5ForCausalLM, _text_config(sizes), embeddings, dtype)
    return folder


def _save_processor(folder: Path, first_mark: int) -> None:
    tokenizers, library = importlib.import_module("tokenizers"), _transformers()
    words = [*(f"w{number}" for number in range(first_mark)), *_MARKS.values()]
    plain = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, unk_token="w0")
    )
    plain.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = library.PreTrainedTokenizerFast(
        tokenizer_object=plain, eos_token="w0", extra_special_tokens=_MARKS
    )
    pixels = {"patch_size": 16, "size": {"shortest_edge": 1 << 12, "longest_edge": 1 << 18}}
    images, videos = (
        library.Qwen2VLImageProcessor(**pixels),
        library.Qwen3VLVideoProcessor(**pixels),
    )
    library.Qwen3VLProcessor(images, tokenizer, videos).save_pretrained(folder)


def as_published(
    folder: Path, embeddings: float = 0.7, dtype: torch.dtype = torch.bfloat16, **sizes: Any
) -> Path:
    """With a vision tower, as real checkpoints have."""
    text, library = _text_config(sizes), _transformers()
    first_mark = text.vocab_size - len(_MARKS)
    marks = {f"{name}_id": first_mark + place for place, name in enumerate(_MARKS)}
    tower = {"depth": 1, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2}
    tower["out_hidden_size"] = text.hidden_size
    config = library.Qwen3_5Config(text_config=text.to_dict(), vision_config=tower, **marks)
    _save(folder, library.Qwen3_5ForConditionalGeneration, config, embeddings, dtype)
    _save_processor(folder, first_mark)
    return folder
