"""What the commands print for people."""

import itertools
import json
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress, track
from rich.table import Column, Table

from . import verdicts
from .install.apply import Applied
from .install.changes import Remove
from .install.status import State, Status

if TYPE_CHECKING:
    from .measure.check import Result

T = TypeVar("T")

# Paths and commands must stay as they are: no markup, no emoji codes, no wrapping.
_PLAIN: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False}
_out = Console(**_PLAIN)
_err = Console(stderr=True, **_PLAIN)

_CELL_FIELDS = ("kernel", "batch", "us", "host_keeps", "bytes")  # the others describe its layer

_FIGURES = {
    "tokens_per_s": "tokens/s",
    "first_token_ms": "first token, ms",
    "gap_ms": "gap, ms",
    "gap_p99_ms": "99% of gaps, ms",
}

_VERDICTS = {"differs": "red", "failed": "red", "untested": "yellow", "unused": "dim"}

_HEADLINES = {
    State.PATCHED: ("Patched", "green"),
    State.STOCK: ("Not patched", ""),
    State.REMOVED: ("Not patched any more", "yellow"),
    State.BROKEN: ("The patch is not in working order", "red"),
    State.BLOCKED: ("Patched, but something is in the way", "yellow"),
    State.NO_HOST: ("Nothing to patch", "red"),
}


def say(text: str, style: str = "") -> None:
    _out.print(text, style=style, soft_wrap=True)


def error(text: str) -> None:
    _err.print(f"Error: {text}", style="red", soft_wrap=True)


def warn(text: str) -> None:
    _err.print(text, style="yellow", soft_wrap=True)


def failure(cause: Exception) -> None:
    advice = ". Check that path and its permissions, then run this again."
    error(f"{cause}{advice if isinstance(cause, OSError) else ''}")


def progress(work: Sequence[T], label: str) -> Iterable[T]:
    return track(work, label, console=_err, transient=_err.is_terminal)


def waiting(label: str) -> AbstractContextManager[object]:
    return _err.status(label)


@contextmanager
def steps(total: int) -> Iterator[Callable[[str], None]]:
    """Gives a function to call as each begins. A log gets a line for each."""
    with Progress(console=_err, transient=True, disable=not _err.is_terminal) as bar:
        task, begun = bar.add_task("", total=total), itertools.count()

        def begin(text: str) -> None:
            bar.update(task, description=escape(text), completed=(done := next(begun)))
            if bar.disable:
                _err.print(f"[{done + 1}/{max(total, done + 1)}] {text}", soft_wrap=True)

        yield begin


def _replacements(accepted: dict[str, str], refused: dict[str, str]) -> None:
    for name, grounds in accepted.items():
        say(f"  + {name}: {grounds}")
    for name, why in refused.items():
        say(f"  - {name} stays stock: {why}", "yellow")


def applied(result: Applied, mode: str, dry_run: bool) -> None:
    installed = result.compatibility.installed
    verb = "Already patched:" if not result.changes else "Would patch" if dry_run else "Patched"
    if shortfall := result.compatibility.shortfall:
        say(f"{verb.rstrip(':')} only in part. {shortfall}", "bold yellow")
    say(f"{verb} {installed} at {installed.package}, in {mode} mode", "" if shortfall else "bold")
    _replacements(result.compatibility.accepted, result.compatibility.refused)
    for note in result.notes:
        say(note, "yellow")
    if dry_run:
        for change in result.changes:
            say(f"Would {'remove' if isinstance(change, Remove) else 'write'} {change.path}", "dim")
        for line in result.diff.splitlines():
            say(line, {"+": "green", "-": "red"}.get(line[:1], ""))
        say("This was a dry run: nothing was changed.")
    else:
        say("It takes effect when the server next starts. To revert, even without this download:")
        say(f"  {result.revert_command}")


