"""The command line. It prints, and decides nothing."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from . import __version__, display, handover
from .errors import PatchError
from .hosts import host_named
from .install import apply as applying
from .install import forecast, locate
from .install import revert as reverting
from .install import status as inspecting
from .measure import ops

app = typer.Typer(
    help="Faster Gated DeltaNet layers for vLLM and SGLang. Start with `check`, then `apply`.",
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
    typer.Option(
        metavar="PATH", help="The server's Python, if it is neither this nor the activated one."
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON for scripts.")]
ModelArgument = Annotated[
    str | None, typer.Argument(help="A Hub id, a model's folder or its config.json.")
]
FlagsArgument = Annotated[
    list[str] | None, typer.Argument(help="After --: your flags for `vllm serve`.")
]
TpOption = Annotated[int, typer.Option(min=1, help="The server's tensor-parallel size.")]
KernelOption = Annotated[list[Kernel] | None, typer.Option(help="Only this one; repeatable.")]
HeadsOption = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY,VALUE", help="Head counts, in place of a model; repeatable."),
]
Fp8Option = Annotated[
    bool, typer.Option("--fp8-cache", help="Attention as with vLLM's --kv-cache-dtype fp8.")
]
StateOption = Annotated[list[StateDtype] | None, typer.Option(help="State dtype; repeatable.")]


@contextlib.contextmanager
def _plain_errors(exit_code: int = 1) -> Iterator[None]:
    try:
        yield
    except (PatchError, OSError) as error:
        display.failure(error)
        raise typer.Exit(exit_code) from None


@app.command()
def apply(
    mode: Annotated[
        Mode,
        typer.Option(
            help="file appends a block to some of the host's modules; plugin changes none."
        ),
    ] = Mode.file,
    host: HostOption = "vllm",
    python: PythonOption = None,
    half_reads: Annotated[
        bool,
        typer.Option(
            "--half-reads", help="With deferred writes: faster, with slightly more rounding."
        ),
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the changes; make none.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Also replace code that no tested release has.")
    ] = False,
    require_all: Annotated[
        bool, typer.Option("--require-all", help="Fail if this release would not get everything.")
    ] = False,
) -> None:
    """Put the kernels into an installed vLLM or SGLang."""
    with _plain_errors():
        environment = locate.servers(host_named(host), python)
        applied = applying.apply(
            environment,
            mode.value,
            force=force,
            dry_run=dry_run,
            half_reads=half_reads,
            require_all=require_all,
        )
    row = applied.compatibility.row
    applied.notes.extend(inspecting.detours(applied.compatibility.installed, row, os.environ))
    display.applied(applied, mode.value, dry_run)
    for obstacle in inspecting.obstacles(environment, row, mode.value, os.environ):
        display.say(f"In the way: {obstacle}", "yellow")


@app.command()
def revert(host: HostOption = "vllm", python: PythonOption = None) -> None:
    """Take the kernels out again, and remove all that `apply` left."""
    with _plain_errors():
        report = reverting.revert(locate.servers(host_named(host), python))
    display.say("\n".join(report))


@app.command()
def status(
    host: HostOption = "vllm",
    python: PythonOption = None,
    as_json: JsonOption = False,
    model: Annotated[
        str | None, typer.Argument(help="As for `vllm serve`. Adds each feature, on or off.")
    ] = None,
    flags: FlagsArgument = None,
) -> None:
    """Say what a server started now would run.

    Exit code: 0 patched, 1 stock, 3 removed by an upgrade, 4 broken, 5 blocked, 6 no host.
    """
    with _plain_errors(inspecting.State.NO_HOST):
        environment = locate.servers(host_named(host), python)
    with _plain_errors(inspecting.State.BROKEN):
        found = inspecting.status(environment, os.environ)
        if model:
            forecast.add_features(found, environment, [model, *(flags or [])], os.environ)
    if as_json:
        fields: dict[str, Any] = {"format": 1, **asdict(found), "state": found.state.name.lower()}
        features = {name: verdict._asdict() for name, verdict in fields.pop("features").items()}
        print(json.dumps(fields | ({"features": features} if model else {}), indent=2))
    else:
        display.status(found, environment.host.title)
    raise typer.Exit(found.state.value)


def _in_servers_python(command: str, host: str, python: str | None, /, **options: Any) -> None:
    with _plain_errors():
        servers = locate.servers(host_named(host), python).python
        if exit_code := handover.run(servers, command, options):
            raise typer.Exit(exit_code)


@app.command()
def check(host: HostOption = "vllm", python: PythonOption = None) -> None:
    """Run the kernels against the reference, on this machine's GPU or without one."""
    _in_servers_python("check", host, python)


