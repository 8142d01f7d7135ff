"""The README's table: stock vLLM, stock at its best, and gdn-decode, under `compare`'s load.

    pip install -e . && python -m benchmarks.headline MODEL [--together] -- FLAGS > headline.json

It prints the table to stderr. A baseline without FlashInfer would flatter us, so that is refused.
"""

import argparse
import json
import os
import platform
import shlex
import statistics
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from gdn_patch import display
from gdn_patch.compare import command, rounds, setups
from gdn_patch.hosts.vllm import VLLM
from gdn_patch.install import locate
from scripts import revisions

# As `compare --stock-flags` takes them
BEST = (
    "VLLM_V1_OUTPUT_PROC_CHUNK_SIZE=1024 --use-replayssm "
    "-cc.max_prefill_cudagraph_capture_tokens=2048"
)
# Random weights accept no draft, so each step is told to accept enough for 3 tokens.
MTP = {"method": "mtp", "num_speculative_tokens": 3}
MTP |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 3}
BEST_MTP = MTP | {"draft_lm_head_quantization": "fp8"}

# With --together: who is up at once, and the GiB of cache that 128 users of the 4B need
GROUPS = {"plain": [["stock", "best", "patched"]], "MTP": [["stock"], ["best", "patched"]]}
CACHE, STOCKS_CACHE_WITH_MTP = {"plain": 18, "MTP": 34}, 48
ROUNDS = {"plain": 5, "MTP": 3}


def setups_for(decoding: str, together: bool) -> tuple[list[str], dict[str, str]]:
    """The flags of all servers, and each stock one's own."""
    flags, own = [], {"stock": "", "best": BEST}
    if together:
        flags += ["--kv-cache-memory-bytes", f"{CACHE[decoding]}G"]
        flags += ["--gpu-memory-utilization", "0.05", "--max-num-seqs", "256"]
    if decoding == "MTP":
        flags += ["--speculative-config", json.dumps(MTP)]
        own["best"] += f" --speculative-config {shlex.quote(json.dumps(BEST_MTP))}"
        own["stock"] = f"--kv-cache-memory-bytes {STOCKS_CACHE_WITH_MTP}G" * together
    return flags, own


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

    loads = command.LoadOptions(given.users, seconds=given.seconds).loads()
    report: dict[str, Any] = {"format": 1, "commit": given.commit or revisions.head()}
    report["cpu"] = f"{os.cpu_count()} cores, {platform.machine()}"
    for decoding, repeats in ROUNDS.items():
        common, stock_flags = setups_for(decoding, given.together)
        with display.steps(rounds.count_steps(loads, repeats, servers=3)) as tell:
            report[decoding] = command.compare(
                *(locate.this_process(VLLM), given.model, [*flags, *common], loads),
                stock_flags=stock_flags,
                groups=GROUPS[decoding] if given.together else [["stock"], ["best"], ["patched"]],
                repeats=repeats,
                tell=tell,
                warn=display.warn,
            )
    print(json.dumps(report))
    print(table(report), file=sys.stderr)


if __name__ == "__main__":
    main()
