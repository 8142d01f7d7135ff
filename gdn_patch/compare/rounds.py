"""Puts each load on each server several times, and sums the rounds up."""

import contextlib
import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from .client import wait_until_up
from .load import Figures, Load, NoMeasureError, measure, warm_up
from .server import Server

FORMAT = 1

Report = dict[str, Any]


def spread(values: Sequence[float | None]) -> dict[str, Any] | None:
    if not (known := [round(value, 3) for value in values if value is not None]):
        return None
    median = round(statistics.median(known), 3)
    return {"median": median, "min": min(known), "max": max(known), "rounds": known}


def _summary(rounds: dict[str, list[Figures]]) -> Report:
    """Each server's figures, and those of the last over the first's, round by round."""
    first, last = (list(rounds.values())[place] for place in (0, -1))
    ratios = [
        [new / old if old and new is not None else None for old, new in zip(*pair, strict=True)]
        for pair in zip(first, last, strict=True)
    ]
    return {
        name: dict(zip(Figures._fields, map(spread, zip(*figures, strict=True)), strict=True))
        for name, figures in (rounds | {"ratio": ratios}).items()
    }


def count_steps(loads: Sequence[Load], repeats: int, servers: int = 2) -> int:
    """How often `run` calls `tell`."""
    return servers * (1 + len(loads) * (1 + repeats))


def _measure(server: Server, load: Load, seed: str, notes: list[str]) -> Figures:
    """A pause may be a compiler's, and come only once."""
    try:
        return measure(server, load, seed)
    except NoMeasureError as why:
        notes.append(f"With {load.users} users, the {server.name} server {why}. It ran again.")
    try:
        return measure(server, load, f"{seed} again")
    except NoMeasureError as why:
        raise server.failure(f"{why}, twice. If it is that slow, raise --seconds") from None


def run(
    groups: Sequence[Sequence[Server]],
    loads: Sequence[Load],
    repeats: int,
    tell: Callable[[str], object],
    approve: Callable[[Server], None] = lambda _: None,
) -> Report:
    """The servers of a group are up together, and take turns. All get the same prompts."""
    logs: dict[str, list[str]] = {}
    notes: list[str] = []
    found: list[dict[str, list[Figures]]] = [defaultdict(list) for _ in loads]
    for group in groups:
        with contextlib.ExitStack() as stack:
            for server in group:
                tell(f"Starting the {server.name} server")
                stack.enter_context(server.started())
                if not server.reading.flags.get("kv_cache_memory_bytes"):
                    wait_until_up(server)  # it sizes its cache by the memory that it sees go
            for server in group:
                wait_until_up(server)
                approve(server)
            for (place, load), number in itertools.product(enumerate(loads), range(repeats + 1)):
                for server in group[:: 1 if number % 2 else -1]:
                    stage = f"round {number} of {repeats}" if number else "warming up"
                    tell(f"{server.name}: {load.users} users, prompts {load.prompts}, {stage}")
                    seed = f"{place}-{number}"
                    if number:
                        found[place][server.name].append(_measure(server, load, seed, notes))
                    else:
                        warm_up(server, load, seed)
            logs |= {server.name: server.our_lines() for server in group}
    return {
        "format": FORMAT,
        "logs": logs,
        "notes": notes,
        "loads": [
            load._asdict()
            | {"prompts": str(load.prompts)}
            | _summary({name: rounds[name] for name in logs})
            for load, rounds in zip(loads, found, strict=True)
        ],
    }
