"""How many short requests with MTP run at once in a fixed cache. Needs a GPU and a current vLLM.

    pip install -e . && python benchmarks/capacity.py MODEL [--patched] > capacity.json

Prefix caching is off. `--patched` adds gdn-decode.
"""

import argparse
import contextlib
import json
import os
import sys

import gdn_patch

CACHE_BYTES, DRAFTS, PROMPT, REQUESTS = 8 << 30, 3, 128, 256


def most_at_once(model: str, patched: bool) -> int:
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", GDN_DECODE_DISABLE=str(int(not patched)))
    gdn_patch.patch()
    import vllm

    engine = vllm.LLM(
        model,
        speculative_config={"method": "mtp", "num_speculative_tokens": DRAFTS},
        enable_prefix_caching=False,
        kv_cache_memory_bytes=CACHE_BYTES,
        gpu_memory_utilization=0.1,
        max_model_len=2048,
        max_num_seqs=REQUESTS,
        enforce_eager=True,
        gdn_prefill_backend="triton",
    ).llm_engine
    for number in range(REQUESTS):
        options = vllm.SamplingParams(temperature=0, max_tokens=64, ignore_eos=True)
        engine.add_request(str(number), {"prompt_token_ids": [number] * PROMPT}, options)
    return max(len(engine.step()) for _ in range(24))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--patched", action="store_true")
    arguments = parser.parse_args()
    with contextlib.redirect_stdout(sys.stderr):  # vLLM logs to stdout
        requests = most_at_once(arguments.model, arguments.patched)
    print(json.dumps({"format": 1, "patched": arguments.patched, "requests": requests}))
