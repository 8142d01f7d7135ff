"""One model's rows of the README's table: stock vLLM, stock at its best, and gdn-decode.

    pip install -e . && python -m benchmarks.headline MODEL [--together] -- FLAGS > model.json

It prints the rows to stderr. results/headline.json is a list of such reports.
A baseline without FlashInfer would flatter us, so that is refused.
"""

import argparse
import json
import os
import platform
import shlex
import statistics
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from gdn_patch import display
from gdn_patch.compare import command, rounds, setups
from gdn_patch.compare.load import Load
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

QWENS_SAMPLING = {"temperature": 1, "top_p": 0.95, "top_k": 20, "presence_penalty": 1.5}
DECODINGS, SERVERS = ("plain", "MTP"), ("stock", "best", "patched")
ROUNDS, AGENTS = 3, 8
MOST_WITH_MTP = 32  # users. Stock keeps a state for each draft, so more would not fit.
TOGETHER = "--kv-cache-memory-bytes 20G --gpu-memory-utilization 0.05 --max-num-seqs 256"


def setups_for(decoding: str, together: bool) -> tuple[list[str], dict[str, str]]:
    """The flags of all servers, and each stock one's own."""
    flags, own = TOGETHER.split() * together, {"stock": "", "best": BEST}
    if decoding == "MTP":
        flags += ["--speculative-config", json.dumps(MTP)]
        own["best"] += f" --speculative-config {shlex.quote(json.dumps(BEST_MTP))}"
    return flags, own


def loads_for(decoding: str, users: str, seconds: float) -> list[Load]:
    common: dict[str, Any] = {"seconds": seconds, "sampling": json.dumps(QWENS_SAMPLING)}
    loads = command.LoadOptions(users, **common).loads()
    loads += command.LoadOptions(str(AGENTS), agents=True, **common).loads()
    return [load for load in loads if decoding == "plain" or load.users <= MOST_WITH_MTP]


def ratios(load: Mapping[str, Any], baseline: str) -> list[float]:
    """Round by round."""
    ours, theirs = (load[name]["tokens_per_s"]["rounds"] for name in ("patched", baseline))
    return [new / old for new, old in zip(ours, theirs, strict=True)]


def _row(model: str, decoding: str, load: Mapping[str, Any]) -> list[str]:
    who = "agents" if "agents" in load["prompts"] else "user" + "s" * (load["users"] > 1)
    speeds = (load[name]["tokens_per_s"]["median"] for name in SERVERS)
    gains = (statistics.median(ratios(load, name)) for name in ("stock", "best"))
    waits = [load[name]["first_token_ms"] for name in ("stock", "patched")]
    return [
        *(model, f"{load['users']} {who}" + ", MTP" * (decoding == "MTP")),
        *(f"{speed:,.0f}" for speed in speeds),
        *(f"{gain:.2f}x" for gain in gains),
        " → ".join(f"{wait['median']:.0f}" for wait in waits) if all(waits) else "",
    ]


def table(reports: Sequence[Mapping[str, Any]]) -> str:
    rows = [
        _row(report["name"], decoding, load)
        for report in reports
        for decoding in DECODINGS
        for load in report[decoding]["loads"]
    ]
    lines = [
        "| Model | Load | Stock | Best | Patched | Over stock | Over best | First token, ms |",
        "|---|---|--:|--:|--:|--:|--:|--:|",
    ]
    return "\n".join([*lines, *(f"| {' | '.join(row)} |" for row in rows)])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--name", help="in the table; by default the model")
    parser.add_argument("--users", default="1,32,128")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--together", action="store_true", help="take turns; the 4B needs 100 GB")
    parser.add_argument("--commit", help="to note in the report, outside a git checkout")
    own, flags = setups.split_off_flags(sys.argv[1:])
    given = parser.parse_args(own)
    if not find_spec("flashinfer"):
        parser.error("FlashInfer is not installed, so stock would not run as its users have it")

    report: dict[str, Any] = {"format": 1, "commit": given.commit or revisions.head()}
    report["cpu"] = f"{os.cpu_count()} cores, {platform.machine()}"
    report["name"] = given.name or given.model
    for decoding in DECODINGS:
        loads = loads_for(decoding, given.users, given.seconds)
        common, stock_flags = setups_for(decoding, given.together)
        with display.steps(rounds.count_steps(loads, ROUNDS, len(SERVERS))) as tell:
            report[decoding] = command.compare(
                *(locate.this_process(VLLM), given.model, [*common, *flags], loads),
                stock_flags=stock_flags,
                groups=[SERVERS] if given.together else [[name] for name in SERVERS],
                repeats=ROUNDS,
                tell=tell,
                warn=display.warn,
            )
    print(json.dumps(report))
    print(table([report]), file=sys.stderr)


if __name__ == "__main__":
    main()
