"""The README's table: stock vLLM, stock at its best, and gdn-decode, under `compare`'s load.

    pip install -e . && python -m benchmarks.headline MODEL [--together] -- FLAGS > headline.json

It prints the table to stderr. A baseline without FlashInfer would flatter us, so that is refused.
"""

import argparse
import json
import os
import platform
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from gdn_patch import display
from gdn_patch.compare import command, rounds, setups
from gdn_patch.compare.server import Server
from gdn_patch.hosts.vllm import VLLM
from gdn_patch.hosts.vllm.names import OUTPUTS_AT_ONCE
from gdn_patch.install import figures, locate
from scripts import revisions

_GRAPHS = json.dumps({"max_prefill_cudagraph_capture_tokens": 2048})
BEST_FLAGS = ("--compilation-config", _GRAPHS, "--use-replayssm")
# Random weights accept no draft, so each step is told to accept enough for 3 tokens.
MTP = {"method": "mtp", "num_speculative_tokens": 3}
MTP |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 3}
BEST_MTP = MTP | {"draft_lm_head_quantization": "fp8"}

# With --together: who is up at once, with the GiB of cache that 128 users of the 4B need
GROUPS = {
    "plain": [{"stock": 18, "best": 18, "patched": 18}],
    "MTP": [{"stock": 48}, {"best": 34, "patched": 34}],
}
ROUNDS = {"plain": 5, "MTP": 3}


def flags_of(name: str, decoding: str, cache_gib: int | None) -> list[str]:
    flags = [*BEST_FLAGS] if name == "best" else []
    if decoding == "MTP":
        flags += ["--speculative-config", json.dumps(BEST_MTP if name == "best" else MTP)]
    if cache_gib:
        flags += ["--kv-cache-memory-bytes", f"{cache_gib}G", "--gpu-memory-utilization", "0.05"]
        flags += ["--max-num-seqs", "256"]  # vLLM wants a block for each
    return flags


def groups_for(
    decoding: str, model: str, flags: Sequence[str], together: bool, ours: Mapping[str, str]
) -> Iterator[list[Server]]:
    stock = setups.switched(os.environ, patched=False)
    environs = {"stock": stock, "best": stock | {OUTPUTS_AT_ONCE: "1024"}, "patched": ours}
    alone: list[Any] = [{name: None} for name in environs]
    for group in GROUPS[decoding] if together else alone:
        given = {name: [*flags, *flags_of(name, decoding, gib)] for name, gib in group.items()}
        yield [Server(name, sys.executable, model, given[name], environs[name]) for name in given]


def ratios(load: Mapping[str, Any], baseline: str) -> list[float]:
    """Round by round."""
    ours, theirs = (load[name]["tokens_per_s"]["rounds"] for name in ("patched", baseline))
    return [new / old for new, old in zip(ours, theirs, strict=True)]


def table(report: Mapping[str, Any]) -> str:
    lines = [
        "| Decoding | Users | Stock | Best | Patched | Over stock | Over best | First token, ms |",
        "|---|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for decoding in GROUPS:
        for load in report[decoding]["loads"]:
            speeds = (load[name]["tokens_per_s"]["median"] for name in ("stock", "best", "patched"))
            waits = (load[name]["first_token_ms"]["median"] for name in ("stock", "patched"))
            cells = [decoding, str(load["users"]), *(f"{speed:,.0f}" for speed in speeds)]
            cells += [f"{statistics.median(ratios(load, name)):.2f}x" for name in ("stock", "best")]
            cells.append(" → ".join(f"{wait:.0f}" for wait in waits))
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--users", default="1,32,128")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--together", action="store_true", help="take turns; needs 100 GB")
    parser.add_argument("--commit", help="to note in the report, outside a git checkout")
    own, flags = setups.split_off_flags(sys.argv[1:])
    given = parser.parse_args(own)
    if not find_spec("flashinfer"):
        parser.error("FlashInfer is not installed, so stock would not run as its users have it")

    environment = locate.this_process(VLLM)
    loads = command.loads(given.users, None, None, 512, given.seconds)
    report: dict[str, Any] = {
        **{"format": 1, "commit": given.commit or revisions.head(), "together": given.together},
        **{"gpus": figures.gpus(), "cpu": f"{os.cpu_count()} cores, {platform.machine()}"},
        **{"host": str(environment.require_host()), "flags": flags},
    }
    with setups.with_us(environment, os.environ) as ours:
        for decoding, repeats in ROUNDS.items():
            groups = list(groups_for(decoding, given.model, flags, given.together, ours))
            with display.steps(rounds.count_steps(loads, repeats, servers=3)) as tell:
                report[decoding] = rounds.run(groups, loads, repeats, tell, command.require_ours)
    print(json.dumps(report))
    print(table(report), file=sys.stderr)


if __name__ == "__main__":
    main()
