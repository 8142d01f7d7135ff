"""Compare your vLLM, stock and patched, on your model: speed, kernels and accuracy.

    python apply_kernel.py apply
    python benchmarks/engine.py Qwen/Qwen3.5-4B

With --replay it also runs --use-replayssm: stock, patched, and patched with half reads.
Each engine runs in a process of its own; stock ones with GDN_DECODE_DISABLE=1. Accuracy loads
the model in fp32 through transformers, on one GPU: use --no-accuracy if it does not fit.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from itertools import groupby
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

HERE = Path(__file__).absolute().parent
sys.path.append(str(HERE.parent))  # it needs no install

from gdn_patch import process, settings  # noqa: E402
from gdn_patch.install import lending  # noqa: E402

# name -> (patched, --use-replayssm, half reads)
ENGINES = {
    "stock": (False, False, False),
    "patched": (True, False, False),
    "stock, replay": (False, True, False),
    "patched, replay": (True, True, False),
    "patched, half reads": (True, True, True),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a Hub id or a folder")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 32, 256])
    parser.add_argument("--steps", type=int, default=256, help="decode steps timed per repeat")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--llm", type=json.loads, default={}, help="more LLM() arguments, as JSON")
    parser.add_argument("--replay", action="store_true", help="also with deferred writes")
    parser.add_argument("--no-accuracy", action="store_true")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    arguments = parser.parse_args()
    if min(*arguments.batches, arguments.repeats) < 1 or arguments.steps < 16:
        parser.error("--batches and --repeats must be at least 1, and --steps at least 16")
    return arguments


def run_engine(job: dict[str, Any], name: str) -> dict[str, Any]:
    patched, replay, half_reads = ENGINES[name]
    if replay:
        job = job | {"llm": job["llm"] | {"use_replayssm": True}}
    # The workers import engine_run by name.
    environ = lending.switched(os.environ, patched=patched, first_on_path=HERE)
    environ[settings.HALF_READS] = str(int(half_reads))
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "result.json")
        command = [sys.executable, str(HERE / "engine_run.py"), json.dumps(job), str(result)]
        with process.running(command, environ, sys.stderr) as engine:
            engine.wait()
        if not result.exists():
            sys.exit(f"The engine ({name}) failed; its log is above.")
        return json.loads(result.read_bytes())


def add_accuracy(model_name: str, runs: dict[str, Any]) -> None:
    """Score each run's own greedy tokens under fp32 transformers.

    Comparing the runs' tokens with each other would say little: they part at the first near-tie.
    """
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32).to("cuda")
    for run in runs.values():
        shortfalls, errors = [], []
        for length, group in groupby(run["samples"], lambda sample: len(sample["tokens"])):
            samples = list(group)
            ids = torch.tensor([s["prompt"] + s["tokens"] for s in samples], device="cuda")
            with torch.inference_mode():
                logits = model(ids[:, :-1], use_cache=False, logits_to_keep=length).logits
            exact = logits.log_softmax(-1)
            chosen = exact.gather(2, ids[:, -length:, None])[..., 0].cpu()
            shortfalls.append((exact.amax(-1).cpu() - chosen).flatten())
            errors.append((torch.tensor([s["logprobs"] for s in samples]) - chosen).abs().flatten())
        shortfall, error = torch.cat(shortfalls), torch.cat(errors)
        run["accuracy"] = {
            "tokens": len(error),
            "same_as_fp32": int((shortfall == 0).sum()),
            "worst_shortfall": round(shortfall.max().item(), 4),
            "mean_logprob_error": round(error.mean().item(), 5),
        }


def show(runs: dict[str, Any]) -> None:
    console = Console(markup=False)
    speed = Table("batch", "", "tokens/s", "graph, us", "GDN kernels", box=None)
    for batch in runs["stock"]["batches"]:
        for name, run in runs.items():
            cell = run["batches"][batch]
            kernels = "\n".join(f"{k} ({us} us)" for k, us in cell["gdn_kernels"].items())
            figures = (f"{cell['tokens_per_s']:.0f}", str(cell["graph_us"] or ""))
            speed.add_row(batch, name, *figures, kernels or "\n".join(cell["ran"]))
    console.print(speed)
    for name, run in runs.items():
        if scores := run.get("accuracy"):
            console.print(
                f"{name}: {scores['same_as_fp32']} of {scores['tokens']} tokens are fp32's choice, "
                f"the others at most {scores['worst_shortfall']} below it in log-probability; "
                f"mean log-probability error {scores['mean_logprob_error']}"
            )


def main() -> None:
    arguments = parse_arguments()
    status = [sys.executable, str(HERE.parent / "apply_kernel.py"), "status"]
    if subprocess.run(status, check=False).returncode:
        sys.exit("There is nothing to compare until `status` says Patched: run `apply` first.")

    job = {
        name: getattr(arguments, name) for name in ("model", "batches", "steps", "repeats", "llm")
    }
    names = [name for name, (_, replay, _) in ENGINES.items() if arguments.replay or not replay]
    runs = {name: run_engine(job, name) for name in names}
    try:
        if not arguments.no_accuracy:
            add_accuracy(arguments.model, runs)
    finally:  # keep the timings if the fp32 model does not load
        show(runs)
        if arguments.json:
            kept = {n: {k: v for k, v in run.items() if k != "samples"} for n, run in runs.items()}
            job["model"] = Path(arguments.model).name
            arguments.json.write_text(json.dumps({"format": 1, **job, **kept}, indent=1) + "\n")
    kernels = [k for cell in runs["patched"]["batches"].values() for k in cell["ran"]]
    if not any(kernel.startswith("gdn_decode_") for kernel in kernels):
        sys.exit("None of gdn-decode's kernels showed in the patched engine's profile.")


if __name__ == "__main__":
    main()