def _values(chosen: Sequence[Enum] | None) -> list[str]:
    return [member.value for member in chosen or []]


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
    python: PythonOption = None,
    fp8_cache: Fp8Option = False,
) -> None:
    """Time the kernels beside the installed host's, by default for all of Qwen's shapes."""
    choice = {"model": model, "tp": tp, "heads": heads or [], "states": _values(state)}
    choice["fp8_cache"] = fp8_cache
    options = {"host": host, "kernels": _values(kernel), "choice": choice, "as_json": as_json}
    more = {"batches": batch or [], "beside": beside and str(beside)}
    _in_servers_python("bench", host, python, **options, **more)


@app.command()
def tune(
    model: ModelArgument = None,
    tp: TpOption = 1,
    host: HostOption = "vllm",
    kernel: KernelOption = None,
    heads: HeadsOption = None,
    state: StateOption = None,
    as_json: JsonOption = False,
    python: PythonOption = None,
    fp8_cache: Fp8Option = False,
) -> None:
    """Find this GPU's fastest schedules for a model, and store them for the server."""
    choice = {"model": model, "tp": tp, "heads": heads or [], "states": _values(state)}
    choice["fp8_cache"] = fp8_cache
    options = {"host": host, "kernels": _values(kernel), "choice": choice, "as_json": as_json}
    _in_servers_python("tune", host, python, **options)


@app.command()
def compare(
    model: Annotated[str, typer.Argument(help="A Hub id or a folder, as for `vllm serve`.")],
    flags: FlagsArgument = None,
    users: Annotated[
        str | None, typer.Option(help="Requests at once: 1,32,128, or 8 with --agents.")
    ] = None,
    prompts: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Your own requests: JSON, JSON lines, a table or text."),
    ] = None,
    prompt_tokens: Annotated[
        str | None,
        typer.Option(metavar="LENGTHS", help="Of random prompts: 256-1024, or such as 512,8192."),
    ] = None,
    output_tokens: Annotated[
        int | None, typer.Option(min=1, help="Of each answer: 512, or 128 with --agents.")
    ] = None,
    sampling: Annotated[
        str, typer.Option(metavar="model|greedy|JSON", help="model: the checkpoint's defaults.")
    ] = "greedy",
    agents: Annotated[
        bool, typer.Option("--agents", help="Users share a prefix, and their conversations grow.")
    ] = False,
    shared_tokens: Annotated[
        int | None, typer.Option(min=1, help="Of the agents' prefix: 8192.")
    ] = None,
    context_tokens: Annotated[
        int | None, typer.Option(min=1, help="At which an agent starts anew: up to 32768.")
    ] = None,
    stock_flags: Annotated[
        str, typer.Option(metavar='"FLAGS"', help="For stock alone. NAME=VALUE may come first.")
    ] = "",
    seconds: Annotated[float, typer.Option(min=0.1, max=3600, help="Of each round.")] = 10,
    repeats: Annotated[int, typer.Option(min=1, help="Rounds for each load.")] = 3,
    timeout: Annotated[
        float, typer.Option(min=1, max=86400, help="Seconds that a server may take to start.")
    ] = 1800,
    together: Annotated[
        bool,
        typer.Option(
            "--together", help="Keep both servers up and take turns. Your flags must let both fit."
        ),
    ] = False,
    as_json: JsonOption = False,
    python: PythonOption = None,
) -> None:
    """Load your real vLLM server without gdn-decode and with it. Needs no `apply`."""
    load: dict[str, Any] = {"users": users, "prompts": prompts and str(prompts), "agents": agents}
    load |= {"prompt_tokens": prompt_tokens, "output_tokens": output_tokens, "seconds": seconds}
    load |= {"shared_tokens": shared_tokens, "context_tokens": context_tokens, "sampling": sampling}
    server = {"model": model, "flags": flags or [], "stock_flags": stock_flags, "timeout": timeout}
    more = {"repeats": repeats, "together": together, "as_json": as_json}
    _in_servers_python("compare", "vllm", python, load=load, **server, **more)


@app.command()
def qualify(
    model: Annotated[
        str | None, typer.Argument(help="As for `vllm serve`. Without one, a small random one.")
    ] = None,
    flags: FlagsArgument = None,
    as_json: JsonOption = False,
    python: PythonOption = None,
) -> None:
    """Test your vLLM as stock and as patched. A pass turns all features on in unreviewed code."""
    if model and model.startswith("-"):  # the first of the flags after --
        flags, model = [model, *(flags or [])], None
    _in_servers_python("qualify", "vllm", python, model=model, flags=flags or [], as_json=as_json)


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