def status(found: Status, title: str) -> None:
    headline, colour = _HEADLINES[found.state]
    if found.shortfall:
        headline = f"{headline.replace('Patched', 'Patched only in part')}. {found.shortfall}"
        colour = "yellow"
    say(headline, f"bold {colour}")
    if found.location:
        say(f"{title} {found.host_version} at {found.location}")
    if found.mode:
        say(f"gdn-decode {found.version}, {found.mode} mode")
    _replacements(found.replaced, found.not_replaced)
    if found.features:
        say("It would run with:", "bold")
    for line, verdict in zip(verdicts.lines(found.features), found.features.values(), strict=True):
        say(f"  {line}", "yellow" if verdict.warns else "")
    for obstacle in found.obstacles:
        say(f"In the way: {obstacle}", "yellow")
    for note in found.notes:
        say(note)


def _machine(machine: dict[str, str]) -> None:
    say(", ".join(value if key == "device" else f"{key} {value}" for key, value in machine.items()))


def _table(labels: Sequence[str], numbers: Sequence[str], title: str | None = None) -> Table:
    columns = (Column(name, justify="right") for name in numbers)
    return Table(*labels, *columns, title=title, box=None, collapse_padding=True, pad_edge=False)


def checked(results: Sequence["Result"], machine: dict[str, str]) -> None:
    _machine(machine)
    say("Relative error of the worst head against float64, and the limit for its dtype:")
    table = _table(("kernel", "heads"), ("batch", "output", "limit", "state", "limit", ""))
    table.columns[0].no_wrap = True
    for result in results:
        outcome = result.outcome
        errors = [f"{x:.1e}" for error in outcome.errors for x in error]
        errors += [""] * (4 - len(errors))
        word, style = ("ok", "") if outcome.passed else ("FAIL", "red")
        table.add_row(
            result.kernel, str(result.layer), str(result.batch), *errors, word, style=style
        )
    _out.print(table)
    if failed := sum(not result.outcome.passed for result in results):
        say(f"{failed} of {len(results)} checks failed. Do not apply the kernels here.", "bold red")
    else:
        say(f"All {len(results)} checks passed.", "bold green")


def _peers(report: dict[str, Any], host: str) -> None:
    _machine(report["machine"])
    say(
        f"stock is {report['stock']}." if report["stock"] else f"{host} is not installed: no stock."
    )


def benched(report: dict[str, Any], host: str) -> None:
    _peers(report, host)
    if report["other"]:
        say(f"other has the packed kernel of {report['other']}.")
    for kernel, group in itertools.groupby(report["cells"], lambda cell: cell["kernel"]):
        cells = list(group)
        names = list(dict.fromkeys(name for cell in cells for name in cell["us"]))
        ratios = [
            name for name in ("stock", "replay", "fla", "flash", "triton", "copy") if name in names
        ]
        numbers = ("batch", *names, *(f"{name}/ours" for name in ratios))
        labels = [name for name in cells[0] if name not in _CELL_FIELDS]
        table = _table(labels, numbers, f"{kernel}: microseconds per layer")
        for cell in cells:
            us = cell["us"]
            figures = ["no memory"]
            if us:
                figures = [f"{us[n]:.2f}" if n in us else "" for n in names]
                figures += [f"{us[n] / us['ours']:.2f}x" for n in ratios]
            batch = f"{'* ' if cell['host_keeps'] else ''}{cell['batch']}"
            table.add_row(*(str(cell[name]) for name in labels), batch, *figures)
        _out.print(table)
    if any(cell["host_keeps"] for cell in report["cells"]):
        say(f"* A patched server keeps {host}'s own kernel here. `tune` decides that for your GPU.")
    for kernel, times in report["python_us"].items():
        each = ", ".join(f"{name} {time}" for name, time in times.items())
        say(f"{kernel}: microseconds of Python per call: {each}")


def tuned(report: dict[str, Any], host: str) -> None:
    _peers(report, host)
    for layer, group in itertools.groupby(report["results"], lambda result: result["layer"]):
        results = list(group)
        numbers = ("batch", "before", "after", "gain", "peer", "runs")
        table = _table(("kernel",), numbers, f"{layer}: microseconds per layer")
        for row in (row for result in results for row in result["rows"]):
            if row["batch"] in (1, 8, 32, 256) or not row["ours_runs"]:
                times = [row[name] and f"{row[name]:.2f}" for name in ("before", "after", "rival")]
                gain = row["before"] and f"{row['before'] / row['after']:.2f}x"
                runs = row["rival"] and ("ours" if row["ours_runs"] else "peer")
                table.add_row(row["kernel"], str(row["batch"]), *times[:2], gain, times[2], runs)
        _out.print(table)
        for result in results:
            for why, count in result["dropped"].items():
                say(f"{result['kernel']}: {count} of {result['tried']} schedules {why}.", "yellow")
    if report["stock"]:
        say("The peer is the fastest that a patched server could run instead.")
    else:
        say(f"To let a patched {host} use all the kernels, run `tune` with its Python.", "yellow")
    say(f"Stored in {report['table']}. It takes effect when the server next starts.", "bold")
    say("To give others these figures, send us what `bench MODEL --json` now prints.")


def _with_spread(found: dict[str, Any] | None, *, ratio: bool) -> str:
    if not found:
        return "-"
    digits = 2 if ratio else 1 if found["median"] < 100 else 0
    median, least, most = (f"{found[name]:.{digits}f}" for name in ("median", "min", "max"))
    return f"{median}{'x' * ratio} ({least}-{most})"


def compared(report: dict[str, Any]) -> None:
    say(", ".join([report["model"], report["host"], *report["gpus"]]))
    for line in report["logs"].get("patched", []):
        say(line, "dim")
    if dropped := report.get("not_for_stock"):
        say(f"Stock ran without {dropped[0]}, which it refuses for this model or these drafts.")
    if own := report.get("stock_flags", {}).get("stock"):
        say(f"Stock alone had: {shlex.join(own)}")
    for note in report.get("notes", []):
        say(note, "yellow")
    say("The median of the rounds, with the least and the most:")
    names = [*report["logs"], "ratio"]
    for load in report["loads"]:
        users = f"{load['users']} user{'s' * (load['users'] > 1)}"
        about = f"{users}, prompts {load['prompts']}, {load['output_tokens']} tokens out"
        sampling = load.get("sampling", {"temperature": 0})
        say(f"\n{about}, sampling {json.dumps(sampling) if sampling else 'of the model'}", "bold")
        table = _table([""], names)
        for figure, label in _FIGURES.items():
            cells = (_with_spread(load[name][figure], ratio=name == "ratio") for name in names)
            table.add_row(label, *cells)
        if any(hits := [load[name].get("prefix_hits") for name in report["logs"]]):
            table.add_row("prefix hits", *(f"{x['median']:.0%}" if x else "-" for x in hits))
        _out.print(table)


def qualified(report: dict[str, Any]) -> None:
    say(f"{report['host']}, {report['model'] or 'a small random model'}")
    for engine in report["engines"]:
        say(f"\nWith {shlex.join(engine['flags']) or 'default flags'}", "bold")
        table = _table(("scenario", "", "in log-probability"), ())
        for name, found in engine["scenarios"].items():
            style = _VERDICTS.get(found["state"])
            table.add_row(name.replace("_", " "), found["state"], found["why"], style=style)
        _out.print(table)
        table = _table(("feature", ""), ())
        for name, verdict in engine["features"].items():
            table.add_row(name, verdict, style=_VERDICTS.get(verdict))
        _out.print(table)
        for note in engine["notes"]:
            say(note, "yellow")
    say(f"\nStored in {report['stored']}. It takes effect when the server next starts.")
    if report["passed"]:
        say("Passed, for this install, this GPU and these flags.", "bold green")
    elif any("failed" in engine["features"].values() for engine in report["engines"]):
        say("Not passed. On unreviewed code, what failed now stays off.", "bold red")
        say("If `status` shows no unreviewed code, use GDN_DECODE_DISABLE=1, and report this.")
    else:
        say("Not passed: a scenario could not be judged, so nothing more is turned on.", "bold red")
