"""The commands that run in the server's Python, past their flags. They need no Typer."""

import contextlib
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from . import display
from .errors import PatchError
from .hosts import host_named
from .install import locate
from .measure import machine, ops


def _require_gpu(command: str) -> None:
    if machine.prepare() != "cuda":
        raise PatchError(f"`{command}` needs a GPU, and torch sees none. `check` runs without one.")


def _require_layers(layers: Mapping[Any, Sequence[Any]]) -> None:
    if not any(layers.values()):
        raise PatchError(
            "There is no layer for this kernel. For attention, name a model whose config has "
            "num_attention_heads, num_key_value_heads and a head_dim of at most 256, and no 4-bit "
            "cache. For moe, name one with experts, in bf16, fp16 or FP8 with block scales."
        )


def _check() -> int:
    if (device := machine.prepare()) == "cpu":
        machine.require_working_interpreter()
    from .measure.check import cases

    results = [case() for case in display.progress(cases(ops.records(), device), "Checking")]
    display.checked(results, machine.describe(device))
    return 0 if all(result.outcome.passed for result in results) else 1


def _bench(
    host: str,
    kernels: list[str],
    choice: dict[str, Any],
    batches: list[int],
    beside: str | None,
    as_json: bool,
) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # vLLM logs to stdout
        machine.prepare()
        from .measure import bench as timed
        from .measure.model import Choice
        from .measure.peers import installed_stock

        chosen = Choice(server := host_named(host), **choice)
        if chosen.warning:
            display.warn(chosen.warning)
        operations = ops.records(kernels)
        layers = {operation: operation.benchmark_layers(chosen) for operation in operations}
        layers = {operation: found for operation, found in layers.items() if found}
        _require_layers(layers)
        _require_gpu("bench")
        stock = installed_stock(server, Path(beside) if beside else None)
        with display.waiting("Compiling"):
            timed.compile_ahead(layers)
        todo = timed.cells(layers, batches, stock)
        report = {
            "format": timed.FORMAT,
            "machine": machine.describe("cuda"),
            "stock": stock.name if stock else None,
            "other": stock.other_name if stock else None,
            "cells": [cell() for cell in display.progress(todo, "Timing")],
            "python_us": {
                operation.name: timed.python_time(operation, stock) for operation in layers
            },
            "entries": machine.own_entries(),
        }
    if as_json:
        print(json.dumps(report))
    else:
        display.benched(report, server.title)
    return 0


def _tune(host: str, kernels: list[str], choice: dict[str, Any], as_json: bool) -> int:
    with contextlib.redirect_stdout(sys.stderr):
        if not (choice["model"] or choice["heads"]):
            raise PatchError("Name a model, as in `tune Qwen/Qwen3.5-4B`, or give --heads 16,32.")
        machine.prepare()
        from gdn_decode import tuning

        from .measure.model import Choice
        from .measure.peers import installed_stock
        from .tune import search, store

        chosen = Choice(server := host_named(host), **choice)
        if chosen.warning:
            display.warn(chosen.warning)
        layers = {operation: operation.chosen_layers(chosen) for operation in ops.records(kernels)}
        _require_layers(layers)
        _require_gpu("tune")
        if moved := store.save({}):  # now, so that a folder that is not writable costs no time
            display.say(f"The earlier table was damaged. It is kept as {moved}.", "yellow")
        stock = installed_stock(server)
        try:
            with search.searches(layers, stock) as todo:
                results = [asdict(run()) for run in display.progress(todo, "Tuning")]
        except KeyboardInterrupt:
            display.error(f"Interrupted. {tuning.path()} has the kernels that were finished.")
            return 130
    report = {
        "format": search.FORMAT,
        "machine": machine.describe("cuda"),
        "stock": stock.name if stock else None,
        "table": str(tuning.path()),
        "results": results,
        "entries": machine.own_entries(),
    }
    if as_json:
        print(json.dumps(report))
    else:
        display.tuned(report, server.title)
    return 0


def _compare(
    load: dict[str, Any], stock_flags: str, together: bool, as_json: bool, **options: Any
) -> int:
    (environment := locate.probe(host_named("vllm"))).require_host()
    from .compare import command, rounds  # with packages that vLLM brings

    with display.waiting("Reading the prompts"):
        loads = command.LoadOptions(**load).loads()
    with display.steps(rounds.count_steps(loads, options["repeats"])) as tell:
        report = command.compare(
            environment,
            loads=loads,
            stock_flags={"stock": stock_flags},
            groups=[["stock", "patched"]] if together else [["stock"], ["patched"]],
            tell=tell,
            warn=display.warn,
            **options,
        )
    if as_json:
        print(json.dumps(report))
    else:
        display.compared(report)
    return 0


def _qualify(model: str | None, flags: list[str], as_json: bool) -> int:
    (environment := locate.probe(host_named("vllm"))).require_host()
    with contextlib.redirect_stdout(sys.stderr):
        _require_gpu("qualify")
        from .qualify import command

        with display.steps(command.most_steps(model, flags)) as tell:
            report = command.qualify(environment, model, flags, tell)
    if as_json:
        print(json.dumps(report))
    else:
        display.qualified(report)
    return 0 if report["passed"] else 1


_COMMANDS: dict[str, Callable[..., int]] = {
    "check": _check,
    "bench": _bench,
    "tune": _tune,
    "compare": _compare,
    "qualify": _qualify,
}


def run(command: str, options: dict[str, Any]) -> int:
    """Return the exit code. `options` holds only JSON's values."""
    try:
        return _COMMANDS[command](**options)
    except (PatchError, OSError) as error:
        display.failure(error)
        return 1
    except KeyboardInterrupt:
        return 130
