"""One engine's share of engine.py: python engine_run.py JOB_JSON RESULT_FILE"""

import json
import random
import re
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

PROMPT_TOKENS = 128
GDN_KERNEL = re.compile(r"gdn|gated_delta|conv1d_update|replayssm")


class Profiler:
    """Mixed into vLLM's worker, through `worker_extension_cls`."""

    def start_graph_profile(self) -> None:
        self.graph_profile = torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CUDA]
        )
        self.graph_profile.start()

    def stop_graph_profile(self) -> dict[str, Any]:
        torch.cuda.synchronize()
        self.graph_profile.stop()
        with tempfile.TemporaryDirectory() as scratch:
            trace = Path(scratch, "trace.json")
            self.graph_profile.export_chrome_trace(str(trace))
            return typical_graph(json.loads(trace.read_bytes())["traceEvents"])


def typical_graph(events: list[dict[str, Any]]) -> dict[str, Any]:
    """The median replay among the graphs that hold a decode kernel. Prefills replay none."""
    replays: dict[int, list[dict[str, Any]]] = {
        event["args"]["correlation"]: []
        for event in events
        if "GraphLaunch" in event.get("name", "")
    }
    for event in events:
        if event.get("cat") == "kernel" and event["args"]["correlation"] in replays:
            replays[event["args"]["correlation"]].append(event)

    def span(kernels: list[dict[str, Any]]) -> float:
        return max(k["ts"] + k["dur"] for k in kernels) - min(k["ts"] for k in kernels)

    decode = re.compile(r"gdn_decode|gated_delta")
    steps = [ks for ks in replays.values() if any(decode.search(k["name"]) for k in ks)]
    if not steps:
        return {"graph_us": None, "gdn_kernels": {}}
    median = sorted(steps, key=span)[len(steps) // 2]
    durations = defaultdict(list)
    for kernel in median:
        if GDN_KERNEL.search(kernel["name"]):
            durations[kernel["name"]].append(kernel["dur"])
    return {
        "graph_us": round(span(median)),
        "gdn_kernels": {name: round(statistics.mean(us), 1) for name, us in durations.items()},
    }


class Engine:
    def __init__(self, job: dict[str, Any]):
        import vllm

        self.vllm = vllm
        options = {
            "max_model_len": 2048 + job["steps"],
            "max_num_seqs": max(8, *job["batches"]),
            "worker_extension_cls": "engine_run.Profiler",
        }
        self.llm = vllm.LLM(job["model"], **options | job["llm"])
        self.vocabulary = self.llm.llm_engine.model_config.get_vocab_size()
        self.random = random.Random(0)  # both engines see the same prompts

    def generate(self, batch: int, tokens: int, **sampling: Any) -> tuple[list[Any], float]:
        ordinary = range(self.vocabulary * 3 // 4)  # special tokens lie at the end
        prompts = [
            {"prompt_token_ids": self.random.choices(ordinary, k=PROMPT_TOKENS)}
            for _ in range(batch)
        ]
        greedy = self.vllm.SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **sampling
        )
        start = time.perf_counter()
        outputs = self.llm.generate(prompts, greedy, use_tqdm=False)
        return outputs, time.perf_counter() - start

    def samples(self, batch: int) -> list[dict[str, Any]]:
        found = []
        for request in self.generate(batch, 128, logprobs=0)[0]:
            answer = request.outputs[0]
            steps = zip(answer.token_ids, answer.logprobs, strict=True)
            found.append(
                {
                    "prompt": list(request.prompt_token_ids),
                    "tokens": list(answer.token_ids),
                    "logprobs": [step[token].logprob for token, step in steps],
                }
            )
        return found

    def tokens_per_second(self, batch: int, steps: int, repeats: int) -> float:
        """Subtracting a short run from a long one leaves decode steps alone."""
        self.generate(batch, 16)
        seconds = [
            self.generate(batch, 16 + steps)[1] - self.generate(batch, 16)[1]
            for _ in range(repeats)
        ]
        return round(batch * steps / statistics.median(seconds), 1)

    def profile(self, batch: int) -> dict[str, Any]:
        self.llm.collective_rpc("start_graph_profile")
        self.generate(batch, 40)
        return self.llm.collective_rpc("stop_graph_profile")[0]


def main() -> None:
    job = json.loads(sys.argv[1])
    engine = Engine(job)
    # Small and large batches can take different kernels: score rows of both.
    samples = engine.samples(8) + engine.samples(max(job["batches"]))[:8]
    speeds = {b: engine.tokens_per_second(b, job["steps"], job["repeats"]) for b in job["batches"]}
    # Last: once the profiler has run, launches stay slower.
    batches = {b: {"tokens_per_s": speeds[b], **engine.profile(b)} for b in job["batches"]}
    result = {
        "vllm": engine.vllm.__version__,
        "torch": torch.__version__,
        "gpu": torch.cuda.get_device_name(),
        "batches": batches,
        "samples": samples,
    }
    Path(sys.argv[2]).write_text(json.dumps(result))


if __name__ == "__main__":
    main()
