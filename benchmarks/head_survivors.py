"""What the head's screens make of a trained model. Random weights would say nothing about that.

    pip install -e . && python benchmarks/head_survivors.py HuggingFaceTB/SmolLM2-360M > out.json

It needs transformers. Without a GPU, set TRITON_INTERPRET=1 and allow a quarter of an hour.
"""

import argparse
import inspect
import json
import pydoc_data.topics
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from gdn_decode import ScreenedHead, head, reference
from gdn_decode.head.scratch import scratch_for

# Prose and code that every Python has
TEXTS = pydoc_data.topics.topics["execmodel"], inspect.getsource(argparse.HelpFormatter)
TOKENS = 256  # of each


def head_and_states(name: str) -> tuple[Tensor, Tensor]:
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenize = AutoTokenizer.from_pretrained(name)
    ids = [tokenize(text, return_tensors="pt").input_ids[:, :TOKENS] for text in TEXTS]
    states = torch.cat([model.model(each).last_hidden_state[0] for each in ids])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return model.lm_head.weight.to(device, torch.bfloat16), states.to(device, torch.bfloat16)


def figures(best_of: Callable[[Tensor], Tensor], weight: Tensor, states: Tensor) -> dict[str, Any]:
    """`best_of` gives [B, k] ids."""
    (vocabulary, C), counts, right = weight.shape, [], 0
    for x in states.split(16):
        with mock.patch.object(head, "launcher", wraps=head.launcher) as launcher:
            ids = best_of(x)
        scratch, layout = launcher.call_args.args[0].scratch, scratch_for(vocabulary, C, len(x))
        keepers = scratch[layout.survivors + layout.rows :][: scratch[0]]
        counts += [int((keepers >> token & 1).sum()) for token in range(len(x))]
        right += int((ids == reference.head_topk(x, weight, ids.shape[1])[1]).all(1).sum())
    rows = torch.tensor(counts).float()
    spread = {"mean": rows.mean(), "median": rows.median(), "99%": rows.quantile(0.99)}
    return {"as_in_float64": right, **{name: round(float(n)) for name, n in spread.items()}}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    weight, states = head_and_states(name := parser.parse_args().model)
    built = ScreenedHead(weight)
    calls: dict[str, Callable[[Tensor], Tensor]] = {
        "best 1": lambda x: built.topk(x, 1)[1],
        "best 20": lambda x: built.topk(x, 20)[1],
        "draft": lambda x: built.draft(x)[:, None],
    }
    found = {call: figures(calls[call], weight, states) for call in calls}
    print(json.dumps({"model": name, "head": weight.shape, "tokens": len(states), **found}))


if __name__ == "__main__":
    main()
