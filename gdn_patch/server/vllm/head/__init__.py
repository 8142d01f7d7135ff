"""The screened head, in place of vLLM's logits and sampler: docs/head.md."""
