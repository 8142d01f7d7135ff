"""One engine's work, in a process of its own. It adds a line of JSON to a file at each stage."""

import importlib
import json
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .. import vllm_config
from ..features import NEXT_REPLAY, SPECULATION
from ..hosts.vllm import names
from ..server.vllm import host, metrics, qualified
from .driver import Answer, Driver
from .scenarios import SCENARIOS

# None of them chooses a path, so a pass holds for any other values.
SIZES = {"max_model_len": 8192, "max_num_seqs": 32, "max_num_batched_tokens": 8192}


def start(command_line: Sequence[str]) -> Any:
    """As `vllm serve` would."""
    flags, vllm = vllm_config.parsed(command_line), importlib.import_module("vllm")
    vars(flags).update(SIZES)
    server = importlib.import_module("vllm.usage.usage_lib").UsageContext.OPENAI_API_SERVER
    return vllm.LLMEngine.from_engine_args(vllm.AsyncEngineArgs.from_cli_args(flags), server)


def _features(config: Any) -> dict[str, Any]:
    """Those that every worker has used, and those that any has withdrawn."""
    reports = metrics.latest_reports()
    used = set.intersection(*(set(report["in use"]) for report in reports)) if reports else set()
    standings = [pair for report in reports for pair in report["unreviewed"].items()]
    used -= {name for name, standing in standings if standing == "pending"}
    if not config.num_speculative_tokens:
        used.discard(SPECULATION.name)
    if host.model_type(config) != names.QWEN3_NEXT_TYPE:
        used.discard(NEXT_REPLAY.name)
    return {"used": sorted(used), "withdrawn": [n for n, x in standings if x == "failed"]}


def work(
    driver: Driver, others: Mapping[str, Sequence[Answer]] | None, note: Callable[..., None]
) -> None:
    """Stock gets the `others`' answers, and scores those and its own."""
    if others is not None:
        note(scores={name: driver.errors_of(answers) for name, answers in others.items()})
    todo = [name for name, scenario in SCENARIOS.items() if scenario.applies(driver.config)]
    model = driver.config.model_config
    note(todo=todo, engine=qualified.engine_of(model), rounding=torch.finfo(model.dtype).eps)
    for name in todo:
        note(stage=name)
        driver.outputs = {}
        driver.random.seed(name)
        count, answers = SCENARIOS[name].run(driver), [*driver.outputs.values()]
        if driver.step_tokens > 1:  # vLLM prefills placeholder drafts into one-token prompts
            answers = [answer for answer in answers if len(answer["prompt"]) > 1]
        found = {"answers": answers} if others is None else {"errors": driver.errors_of(answers)}
        note(ran=name, count=count, **found, **_features(driver.config))


def main(job_file: str) -> None:
    job = json.loads(Path(job_file).read_bytes())

    def note(**what: Any) -> None:
        with Path(job["notes"]).open("a") as notes:
            print(json.dumps(what), file=notes)

    try:
        metrics.make_file()
        work(Driver(start(job["command_line"])), job["others"], note)
    except Exception as error:
        traceback.print_exc()
        note(error=f"{type(error).__name__}: {error}")
    note(has_ended=True)
