"""The command line. It prints, and decides nothing."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from . import __version__, display
from .errors import PatchError
from .hosts import host_named
from .install import apply as applying
from .install import locate
from .install import revert as reverting
from .install import status as inspecting
from .measure import machine, ops

app = typer.Typer(
    help="Faster Gated DeltaNet decoding for vLLM and SGLang. Start with `check`, then `apply`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


class Mode(str, Enum):
    file = "file"
    plugin = "plugin"


Kernel = Enum("Kernel", {name: name for name in ops.NAMES}, type=str)  # type: ignore[misc]


class StateDtype(str, Enum):
    fp32 = "fp32"
    bf16 = "bf16"
    fp16 = "fp16"


HostOption = Annotated[str, typer.Option(help="The server: vllm or sglang.")]
PythonOption = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="The Python that runs the server, if it is not this one."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON for scripts.")]
ModelArgument = Annotated[
    str | None, typer.Argument(help="A Hub id, a model's folder or its config.json.")
]
TpOption = Annotated[int, typer.Option(min=1, help="The server's tensor-parallel size.")]
KernelOption = Annotated[list[Kernel] | None, typer.Option(help="Only this one; repeatable.")]
HeadsOption = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY,VALUE", help="Head counts, in place of a model; repeatable."),
]
StateOption = Annotated[list[StateDtype] | None, typer.Option(help="State dtype; repeatable.")]


@contextlib.contextmanager
def _plain_errors(exit_code: int = 1) -> Iterator[None]:
    try:
        yield
    except PatchError as error:
        display.error(str(error))
        raise typer.Exit(exit_code) from None
    except OSError as error:
        display.error(f"{error}. Check that path and its permissions, then run this again.")
        raise typer.Exit(exit_code) from None


@app.command()
def apply(
    mode: Annotated[
        Mode,
        typer.Option(
            help="file appends a block to up to three modules; plugin changes no file of the host."
        ),
    ] = Mode.file,
    host: HostOption = "vllm",
    python: PythonOption = None,
    half_reads: Annotated[
        bool,
        typer.Option(
            "--half-reads", help="With vLLM's --use-replayssm: faster, with slightly more rounding."
        ),
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the changes; make none.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Also replace code that no tested release has.")
    ] = False,
) -> None:
    """Put the kernels into an installed vLLM or SGLang."""
    with _plain_errors():
        environment = locate.probe(host_named(host), python)
        applied = applying.apply(
            environment, mode.value, force=force, dry_run=dry_run, half_reads=half_reads
        )
    display.applied(applied, mode.value, dry_run)
    for obstacle in inspecting.obstacles(
        environment, applied.compatibility.row, mode.value, os.environ
    ):
        display.say(f"In the way: {obstacle}", "yellow")


@app.command()
def revert(host: HostOption = "vllm", python: PythonOption = None) -> None:
    """Take the kernels out again, and remove all that `apply` left."""
    with _plain_errors():
        report = reverting.revert(locate.probe(host_named(host), python))
    display.say("\n".join(report))


@app.command()
def status(
    host: HostOption = "vllm", python: PythonOption = None, as_json: JsonOption = False
) -> None:
    """Say what a server started now would run.

    Exit code: 0 patched, 1 stock, 3 removed by an upgrade, 4 broken, 5 blocked, 6 no host.
    """
    with _plain_errors(inspecting.State.NO_HOST):
        environment = locate.probe(host_named(host), python)
    with _plain_errors(inspecting.State.BROKEN):
        found = inspecting.status(environment, os.environ)
    if as_json:
        print(
            json.dumps({"format": 1, **asdict(found), "state": found.state.name.lower()}, indent=2)
        )
    else:
        display.status(found, environment.host.title)
    raise typer.Exit(found.state.value)


@app.command()
def check() -> None:
    """Run the kernels against the reference, on this machine's GPU or without one."""
    with _plain_errors():
        if (device := machine.prepare()) == "cpu":
            machine.require_working_interpreter()
        from .measure.check import cases

        results = [case() for case in display.progress(cases(ops.records(), device), "Checking")]
    display.checked(results, machine.describe(device))
    raise typer.Exit(0 if all(result.outcome.passed for result in results) else 1)


def _values(chosen: Sequence[Enum] | None) -> list[str]:
    return [member.value for member in chosen or []]


def _require_gpu(command: str) -> None:
    if machine.prepare() != "cuda":
        raise PatchError(f"`{command}` needs a GPU, and torch sees none. `check` runs without one.")


@app.command()
def bench(
    model: ModelArgument = None,
    tp: TpOption = 1,
    host: HostOption = "vllm",
    kernel: KernelOption = None,
    heads: HeadsOption = None,
    state: StateOption = None,
    batch: Annotated[list[int] | None, typer.Option(min=1, help="Batch size; repeatable.")] = None,
    beside: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Also time the packed kernel of the vLLM in this folder."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Time the kernels beside the installed host's, by default for all of Qwen's shapes."""
    with _plain_errors(), contextlib.redirect_stdout(sys.stderr):  # vLLM logs to stdout
        machine.prepare()
        from .measure import bench as timed
        from .measure.model import Choice
        from .measure.peers import installed_stock

        choice = Choice(server := host_named(host), model, tp, heads or [], _values(state))
        operations = ops.records(_values(kernel))
        layers = {operation: operation.benchmark_layers(choice) for operation in operations}
        _require_gpu("bench")
        stock = installed_stock(server, beside)
        with display.waiting("Compiling"):
            timed.compile_ahead(layers)
        todo = timed.cells(layers, batch or [], stock)
        report = {
            "format": timed.FORMAT,
            "machine": machine.describe("cuda"),
            "stock": stock.name if stock else None,
            "other": stock.other_name if stock else None,
            "cells": [cell() for cell in display.progress(todo, "Timing")],
            "python_us": {
                operation.name: timed.python_time(operation, stock) for operation in layers
            },
        }
    if as_json:
        print(json.dumps(report))
    else:
        display.benched(report, server.title)


@app.command()
def tune(
    model: ModelArgument = None,
    tp: TpOption = 1,
    host: HostOption = "vllm",
    kernel: KernelOption = None,
    heads: HeadsOption = None,
    state: StateOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find this GPU's fastest schedules for a model, and store them for the server."""
    with _plain_errors(), contextlib.redirect_stdout(sys.stderr):
        if not (model or heads):
            raise PatchError("Name a model, as in `tune Qwen/Qwen3.5-4B`, or give --heads 16,32.")
        machine.prepare()
        from gdn_decode import tuning

        from .measure.model import Choice
        from .measure.peers import installed_stock
        from .tune import search, store

        choice = Choice(server := host_named(host), model, tp, heads or [], _values(state))
        operations = ops.records(_values(kernel))
        layers = {operation: operation.chosen_layers(choice) for operation in operations}
        _require_gpu("tune")
        if moved := store.save({}):  # now, so that a folder that is not writable costs no time
            display.say(f"The earlier table was damaged. It is kept as {moved}.", "yellow")
        stock = installed_stock(server)
        try:
            with search.searches(layers, stock) as todo:
                results = [asdict(run()) for run in display.progress(todo, "Tuning")]
        except KeyboardInterrupt:
            display.error(f"Interrupted. {tuning.path()} has the kernels that were finished.")
            raise typer.Exit(130) from None
    report = {
        "format": search.FORMAT,
        "machine": machine.describe("cuda"),
        "stock": stock.name if stock else None,
        "table": str(tuning.path()),
        "results": results,
    }
    if as_json:
        print(json.dumps(report))
    else:
        display.tuned(report, server.title)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"gdn-decode {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass
