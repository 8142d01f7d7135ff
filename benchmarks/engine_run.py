"""One engine's share of engine.py: python engine_run.py JOB_JSON RESULT_FILE"""

import itertools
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
GDN_KERNEL = re.compile(r"gdn|gat(ed|ing)_delta|conv1d_update|replayssm")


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
            events = json.loads(trace.read_bytes())["traceEvents"]
        kernels = {event["name"] for event in events if event.get("cat") == "kernel"}
        return typical_graph(events) | {"ran": sorted(filter(GDN_KERNEL.search, kernels))}


def typical_graph(events: list[dict[str, Any]]) -> dict[str, Any]:
    """The mean of 16 decode steps in a row, which with deferred writes is one cycle.

    They are the middle ones, when all rows are decoding. Steps with a prefill have no such graph.
    `step_us` adds the kernels between the graphs, such as the head, but no wait for the CPU.
    """
    replays: dict[int, list[dict[str, Any]]] = {
        event["args"]["correlation"]: []
        for event in events
        if "GraphLaunch" in event.get("name", "")
    }
    ran = [event for event in events if event.get("cat") == "kernel"]
    for event in ran:
        if event["args"]["correlation"] in replays:
            replays[event["args"]["correlation"]].append(event)

    def start(kernels: list[dict[str, Any]]) -> float:
        return min(k["ts"] for k in kernels)

    def end(kernels: list[dict[str, Any]]) -> float:
        return max(k["ts"] + k["dur"] for k in kernels)

    decode = re.compile(r"gdn_decode|gat(ed|ing)_delta")
    steps = [ks for ks in replays.values() if any(decode.search(k["name"]) for k in ks)]
    if not steps:
        return {"graph_us": None, "gdn_kernels": {}}
    cycle = steps[max(len(steps) // 2 - 8, 0) :][:16]
    durations = defaultdict(list)
    for kernel in itertools.chain(*cycle):
        if GDN_KERNEL.search(kernel["name"]):
            durations[kernel["name"]].append(kernel["dur"])
    graph = statistics.mean(end(kernels) - start(kernels) for kernels in cycle)
    gaps = [(end(before), start(after)) for before, after in itertools.pairwise(cycle)]
    between = [sum(k["dur"] for k in ran if begin <= k["ts"] < stop) for begin, stop in gaps]
    return {
        "graph_us": round(graph),
        "step_us": round(graph + statistics.mean(between or [0])),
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

    def generate(self, lengths: list[int], **sampling: Any) -> tuple[list[Any], float]:
        """One request for each of these numbers of new tokens."""
        ordinary = range(self.vocabulary * 3 // 4)  # special tokens lie at the end
        prompts = [
            {"prompt_token_ids": self.random.choices(ordinary, k=PROMPT_TOKENS)} for _ in lengths
        ]
        greedy = {"temperature": 0, "ignore_eos": True, "detokenize": False, **sampling}
        options = [self.vllm.SamplingParams(max_tokens=length, **greedy) for length in lengths]
        start = time.perf_counter()
        outputs = self.llm.generate(prompts, options, use_tqdm=False)
        return outputs, time.perf_counter() - start

    def samples(self, lengths: list[int]) -> list[dict[str, Any]]:
        found = []
        for request in self.generate(lengths, logprobs=0)[0][:8]:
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
        seconds = [
            self.generate([16 + steps] * batch)[1] - self.generate([16] * batch)[1]
            for _ in range(repeats)
        ]
        return round(batch * steps / statistics.median(seconds), 1)

    def profile(self, lengths: list[int]) -> dict[str, Any]:
        self.llm.collective_rpc("start_graph_profile")
        self.generate(lengths)
        return self.llm.collective_rpc("stop_graph_profile")[0]

    def measure(self, job: dict[str, Any]) -> dict[str, Any]:
        batches, steps, most = job["batches"], job["steps"], max(8, *job["batches"])
        if not steps:
            return {str(batch): self.profile([48] * batch) for batch in batches}
        # More requests than fit, of many lengths: as one ends, the next one's prefill joins in.
        arrivals = [self.random.randint(8, 72) for _ in range(2 * most)]
        # Small, large and mixed batches take different kernels: score rows of each.
        samples = self.samples([128] * 8) + self.samples([64] * most)
        samples += self.samples([64] * 8 + arrivals[: most + 8])
        speeds = {str(b): self.tokens_per_second(b, steps, job["repeats"]) for b in batches}
        speeds["mixed"] = round(sum(arrivals) / self.generate(arrivals)[1], 1)
        # Last: once the profiler has run, launches stay slower.
        profiles = {str(batch): self.profile([32] * batch) for batch in batches}
        profiles["mixed"] = self.profile([2, 4] * (most // 2 + 4)) | typical_graph([])
        return {
            "vllm": self.vllm.__version__,
            "torch": torch.__version__,
            "gpu": torch.cuda.get_device_name(),
            "batches": {name: {"tokens_per_s": speeds[name], **profiles[name]} for name in speeds},
            "samples": samples,
        }


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    Path(sys.argv[2]).write_text(json.dumps(Engine(job).measure(job)))
