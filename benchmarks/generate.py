"""Tokens per second of transformers' `generate` at batch 1, with each recurrence in turn.

    python benchmarks/generate.py Qwen/Qwen3.5-4B

Needs gdn-decode installed, and for its row flash-linear-attention. Only the recurrence differs.
"""

import argparse
import inspect
import statistics
import sys
import time
from typing import Any
from unittest import mock

import torch

import gdn_decode
from gdn_patch.measure.ops.recurrent import fla_kernel

PROMPT_TOKENS, WARM_TOKENS = 128, 4


def recurrences(stock: Any) -> dict[str, Any]:
    found = {"PyTorch": stock, "gdn-decode": gdn_decode.layers.fused_recurrent_gated_delta_rule()}
    if fla := fla_kernel():
        # Like transformers, pass on only the arguments that it names.
        names = inspect.signature(fla).parameters
        found["flash-linear-attention"] = lambda *tensors, **named: fla(
            *tensors, **{name: value for name, value in named.items() if name in names}
        )
    return found


class Clock:
    """A streamer: `generate` hands it the prompt, then each token once that is on the CPU."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def tokens_per_second(model: Any, tokens: int, repeats: int) -> dict[str, float]:
    """The median over repeats, in which the recurrences take turns."""
    module: Any = sys.modules[type(model).__module__]
    generator = torch.Generator().manual_seed(0)
    prompt = torch.randint(model.config.vocab_size // 2, (1, PROMPT_TOKENS), generator=generator)
    length = dict.fromkeys(("min_new_tokens", "max_new_tokens"), WARM_TOKENS + tokens)
    functions = recurrences(module.torch_recurrent_gated_delta_rule)
    speeds: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(repeats):
        for name, function in functions.items():
            with mock.patch.object(module, "torch_recurrent_gated_delta_rule", function):
                clock = Clock()
                model.generate(prompt.to(model.device), do_sample=False, streamer=clock, **length)
            speeds[name].append(tokens / (clock.times[-1] - clock.times[WARM_TOKENS]))
    return {name: statistics.median(values) for name, values in speeds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a Hub id or a folder")
    parser.add_argument("--tokens", type=int, default=32, help="timed in each repeat")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    if min(arguments.tokens, arguments.repeats) < 1:
        parser.error("--tokens and --repeats must be at least 1")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU, and torch sees none")

    sys.modules["fla"] = None  # type: ignore[assignment]  # or the PyTorch path would call it
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).to("cuda")
    del sys.modules["fla"]
    for name, speed in tokens_per_second(model, arguments.tokens, arguments.repeats).items():
        print(f"{name}: {speed:.1f} tokens/s")


if __name__ == "__main__":
    main()
