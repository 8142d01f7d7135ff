"""Many short requests to a patched `vllm serve`, with shared prefixes, aborts and preemption.

    pip install -e . && python -m benchmarks.soak MODEL -- FLAGS > soak.json

It fails unless every request succeeds with finite log-probabilities, memory is flat, and fixed
prompts are as close to fp32 transformers afterwards as before. Nothing else may use the GPU.

vLLM's default cache takes all the memory that its warm-up leaves, which a burst of short prompts
then puts to the test. If FLAGS fix the cache's size, they must make it small enough to preempt.

FlashAttention 3's scratch grows now and then, in stock too, and so does any step's with a new
largest batch. To see a leak, add `--attention-backend TRITON_ATTN --max-num-batched-tokens 2048`.
"""

import argparse
import asyncio
import contextlib
import json
import math
import os
import random
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import psutil
import torch
from transformers import AutoModelForCausalLM

from gdn_patch.compare import setups
from gdn_patch.compare.client import Client, connected, samples, total, wait_until_up
from gdn_patch.compare.server import Server, servers_for
from gdn_patch.hosts.vllm import VLLM
from gdn_patch.install import lending, locate
from scripts import revisions

ROUNDS, USERS, ABORTED, BURST = 10, 64, 0.1, 800
SECONDS_FOR_AN_ANSWER = 600


class Answer(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]


class _HangUpError(Exception):
    pass


async def ask(client: Client, prompt: list[int], tokens: int, hang_up: float = math.inf) -> Answer:
    answer = Answer(prompt, [], [])

    def note(piece: dict[str, Any]) -> None:
        (choice,) = piece["choices"]
        answer.tokens.extend(choice["token_ids"])
        answer.logprobs.extend(choice["logprobs"]["token_logprobs"])
        if len(answer.tokens) >= hang_up:
            raise _HangUpError

    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0}
    body |= {"ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    with contextlib.suppress(_HangUpError):
        await asyncio.wait_for(client.stream(body, note), SECONDS_FOR_AN_ANSWER)
    # vLLM writes -9999 for what JSON cannot hold.
    if len(answer.tokens) < min(tokens, hang_up) or not all(
        -9999 < x <= 0 for x in answer.logprobs
    ):
        sys.exit(f"An answer is cut short or not finite: {answer}")
    return answer


async def ask_all(
    client: Client, requests: Sequence[tuple[Any, ...]], at_once: int = USERS
) -> list[Answer]:
    users = asyncio.Semaphore(at_once)

    async def one(request: tuple[Any, ...]) -> Answer:
        async with users:
            return await ask(client, *request)

    return await asyncio.gather(*map(one, requests))


def mebibytes(server: Server) -> dict[str, int]:
    free, total = torch.cuda.mem_get_info()
    family = [first := psutil.Process(server.process.pid), *first.children(recursive=True)]
    return {"gpu": total - free >> 20, "host": sum(p.memory_info().rss for p in family) >> 20}


@torch.inference_mode()
def mean_error(model: Any, answers: Sequence[Answer]) -> float:
    errors = []
    for prompt, tokens, logprobs in answers:
        ids = torch.tensor([prompt + tokens], device="cuda")
        logits = model(ids[:, :-1], use_cache=False, logits_to_keep=len(tokens)).logits[0]
        exact = logits.log_softmax(-1).gather(1, ids[0, -len(tokens) :, None])[:, 0]
        errors.append((exact.cpu() - torch.tensor(logprobs)).abs())
    return round(torch.cat(errors).mean().item(), 5)


async def soak(client: Client, count: int) -> tuple[dict[str, Any], list[list[Answer]]]:
    server, source = client.server, random.Random(0)
    (cache, *_) = samples(await client.page("/metrics"), "vllm:cache_config_info")
    block, vocabulary = int(cache.labels["block_size"]), server.reading.ordinary_tokens

    def text(length: int) -> list[int]:
        return source.choices(vocabulary, k=length)

    # Most answers cross the end of a block, where a request needs more of the cache.
    prefixes = [text(2 * block - 32) for _ in range(8)]
    fixed = [(prefix + text(tail), 48) for prefix in prefixes for tail in (1, 9, 33, 34)]

    def request() -> tuple[Any, ...]:
        prompt, tokens = (
            source.choice(prefixes) + text(source.randint(1, 36)),
            source.randint(4, 40),
        )
        return (prompt, 200, tokens) if source.random() < ABORTED else (prompt, tokens)

    before, memory, aborted = await ask_all(client, fixed), [], 0
    await ask_all(client, [(text(10), 8) for _ in range(BURST)], BURST)
    for _ in range(ROUNDS):
        requests = [request() for _ in range(count // ROUNDS)]
        await ask_all(client, requests)
        aborted += sum(len(request) == 3 for request in requests)
        memory.append(mebibytes(server))
    after = await ask_all(client, fixed)
    counters = {
        "preemptions": "vllm:num_preemptions_total",
        "cached_tokens": "vllm:prefix_cache_hits_total",
        "fallbacks": "gdn_decode_fallbacks_total",
    }
    metrics = await client.page("/metrics")
    report: dict[str, Any] = {name: total(metrics, its) for name, its in counters.items()}
    return report | {
        **{"requests": count // ROUNDS * ROUNDS, "aborted": aborted, "mebibytes": memory},
        **{"info": [sample.labels for sample in samples(metrics, "gdn_decode_info")]},
        "log": server.our_lines(),
    }, [before, after]


async def connect_and_soak(server: Server, count: int) -> tuple[dict[str, Any], list[list[Answer]]]:
    async with connected(server) as client:
        return await soak(client, count)


def faults(report: dict[str, Any]) -> list[str]:
    (before, after), (_, warm, *_, last) = report["mean_logprob_error"], report["mebibytes"]
    holds = {
        "nothing was preempted": report["preemptions"] or not report["has_fixed_cache"],
        "no prefix was shared": report["cached_tokens"],
        "the patch fell back, or never ran": report["info"] and not report["fallbacks"],
        "memory grew by over 1%": all(last[kind] <= 1.01 * warm[kind] for kind in last),
        "the error grew by over a quarter": after <= 1.25 * before,
    }
    return [fault for fault, held in holds.items() if not held]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--commit", help="to note in the report, outside a git checkout")
    own, flags = setups.split_off_flags(sys.argv[1:])
    arguments = parser.parse_args(own)

    environment = locate.servers(VLLM, sys.executable)
    about: dict[str, Any] = {"format": 1, "commit": arguments.commit or revisions.head()}
    about |= {"gpu": torch.cuda.get_device_name(), "host": str(environment.require_host())}
    torch.cuda.mem_get_info()  # takes this process's share before vLLM measures what is free
    with lending.with_us(environment, os.environ) as environ:
        setup = setups.Setup("patched", flags, environ)
        (server,) = servers_for(sys.executable, arguments.model, [setup])
        with server.started():
            exact = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
            wait_until_up(server)
            report, answers = asyncio.run(connect_and_soak(server, arguments.requests))
    fixing = map(server.reading.flags.get, ("kv_cache_memory_bytes", "num_gpu_blocks_override"))
    about |= {"flags": server.secrets.shown(flags), "has_fixed_cache": any(fixing)}
    report["mean_logprob_error"] = [mean_error(exact.to("cuda"), some) for some in answers]
    report = about | report
    print(json.dumps(report))
    sys.exit("; ".join(faults(report)) or None)


if __name__ == "__main__":
    main()
